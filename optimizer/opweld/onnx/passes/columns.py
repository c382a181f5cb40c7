"""Fuses a model's lookups, bags and numeric features into `OpweldColumns2` ops.

Features that stand next to each other in a `Concat` become one group. Groups that do not depend on
each other share an op. What the model computes from its features is left to the dense pass.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from opweld.onnx.graph.bags import Bag
from opweld.onnx.graph.building import Builder
from opweld.onnx.graph.facts import INDEX_TYPES, Fact, axes_of, numbers
from opweld.onnx.graph.fused import add_plan
from opweld.onnx.graph.nodes import constant_tensor, made_by, reads, stages
from opweld.onnx.graph.rewriting import Editor, MissError, Rule, need
from opweld.onnx.graph.shapes import Shapes
from opweld.onnx.graph.views import example_shape, field_of
from opweld.onnx.model import OnnxModel
from opweld.onnx.passes.bags import find_bags
from opweld.onnx.passes.features import side_by_side
from opweld.onnx.passes.kernels import fuse
from opweld.passes import PassContext
from opweld.plans.columns import column as plan
from opweld.plans.columns import expressions, tensors
from opweld.plans.columns.pieces import Operand, tensors_in
from opweld.plans.columns.script import plan_for
from opweld.plans.columns.shapes import keeping
from opweld.plans.sizes import Dims, new_size

_FLOAT = ir.DataType.FLOAT
_POOLING: dict[str, plan.Combiner] = {"ReduceSum": "sum", "ReduceMean": "mean"}
_NUMBERS_WORTH_AN_OP = 3

_Member = plan.Column | plan.Numeric


def run(model: OnnxModel, context: PassContext) -> None:
    fuse(model, context, FuseColumns, only_with=["Concat", "Loop"])


@dataclass(frozen=True, eq=False)
class _Site:
    """A group that stands for the inputs `span` of a `Concat`, or else for a node's result."""

    node: ir.Node
    group: plan.Group
    dims: Dims
    span: range | None = None

    @property
    def content(self) -> object:
        return self.group.members if self.group.moves else self


class _Reader:
    """Reads values as members of a group."""

    def __init__(self, editor: Editor, graph: ir.Graph) -> None:
        bags = find_bags(graph, editor)
        if bags:
            widths = {bag.result: (editor.shapes.dims(bag.table) or ())[1] for bag in bags}
            given = {
                v: Fact(editor.shapes[v].dtype or _FLOAT, (new_size(), n))
                for v, n in widths.items()
            }
            editor.shapes = Shapes(editor.model, given)
        self._editor, self._shapes = editor, editor.shapes
        self.bags: dict[ir.Value | None, plan.Column] = {}
        for bag in bags:
            with editor.attempt(bag.node):
                self.bags[bag.result] = self._bag(bag)

    def parts(self, value: ir.Value) -> list[plan.Part] | None:
        """Each with one row for each example, if the value is made of features alone."""
        try:
            field = field_of(self._shapes, value)
            width = len(field.columns)
            if self._shapes[value].dtype != _FLOAT:
                return None
            if field.source.is_graph_input() and field.source.graph is self._editor.model.graph:
                member: _Member | None = plan.Numeric(self._numbers(value))
            elif not field.is_whole or field.cast:
                return None
            elif (node := made_by(field.source, "Concat")) and side_by_side(self._shapes, node):
                # Lookups that are joined twice are done once, in a group of their own.
                need(not any(map(self._is_shared_lookup, node.inputs)), "it is read elsewhere")
                nested = [self.parts(given) for given in node.inputs if given]
                return None if None in nested else [part for run in nested for part in run or ()]
            else:
                member = self.column(field.source)
        except MissError:
            return None
        return [plan.Part(member, (keeping(1, width),))] if member else None

    def _is_shared_lookup(self, value: ir.Value | None) -> bool:
        return bool(made_by(value, "Gather")) and len(self._editor.readers(value)) > 1

    def column(self, value: ir.Value | None) -> plan.Column | None:
        if value in self.bags:
            return self.bags[value]
        if pooling := made_by(value, *_POOLING):
            inner = self.column(pooling.inputs[0])
            rank = len(self._shapes.dims(pooling.inputs[0]) or ())
            over_ids = rank == 3 and axes_of(pooling, self._shapes.of_inputs(pooling)) in (
                (1,),
                (-2,),
            )
            if inner and over_ids and made_by(pooling.inputs[0], "Gather"):
                layout = plan.Dense(inner.entries.ids, pooled=-1)
                entries = replace(inner.entries, layout=layout)
                return replace(inner, entries=entries, combiner=_POOLING[pooling.op_type])
        lookup = made_by(value, "Gather")
        if lookup and not lookup.attributes.get_int("axis") and self._shapes.dims(lookup.inputs[1]):
            with suppress(MissError):
                table, ids = self._table(lookup.inputs[0]), self._ids(lookup.inputs[1])
                return plan.Column(plan.Entries(plan.Dense(ids), ids), table)
        return None

    def _table(self, value: ir.Value | None) -> plan.Table:
        tensor = constant_tensor(value)
        need(tensor is not None, "its table is no constant")
        assert tensor is not None
        need(tensor.dtype == _FLOAT and len(tensor.shape) == 2, "its table is no float32 matrix")
        need(tensor.size, "its table is empty")
        rows, width = tensor.shape.numpy()
        return plan.Table((plan.Shard(value, rows),), width, wraps=True)

    def _columns(self, value: ir.Value) -> tuple[Operand, ir.DataType | None]:
        """What the op reads for the value, and its type before any cast."""
        field = field_of(self._shapes, value)
        first, source = field.columns[0], self._shapes[field.source]
        if field.is_whole:
            return field.source, source.dtype
        in_a_row = field.columns == tuple(range(first, first + len(field.columns)))
        need(in_a_row and len(source.dims or ()) == 2, "it reads scattered columns")
        return tensors.Slice(field.source, 1, first, first + len(field.columns)), source.dtype

    def _numbers(self, value: ir.Value) -> Operand:
        operand, dtype = self._columns(value)
        need(dtype == _FLOAT or dtype in INDEX_TYPES, "it is of another type")
        return operand if dtype == _FLOAT else tensors.Real(operand)

    def _ids(self, value: ir.Value | None) -> Operand:
        """In the value's own shape."""
        assert value is not None
        with suppress(MissError):
            (operand, dtype), wanted = self._columns(value), self._shapes[value].dtype
            moves = (keeping(1, *example_shape(self._shapes, value)[1:]),)
            is_plain = len(self._shapes.dims(field_of(self._shapes, value).source) or ()) == 2
            is_plain &= len(self._shapes.dims(value) or ()) == 2
            operand = operand if operand is value or is_plain else tensors.View(operand, moves)
            if dtype == _FLOAT and wanted:
                return expressions.Truncated(operand, wanted.numpy().name)
            if dtype in (wanted, ir.DataType.INT32):
                return operand
        return value

    def _bag(self, bag: Bag) -> plan.Column:
        table = self._table(bag.table)
        need(bag.weights is None, "stock ops take its weights, which may be more or fewer than ids")
        ids = self._ids(bag.matrix) if bag.matrix else bag.ids
        layout: Operand = plan.Dense(ids, pooled=-1)
        if not bag.matrix:
            is_plain = bag.padding is None and (bag.combiner == "sum" or not bag.gathered)
            need(is_plain, "stock ops take it, since its loop reads bad offsets in its own way")
            layout = plan.Offsets(bag.offsets, ids, bag.closed)
        padding = () if bag.padding is None else (bag.padding, bag.padding - table.rows)
        entries = plan.Entries(
            layout,
            ids,
            tuple(expressions.Apply("NotEqual", (ids, expressions.Literal(n))) for n in padding),
            masked=bag.gathered is not None,
            rejects_empty_batch=bag.needs_a_bag,
        )
        empty = -math.inf if bag.combiner == "max" and not bag.gathered else 0.0
        return plan.Column(entries, table, bag.combiner, empty_value=empty)


class FuseColumns(Rule):
    def enter(self, graph: ir.Graph) -> None:
        self._reader = _Reader(self.editor, graph)
        sites = self._live_sites(graph)
        columns = {column for site in sites for column in site.group.columns}
        self.editor.context.rewrote("columns fused", len(columns))
        marked = {site.node for site in sites}
        stage = stages(graph, marked, functools.partial(_read_by, sites))
        by_stage = defaultdict(list)
        for site in sites:
            sources = (value.producer() for value in tensors_in(site.group))
            after = (stage[node] + (node in marked) for node in sources if node in stage)
            by_stage[max(after, default=0)].append(site)
        joined: dict[ir.Node, list[tuple[range, ir.Value]]] = defaultdict(list)
        for together in by_stage.values():
            for site, value in zip(together, self._emit(together), strict=True):
                if site.span is None:
                    self.editor.redirect(site.node.outputs[0], value)
                else:
                    joined[site.node].append((site.span, value))
        for node, runs in joined.items():
            parts = list(node.inputs)
            for span, value in sorted(runs, key=lambda run: -run[0].start):
                parts[span.start : span.stop] = [value]
            axis = node.attributes.get_int("axis") or 0
            self.editor.redirect(node.outputs[0], Builder(self.editor, node).concat(parts, axis))

    def _live_sites(self, graph: ir.Graph) -> list[_Site]:
        """From the last node back, so that a group hides those that it contains."""
        live: set[ir.Value | None] = set(graph.outputs)
        sites: list[_Site] = []
        for node in reversed(graph):
            if not live.isdisjoint(node.outputs):
                found = [s for s in self._sites_at(node) if self._claim(s)]
                sites += found
                live.update(_read_by(found, node))
        return sites

    def _claim(self, site: _Site) -> bool:
        columns = len(site.group.columns)
        is_worth = site.span is None or columns > 1 or len(site.group.parts) >= _NUMBERS_WORTH_AN_OP
        is_worth |= any(column in self._reader.bags.values() for column in site.group.columns)
        return is_worth and self.editor.claim(site.node, "groups of features fused")

    def _sites_at(self, node: ir.Node) -> list[_Site]:
        shapes, dims = self.editor.shapes, self.editor.shapes.dims(node.outputs[0]) or ()
        if bag := self._reader.bags.get(node.outputs[0]):
            return [_Site(node, plan.Group((plan.Part(bag),)), dims)]
        if not made_by(node.outputs[0], "Concat"):
            return []
        if not (axis := side_by_side(shapes, node)):
            return self._sequences(node, dims)
        members = [self._reader.parts(value) for value in node.inputs if value]
        sites = []
        for is_run, run in itertools.groupby(range(len(members)), lambda n: bool(members[n])):
            if is_run and (numbers_of_run := list(run)):
                span = range(numbers_of_run[0], numbers_of_run[-1] + 1)
                inner = list(example_shape(shapes, node.outputs[0]))
                inner[axis] = sum(example_shape(shapes, node.inputs[n])[axis] for n in span)
                parts = tuple(part for n in span for part in members[n] or ())
                group = plan.Group(parts, "concat", 1, moves=(keeping(1, *inner[1:]),))
                sites.append(_Site(node, group, (dims[0], *inner[1:]), span))
        return sites

    def _sequences(self, concat: ir.Node, dims: Dims) -> list[_Site]:
        """Lookups of `[batch, steps]` ids, joined step by step."""
        columns = [self._reader.column(v) if made_by(v, "Gather") else None for v in concat.inputs]
        if None in columns or len(dims) != 3 or concat.attributes.get_int("axis") not in (2, -1):
            return []
        parts = tuple(plan.Part(column) for column in columns if column)
        group = plan.Group(parts, "concat", 2, batch_rank=2)
        return [_Site(concat, group, dims, range(len(parts)))] if numbers(dims[2:]) else []

    def _emit(self, sites: Sequence[_Site]) -> Sequence[ir.Value]:
        def resolve(value: ir.Value) -> expressions.Feature:
            return expressions.Feature(
                value, (self.editor.shapes[value].dtype or _FLOAT).numpy().name
            )

        # Groups of one content differ only in shape.
        first: dict[object, _Site] = {}
        for site in sites:
            first.setdefault(site.content, site)
        columns, inputs = plan_for([site.group for site in first.values()], resolve)
        b = Builder(self.editor, sites[0].node)
        fused = add_plan(b, columns, inputs, [site.dims for site in first.values()])
        values = dict(zip(first, fused, strict=True))
        return [
            values[site.content]
            if site is first[site.content]
            else b.Reshape(values[site.content], [0, *site.dims[1:]])
            for site in sites
        ]


def _read_by(sites: Sequence[_Site], node: ir.Node) -> list[ir.Value | None]:
    """What a node reads, once its groups are fused."""
    own = [site for site in sites if site.node is node]
    if not own:
        return list(reads(node))
    fused = {n for site in own for n in site.span or range(len(node.inputs))}
    kept = [value for n, value in enumerate(node.inputs) if n not in fused]
    return kept + tensors_in(tuple(site.group for site in own))
