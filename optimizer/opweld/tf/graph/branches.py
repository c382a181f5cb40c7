"""Resolves conditionals that need not be ones: a constant condition, or a guard on an assertion.

Both are everywhere in exports, as the training switch of dropout and as every `tf.Assert`. Left
in, they would make all that follows them conditional, and so keep it from fusing.
"""

import tensorflow as tf

from opweld.tf.graph.effects import VARIABLE_READS, is_pure
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import (
    ARGUMENT,
    SINK,
    Node,
    Tensor,
    forward_operands,
    post_order,
    skip_identities,
)

_SWITCHES = ("Switch", "RefSwitch")


def resolve_branches(graph: Graph) -> int:
    """Returns how many conditionals are gone."""
    resolved = _resolve_constant_switches(graph)
    resolved += sum(map(_inline_constant_if, graph.find("If", "StatelessIf")))
    resolved += sum(map(_unguard_assertion, graph.find("Merge")))
    if resolved:
        graph.prune()
    return resolved


def _truth(condition: Tensor) -> bool | None:
    condition = skip_identities(condition)
    if condition.op == "Squeeze":
        condition = skip_identities(condition.node.inputs[0])
    value = condition.value if condition.dtype == tf.bool else None
    return None if value is None or value.size != 1 else bool(value.item())


def _resolve_constant_switches(graph: Graph) -> int:
    taken = {
        switch: truth
        for switch in graph.find(*_SWITCHES)
        if (truth := _truth(switch.inputs[1])) is not None and not switch.controls
    }
    if not taken:
        return 0
    dead_ports = {switch[not truth] for switch, truth in taken.items()}
    dead: set[Node] = set()
    joins: list[tuple[Node, int]] = []
    for node in graph.ordered():
        alive = [at for at, t in enumerate(node.inputs) if not (t in dead_ports or t.node in dead)]
        if node.op != "Merge" or forward_operands(node) != node.operands:
            if len(alive) < len(node.inputs) or dead.intersection(node.controls):
                dead.add(node)
        elif not alive:
            dead.add(node)
        elif len(alive) == 1 < len(node.inputs) and not node.controls and not node[1].users:
            joins.append((node, alive[0]))
    for merge, position in joins:
        graph.respell(merge, "Identity", {"T": merge.attrs["T"]})
        graph.connect(merge, [merge.inputs[position]])
    for switch, truth in taken.items():
        if switch.op == "Switch":
            graph.redirect(switch[truth], switch.inputs[0])
    graph.prune()
    return len(joins)


def _inline_constant_if(node: Node) -> bool:
    graph, truth = node.graph, _truth(node.inputs[0])
    if truth is None or node.controls or graph.guards.is_gated(node):
        return False
    if any(node in user.controls for user in node.users):
        return False
    branch = graph.functions[node.attr("then_branch" if truth else "else_branch")]
    inner = [n for n in branch.ordered() if n.op not in (ARGUMENT, SINK, "NoOp")]
    copies = {argument[0]: t for argument, t in zip(branch.arguments, node.inputs[1:], strict=True)}
    # With no writes in the branch, its control edges order nothing and need no copy.
    if not all(is_pure(n) or n.op in (*VARIABLE_READS, "FakeParam") for n in inner):
        return False
    for original in inner:
        inputs = [copies[tensor] for tensor in original.inputs]
        copy = graph.insert(original.op, inputs, original.attrs, f"{node.name}/{original.name}")
        copies.update(zip(original.outputs, copy.outputs, strict=True))
    for output, result in zip(node.outputs, branch.results, strict=True):
        graph.replace(output, copies[result])
    return True


def _unguard_assertion(merge: Node) -> bool:
    """Turns `cond(ok, no_op, lambda: Assert(ok, data))` into the plain `Assert(ok, data)`."""
    graph = merge.graph
    if any(tensor.users for tensor in merge.outputs) or graph.guards.in_loop(merge):
        return False
    inside = list(post_order([merge], lambda n: () if n.op == "Switch" else n.operands))[:-1]
    switches = [node for node in inside if node.op == "Switch"]
    asserts = [node for node in inside if node.op == "Assert"]
    conditions = {skip_identities(switch.inputs[1]) for switch in switches}
    plain = all(node.op in ("Assert", "Const", "Identity", "NoOp", "Switch") for node in inside)
    if not plain or len(asserts) != 1 or len(conditions) != 1:
        return False
    failing, *data = map(skip_identities, asserts[0].inputs)
    if (
        failing.op != "Switch"
        or failing.index
        or skip_identities(failing.node.inputs[0]) not in conditions
    ):
        return False
    outside = [
        t.node.inputs[0]
        if t.op == "Switch"
        else graph.insert("Const", [], t.node.attrs, t.node.name)[0]
        for t in (failing, *data)
    ]
    check = graph.insert("Assert", outside, asserts[0].attrs, asserts[0].name)
    graph.connect(check, controls=[control for switch in switches for control in switch.controls])
    for user in list(merge.users):
        graph.connect(user, controls=[check if c is merge else c for c in user.controls])
    return True
