"""Which nodes always give the same outputs for the same inputs, going by the ops' definitions."""

import functools

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from opweld.onnx.graph.nodes import (
    constant_tensor,
    functions_callees_first,
    operand,
    standard_op,
    subgraphs,
)

# Their definitions say "not deterministic" because that depends on their bodies.
_CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}


@functools.lru_cache(maxsize=4096)
def _schema(domain: str, op_type: str, version: int | None) -> OpSchema | None:
    if domain not in ("", "ai.onnx.ml") or version is None:
        return None
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def schema_of(node: ir.Node, root: ir.Graph) -> OpSchema | None:
    """The op's definition, in the opset of the main graph or function that holds the node."""
    return _schema(node.domain, node.op_type, root.opset_imports.get(node.domain))


def _is_idle_dropout(node: ir.Node) -> bool:
    if standard_op(node) != "Dropout":
        return False
    if (training := operand(node, 2)) is None:
        return True
    tensor = constant_tensor(training)
    return tensor is not None and not tensor.numpy().any()


def is_random(node: ir.Node, root: ir.Graph) -> bool:
    """Whether the op draws random numbers: each one that does is defined with a `seed`."""
    schema = schema_of(node, root)
    attributes = node.attributes if schema is None else schema.attributes
    return "seed" in attributes and not _is_idle_dropout(node)


def is_deterministic(node: ir.Node, root: ir.Graph) -> bool:
    """Whether the op is known, and defined to be so."""
    schema = schema_of(node, root)
    if schema is None:
        return False
    determinism = schema.node_determinism  # type: ignore[attr-defined]
    return determinism == OpSchema.NodeDeterminism.Deterministic or _is_idle_dropout(node)


class Purity:
    """Also sees through control flow and calls."""

    def __init__(self, model: ir.Model) -> None:
        self._functions: dict[ir.OperatorIdentifier, bool] = {}
        for function in functions_callees_first(model):
            pure = all(self.holds_for(node, function.graph) for node in function)
            self._functions[function.identifier()] = pure

    def holds_for(self, node: ir.Node, root: ir.Graph) -> bool:
        bodies = subgraphs(node)
        if not all(self.holds_for(inner, root) for body in bodies for inner in body):
            return False
        if node.op_identifier() in self._functions:
            return self._functions[node.op_identifier()]
        if standard_op(node) in _CONTROL_FLOW:
            # A body that the function's caller supplies could hold anything.
            return bool(bodies) and not any(
                a.is_ref() and a.type == ir.AttributeType.GRAPH for a in node.attributes.values()
            )
        return is_deterministic(node, root)


def random_outputs(model: ir.Model) -> dict[str, str]:
    """The outputs that depend on a random op, each with that op."""
    causes: dict[ir.Value | None, str] = {}
    for function in functions_callees_first(model):
        _trace_randomness(model, function.graph, function.graph, causes)
    _trace_randomness(model, model.graph, model.graph, causes)
    return {str(value.name): causes[value] for value in model.graph.outputs if value in causes}


def _trace_randomness(
    model: ir.Model, graph: ir.Graph, root: ir.Graph, causes: dict[ir.Value | None, str]
) -> None:
    for node in graph:
        sources = list(node.inputs)
        for body in subgraphs(node):
            _trace_randomness(model, body, root, causes)
            sources.extend(body.outputs)
        if function := model.functions.get(node.op_identifier()):
            pairs = zip(node.outputs, function.outputs, strict=False)
            causes.update({outer: causes[inner] for outer, inner in pairs if inner in causes})
        inherited = next((causes[value] for value in sources if value in causes), None)
        if cause := node.op_type if is_random(node, root) else inherited:
            causes.update(dict.fromkeys(node.outputs, cause))
