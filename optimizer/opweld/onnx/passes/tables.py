"""Stores embedding tables in fewer bits. See `opweld.plans.tables`.

Gather(table, ids)   =   Cast(Gather(values, ids)) * Gather(scales, ids)
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.fused import add_plan
from opweld.onnx.graph.marks import mark_of, set_mark
from opweld.onnx.graph.nodes import (
    OWN_DOMAIN,
    array_of,
    constant_tensor,
    made_by,
    nested_graphs,
    root_graphs,
)
from opweld.onnx.graph.rewriting import Editor, Rule
from opweld.onnx.io.signature import SIGNATURE
from opweld.onnx.model import OnnxModel
from opweld.passes import PassContext
from opweld.plans import tables
from opweld.plans.columns.script import Columns
from opweld.plans.encoding import decode
from opweld.plans.tables import Found, Load, Mark, Marked, Place, Shape, Storage

# The nodes that read a constant, and at which input. None stands for a graph's outputs.
_Readers = Sequence[tuple[ir.Node | None, int]]


def find(model: OnnxModel) -> list[Found]:
    outputs = frozenset((SIGNATURE, key) for key in model.signature.outputs)
    found = []
    for name, (value, readers) in _tables(model).items():
        others = (n.op_type if n else "an output" for n, at in readers if not _takes_rows(n, at))
        obstacle = next((f"{op} reads it whole" for op in others), None)
        shape, load = _contents(value)
        found.append(Found(name, shape, [load], outputs, obstacle))
    return found


def mark(model: OnnxModel, storages: Mapping[str, Storage]) -> None:
    for name, (value, _) in _tables(model).items():
        set_mark(value, Mark(storages[name], (name,)) if name in storages else None)


def store(model: OnnxModel, scratch: Path) -> set[str]:
    """Returns the tables that are now narrow."""
    constants = _constants(model)
    marks = {value: mark for value in constants if (mark := mark_of(value))}
    plans = {n: plan for v in marks for n, _ in constants[v] if n and (plan := _plan_of(n))}
    # A plan is its op's first input.
    wide = {n: tables.float_inputs(p, [*map(mark_of, n.inputs[1:])]) for n, p in plans.items()}
    marked: dict[object, list[Marked]] = defaultdict(list)
    for value, mark in marks.items():
        set_mark(value, None)
        readers = constants[value]
        if not any(at - 1 in wide[n] if n in wide else not _takes_rows(n, at) for n, at in readers):
            is_gathered = any(node not in plans for node, _ in readers)
            marked[value.graph].append(Marked(value, mark, *_contents(value), is_gathered))
    Editor(model.ir_model, PassContext()).sweep([partial(_Widen, marked=marked)])
    model.prune()
    return {name for run in marked.values() for table in run for name in table.mark.tables}


def _constants(model: OnnxModel) -> dict[ir.Value, _Readers]:
    """Those that have the type and the shape of a table."""
    readers: dict[ir.Value | None, list[tuple[ir.Node | None, int]]] = defaultdict(list)
    for graph in (graph for root in root_graphs(model.ir_model) for graph in nested_graphs(root)):
        for node, values in ((None, graph.outputs), *((n, n.inputs) for n in graph)):
            for position, value in enumerate(values):
                readers[value].append((node, position))
    return {
        value: own
        for value, own in readers.items()
        if value is not None and (tensor := constant_tensor(value)) is not None
        if tensor.dtype == ir.DataType.FLOAT and tables.is_table(tuple(tensor.shape.numpy()))
    }


def _tables(model: OnnxModel) -> dict[str, tuple[ir.Value, _Readers]]:
    found: dict[str, tuple[ir.Value, _Readers]] = {}
    for value, readers in _constants(model).items():
        if any(_takes_rows(*reader) for reader in readers):
            # Two functions, or two bodies, may use one name.
            found[f"{value.name}{f' ({len(found)})' * (value.name in found)}"] = value, readers
    return found


def _contents(value: ir.Value) -> tuple[Shape, Load]:
    tensor = constant_tensor(value)
    assert tensor is not None
    return tuple(tensor.shape.numpy()), partial(array_of, tensor)


def _takes_rows(node: ir.Node | None, position: int) -> bool:
    if node is None or position or not made_by(node.outputs[0], "Gather"):
        return False
    return not node.attributes.get_int("axis")


def _plan_of(node: ir.Node) -> Columns | None:
    is_ours = (node.domain, node.op_type) == (OWN_DOMAIN, Columns.op)
    encoded = constant_tensor(node.inputs[0]) if is_ours else None
    return None if encoded is None else decode(array_of(encoded).tobytes(), Columns)


class _Widen(Rule):
    def __init__(self, editor: Editor, marked: Mapping[object, Sequence[Marked]]) -> None:
        super().__init__(editor)
        self._marked = marked
        self._places: dict[ir.Value | None, Place] = {}

    def enter(self, graph: ir.Graph) -> None:
        def add(dtype: str, shape: Shape, read: Load) -> ir.Value:
            kind = ir.DataType.from_numpy(np.dtype(dtype))
            tensor = ir.LazyTensor(lambda: ir.tensor(read()), kind, ir.Shape(shape))
            return self.editor.add_constant(tensor, graph[0], ir.Value())

        self._places |= tables.lay_out(self._marked.get(graph, ()), add)

    def rewrite(self, node: ir.Node) -> None:
        places = [self._places.get(value) for value in node.inputs]
        if not any(places):
            return
        b = Builder(self.editor, node)
        if place := places[0]:
            rows = b.Cast(b.Gather(place.values, node.inputs[1]), to=int(ir.DataType.FLOAT))
            if place.scales is not None:
                rows = b.Mul(rows, b.Gather(place.scales, node.inputs[1]))
            self.editor.replace(node, [rows])
        elif plan := _plan_of(node):
            plan, inputs = tables.with_narrow_tables(plan, node.inputs[1:], places[1:])
            dims = [self.editor.shapes.dims(value) for value in node.outputs]
            self.editor.replace(node, add_plan(b, plan, inputs, dims))
