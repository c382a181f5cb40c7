"""Proves the shapes of values, starting from those of the model's inputs.

Shapes noted on other values are often stale, so none is believed. ONNX infers each node in turn,
with our symbols passed through it as named dimensions, and `facts.refine` adds shape arithmetic.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from opweld.onnx.graph.facts import MAX_CONTENTS, Fact, Facts, fact_of_tensor, join, refine
from opweld.onnx.graph.nodes import (
    constant_tensor,
    functions_callees_first,
    has_open_attributes,
    standard_op,
    subgraphs,
)
from opweld.onnx.graph.purity import schema_of
from opweld.plans.sizes import Dim, Symbols, new_size

# What exporters write for "any size". Two of these need not be equal.
_ANONYMOUS = re.compile(r"[\W\d]*|none|null|unk|unknown|dynamic|any", re.IGNORECASE)
# Each level of loops multiplies the work of proving that carried shapes stay the same.
_MAX_RETRIED_DEPTH = 3


class Shapes:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._symbols = Symbols()
        self._facts: dict[ir.Value | None, Fact] = {}
        self._calls: dict[ir.Function, list[list[Fact]]] = defaultdict(list)
        self._loop_depth = 0
        self._walk(model.graph, [self._declared(v) for v in model.graph.inputs], model.graph)
        # A function's body is left with what holds in all of its calls.
        for function in reversed(functions_callees_first(model)):
            columns = zip(*self._calls[function], strict=False)
            arguments = [join(facts, self._symbols.__getitem__) for facts in columns]
            self._walk(function.graph, arguments, function.graph)

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if (fact := self._facts.get(value)) is not None:
            return fact
        tensor = constant_tensor(value)
        return Fact() if tensor is None else fact_of_tensor(tensor)

    def dims(self, value: ir.Value | None) -> tuple[Dim, ...] | None:
        return self[value].dims

    def of_inputs(self, node: ir.Node) -> Facts:
        return [None if value is None else self[value] for value in node.inputs]

    def inherit(self, new: ir.Value, old: ir.Value) -> None:
        self._facts[new] = self[old]

    def infer(self, node: ir.Node, root: ir.Graph) -> None:
        """Works out a node's outputs from what is known of its inputs now."""
        facts = self._outputs(node, root)
        for index, value in enumerate(node.outputs):
            fact = facts[index] if index < len(facts) else Fact()
            if fact.dtype is None and isinstance(value.type, ir.TensorType):
                # Unlike a shape, a declared type is enforced by the runtime.
                fact = Fact(value.dtype, fact.dims)
            self._facts[value] = fact

    def _declared(self, value: ir.Value) -> Fact:
        if not isinstance(value.type, ir.TensorType):
            return Fact()
        if value.shape is None:
            return Fact(value.dtype)
        return Fact(value.dtype, tuple(self._declared_dim(dim) for dim in value.shape))

    def _declared_dim(self, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else new_size()
        if dim.value is None or _ANONYMOUS.fullmatch(dim.value):
            return new_size()
        return self._symbols[dim.value]

    def _walk(self, graph: ir.Graph, arguments: Sequence[Fact], root: ir.Graph) -> list[Fact]:
        for index, value in enumerate(graph.inputs):
            self._facts[value] = arguments[index] if index < len(arguments) else Fact()
        for node in graph:
            self.infer(node, root)
        return [self[value] for value in graph.outputs]

    def _outputs(self, node: ir.Node, root: ir.Graph) -> list[Fact]:
        inputs = [self[value] for value in node.inputs]
        bodies = subgraphs(node)
        if (function := self._model.functions.get(node.op_identifier())) is not None:
            self._calls[function].append(inputs)
            return self._walk(function.graph, inputs, function.graph)
        if standard_op(node) == "If" and len(bodies) == 2:
            branches = zip(*(self._walk(body, [], root) for body in bodies), strict=False)
            return [self._either(*facts) for facts in branches]
        if standard_op(node) == "Loop" and bodies:
            return self._loop(bodies[0], inputs[2:], root)
        for body in bodies:
            self._walk(body, _scan_arguments(node, inputs, root), root)
        if bodies or has_open_attributes(node):
            return []
        if (tensor := constant_tensor(node.outputs[0] if node.outputs else None)) is not None:
            return [fact_of_tensor(tensor)]
        facts = self._ask_onnx(node, root)
        return [refine(node, self.of_inputs(node), f, self._symbols) for f in facts[:1]] + facts[1:]

    def _either(self, *facts: Fact) -> Fact:
        return join(facts, lambda _: new_size())

    def _loop(self, body: ir.Graph, initial: list[Fact], root: ir.Graph) -> list[Fact]:
        """By induction: a carried value keeps whatever of its shape one iteration keeps."""
        counters = [Fact(ir.DataType.INT64), Fact(ir.DataType.BOOL)]
        carried = [Fact(fact.dtype, fact.dims) for fact in initial]
        self._loop_depth += 1
        for _ in range(2 if self._loop_depth <= _MAX_RETRIED_DEPTH else 0):
            results = self._walk(body, counters + carried, root)[1:]
            pairs = list(zip(carried, results, strict=False))
            if all(before.dims in (None, after.dims) for before, after in pairs):
                break
            carried = [self._either(*pair) for pair in pairs]
        else:
            carried = [Fact(fact.dtype) for fact in initial]
            self._walk(body, counters + carried, root)
        self._loop_depth -= 1
        return carried

    def _ask_onnx(self, node: ir.Node, root: ir.Graph) -> list[Fact]:
        schema = schema_of(node, root)
        inputs = {str(value.name): value for value in node.inputs if value is not None}
        if schema is None or any(self[value].dtype is None for value in inputs.values()):
            return []
        names: dict[Dim, str] = {}
        types = {name: _type_proto(self[value], names) for name, value in inputs.items()}
        data = {name: t for name, v in inputs.items() if (t := self._small_tensor(v)) is not None}
        opsets = [onnx.helper.make_opsetid(*entry) for entry in root.opset_imports.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, ir.serde.serialize_node(node), types, data, opset_imports=opsets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            # The node may well sit in a branch that such inputs never take.
            return []
        symbols = {name: dim for dim, name in names.items()}
        return [self._read(inferred.get(str(value.name)), symbols) for value in node.outputs]

    def _small_tensor(self, value: ir.Value) -> onnx.TensorProto | None:
        fact = self[value]
        if fact.dtype is not None and (integers := fact.integers) is not None:
            return onnx.helper.make_tensor(
                "", fact.dtype, [len(integers)] if fact.dims else [], integers
            )
        tensor = constant_tensor(value)
        if tensor is None or tensor.size > MAX_CONTENTS:
            return None
        return ir.serde.serialize_tensor(tensor)

    def _read(self, kind: onnx.TypeProto | None, symbols: dict[str, Dim]) -> Fact:
        if kind is None or not kind.tensor_type.elem_type:
            return Fact()
        dtype = ir.DataType(kind.tensor_type.elem_type)
        if not kind.tensor_type.HasField("shape"):
            return Fact(dtype)
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else symbols.get(dim.dim_param) or new_size()
            for dim in kind.tensor_type.shape.dim
        )
        return Fact(dtype, dims)


def _type_proto(fact: Fact, names: dict[Dim, str]) -> onnx.TypeProto:
    shape = [
        dim if isinstance(dim, int) and dim < 2**63 else names.setdefault(dim, f"s{len(names)}")
        for dim in fact.dims or ()
    ]
    return onnx.helper.make_tensor_type_proto(
        int(fact.dtype or 0), None if fact.dims is None else shape
    )


def _scan_arguments(node: ir.Node, inputs: list[Fact], root: ir.Graph) -> list[Fact]:
    """A `Scan`'s states keep their shapes, and its other inputs lose the scanned axis."""
    if standard_op(node) != "Scan" or has_open_attributes(node) or root.opset_imports[""] < 9:
        return []
    count = node.attributes.get_int("num_scan_inputs", 0)
    states = len(inputs) - count
    arguments = [Fact(fact.dtype, fact.dims) for fact in inputs[:states]]
    axes = node.attributes.get_ints("scan_input_axes", [0] * count)
    for fact, axis in zip(inputs[states:], axes, strict=False):
        dims = fact.dims or ()
        kept = tuple(dim for index, dim in enumerate(dims) if index != axis % len(dims))
        arguments.append(Fact(fact.dtype, kept if dims else None))
    return arguments
