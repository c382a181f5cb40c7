"""Clears away the control edges that order nothing, so that patterns see plain data flow.

Inlining leaves thousands of them. An edge from a pure node is replaced by edges from the effects
behind it, usually none. An assertion that guards only pure ops moves to the outputs while the
passes run, and `io.sealing` puts it back ahead of those that are left.
"""

from opweld.tf.graph.effects import called_nodes, is_check, is_pure, is_random
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import ARGUMENT, FED, FLOW_OPS, PLACEHOLDERS, SINK, Node, ancestors

# Waiting for these is pointless: they only name a value or a resource.
_INERT = PLACEHOLDERS | {ARGUMENT, "NoOp", "VarHandleOp", "VariableV2", "HashTableV2"}


def simplify_controls(graph: Graph) -> int:
    """Returns how many fewer control edges there are."""
    before = sum(len(node.controls) for node in graph.ordered())
    if not before:
        return 0
    _wait_only_for_effects(graph)
    graph.prune()
    _move_checks_to_outputs(graph)
    graph.prune()
    return max(0, before - sum(len(node.controls) for node in graph.nodes.values()))


def _wait_only_for_effects(graph: Graph) -> None:
    effects: dict[Node, dict[Node, None]] = {}
    for node in graph.ordered():
        behind = {e: None for operand in node.operands for e in effects.get(operand, ())}
        waits = [e for control in node.controls for e in effects.get(control, [control])]
        # Waiting for a call itself does not wait for the effects behind its results.
        after_call = any(t.node.function_names and not is_pure(t.node) for t in node.inputs)
        if node.op == FED:
            effects[node] = {node: None} if behind else {}
        elif graph.guards.is_gated(node) or after_call or not (node.op in _INERT or is_pure(node)):
            effects[node] = {node: None}
        else:
            effects[node] = behind
        graph.connect(node, controls=waits)


def _move_checks_to_outputs(graph: Graph) -> None:
    nodes = graph.ordered()
    controls = dict.fromkeys(control for node in nodes for control in node.controls)
    checks = {node for node in controls if is_check(node) and not graph.guards.is_gated(node)}
    if not checks:
        return
    checks -= set(ancestors(node for node in nodes if _must_stay_guarded(node)))
    needed = {sink: [n for n in ancestors([sink]) if n in checks] for sink in graph.sinks.values()}
    for node in nodes:
        kept = [control for control in node.controls if control not in checks]
        graph.connect(node, controls=kept + needed.get(node, []))


def _must_stay_guarded(node: Node) -> bool:
    """Whether the node may change lasting state, or be skipped by a request that feeds it."""
    if node.op in _INERT or node.op in FLOW_OPS or node.op == SINK:
        return False
    if node.op.startswith("TensorArray") or is_pure(node) or is_check(node) or is_random(node):
        return False
    if node.function_names:
        return any(map(_must_stay_guarded, (n for n in called_nodes(node) if not n.function_names)))
    return True
