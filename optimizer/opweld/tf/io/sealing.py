"""The last edits before a graph is written, which make a server run it as the passes left it."""

from collections.abc import Callable

from opweld.kernels.libraries import is_own_op
from opweld.tf.graph.declared import shape_operands
from opweld.tf.graph.effects import is_check
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.grappler import is_arithmetic, rewritten_by_grappler
from opweld.tf.graph.nodes import (
    ARGUMENT,
    FED,
    PLACEHOLDERS,
    SINK,
    SIZE_OPS,
    Node,
    Tensor,
    ancestors,
    post_order,
    skip_identities,
)

_SOURCES = PLACEHOLDERS | {ARGUMENT, FED, "VarHandleOp", "VariableV2"}


def put_checks_first(graph: Graph) -> None:
    """Puts each assertion of the outputs ahead of all else that reads what it checks.

    Some kernels crash on input that their callers are meant to have checked.
    """
    sinks = list(graph.sinks.values())
    checks = {c for sink in sinks for c in sink.controls if is_check(c)}
    if not checks:
        return
    needed = {sink: set(ancestors([sink])) for sink in sinks}
    for check in [node for node in graph.ordered() if node in checks]:
        # An output that never waited for this check must not come to fail with it.
        free = set(ancestors([check]))
        reads = {node for node in _data_ancestors(check) if node.op in _SOURCES}
        free.update(*(nodes for nodes in needed.values() if check not in nodes))
        waiting = {check}
        for node in graph.ordered():
            if not waiting.isdisjoint(node.operands):
                waiting.add(node)
            elif any(tensor.node in reads for tensor in node.inputs):
                if node in free or node.op in _SOURCES or not _can_wait(node):
                    reads.add(node)
                else:
                    graph.connect(node, controls=[*node.controls, check])
                    waiting.add(node)


def _data_ancestors(node: Node) -> list[Node]:
    return list(post_order([node], lambda n: [tensor.node for tensor in n.inputs]))


def _can_wait(node: Node) -> bool:
    """A control edge must stay within one TensorFlow 1 loop."""
    inside = any(node.graph.guards.in_loop(tensor.node) for tensor in node.inputs)
    return not inside and node.op not in (SINK, "Merge")


def check_assumed_sizes(graph: Graph) -> None:
    """Refuses requests that break a declared shape which a rewrite relies on."""
    for node in graph.ordered():
        if node.name in graph.assumed and node.users and not _reaches_own_op(node):
            checked = graph.add("EnsureShape", node[0], shape=node[0].shape)
            graph.redirect(node[0], checked[0])


def _reaches_own_op(source: Node) -> bool:
    """Our ops check the shapes that they were planned for."""

    def shaped_by(node: Node) -> list[Node]:
        users = (user for user in node.users if user.op not in SIZE_OPS)
        return [u for u in users if is_own_op(u.op) or node in shape_operands(u)]

    return any(is_own_op(node.op) for node in post_order([source], shaped_by))


def shield_arithmetic(graph: Graph) -> None:
    """Keeps Grappler from arithmetic that it left alone in the original.

    Frozen variables and removed ops can switch its rewrites on. Hiding the constants is nearly
    free and nearly always enough; failing that, the ops are fenced off from each other.
    """
    for shield in (_hide_constant, _fence):
        changed = rewritten_by_grappler(graph)
        graph.prune()
        if not changed:
            return
        _shield_operands(graph, [tensor.node for tensor in changed], shield)


def _shield_operands(graph: Graph, results: list[Node], shield: Callable[[Tensor], Tensor]) -> None:
    def arithmetic_operands(node: Node) -> list[Node]:
        return list(filter(is_arithmetic, (skip_identities(t).node for t in node.inputs)))

    for node in list(post_order(results, arithmetic_operands)):
        graph.connect(node, [t if t.dtype.is_integer else shield(t) for t in node.inputs])


def _hide_constant(tensor: Tensor) -> Tensor:
    """Grappler takes only `Const` for a constant."""
    source, graph = skip_identities(tensor), tensor.node.graph
    if source.op != "Const":
        return tensor
    hidden = graph.insert("HostConst", [], source.node.attrs, source.node.name)
    graph.connect(hidden, controls=[c for n in _data_ancestors(tensor.node) for c in n.controls])
    return hidden[0]


def _fence(tensor: Tensor) -> Tensor:
    if not is_arithmetic(skip_identities(tensor).node):
        return tensor
    return tensor.node.graph.add("Snapshot", tensor)[0]
