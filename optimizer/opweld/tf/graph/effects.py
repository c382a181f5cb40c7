"""Which nodes may be merged, folded or reordered, judged from their ops' definitions."""

from collections.abc import Iterator
from functools import cache

from opweld.tf.graph import opdefs
from opweld.tf.graph.nodes import ARGUMENT, FED, FLOW_OPS, PLACEHOLDERS, SINK, Node, skip_identities

VARIABLE_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
)
TABLE_READS = frozenset({"LookupTableFindV2", "LookupTableSizeV2"})

# Their definitions say stateless, but their results depend on more than their inputs.
_NOT_FUNCTIONS_OF_INPUTS = (
    PLACEHOLDERS
    | FLOW_OPS
    | {ARGUMENT, FED, SINK}
    | {"ControlTrigger", "FakeParam", "ImmutableConst", "MatchingFiles", "NoOp", "ReadFile"}
    | {"InplaceAdd", "InplaceSub", "InplaceUpdate"}
)


def is_pure(node: Node) -> bool:
    """Whether the node's results follow from its inputs alone, and it changes nothing."""
    if node.op in _NOT_FUNCTIONS_OF_INPUTS:
        return False
    if node.op in VARIABLE_READS:
        return skip_identities(node.inputs[0]).node.read_only
    if node.op in TABLE_READS:
        # Unlike the mutable kinds, this table is filled once, before any request.
        return skip_identities(node.inputs[0]).op == "HashTableV2"
    if _has_state(node.op):
        return False
    return all(t.node.read_only or not gives_reference(t.node) for t in node.inputs)


@cache
def _has_state(op: str) -> bool:
    definition = opdefs.definition(op)
    return bool(definition.is_stateful or any(arg.is_ref for arg in definition.input_arg))


def gives_reference(node: Node) -> bool:
    """Whether the node's output is a TensorFlow 1 variable itself, rather than its value."""
    return node.op not in (ARGUMENT, FED) and _has_reference_output(node.op)


@cache
def _has_reference_output(op: str) -> bool:
    return any(arg.is_ref for arg in opdefs.definition(op).output_arg)


def is_random(node: Node) -> bool:
    if node.op in (ARGUMENT, FED, SINK):
        return False
    if node.op in ("RngReadAndSkip", "StatefulStandardNormalV2", "StatefulUniform", "Timestamp"):
        return True
    return "seed" in node.attrs and opdefs.definition(node.op).is_stateful


def is_check(node: Node) -> bool:
    """Whether the node's only effect is to fail some requests."""
    node = skip_identities(node[0]).node if node.op == "Identity" else node
    if node.op not in ("If", "StatelessIf"):
        return node.op == "Assert"
    effects = [
        inner
        for inner in called_nodes(node)
        if not is_pure(inner) and inner.op not in (ARGUMENT, SINK, "NoOp", "If")
    ]
    return bool(effects) and all(inner.op == "Assert" for inner in effects)


def called_nodes(node: Node) -> Iterator[Node]:
    """The nodes of the functions that `node` runs, directly or not."""
    seen: set[str] = set()
    pending = node.function_names
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            for inner in node.graph.functions[name].nodes.values():
                pending += inner.function_names
                yield inner
