"""Puts an `OpweldGru` in the place of each layer of a loop."""

from collections.abc import Iterable

import tensorflow as tf

from opweld.tf.graph import opdefs
from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import Var, match, op
from opweld.tf.passes.recurrent.reading import is_zeros
from opweld.tf.passes.recurrent.recurrence import Layer, Recurrence


def lower(recurrence: Recurrence) -> None:
    loop, x, top = recurrence.loop, recurrence.x, recurrence.layers[-1]
    graph = loop.graph
    if not x.dims or x.dims[0] != recurrence.steps:
        # The exporter knew a number of steps that we cannot prove, so take just that many.
        x = graph.add("Slice", x, [0, 0, 0], [recurrence.steps, -1, -1])[0]
    stacks = top.outputs.stacks if top.outputs else []
    picks = _picks_of_last(stacks)
    keeps_all = top.outputs is not None and not top.outputs.only_last and not picks
    waits = {node: graph.guards.controls(node[0]) for node in picks or stacks}
    for layer in recurrence.layers:
        gru = _add_layer(recurrence, layer, x, every_step=keeps_all or layer is not top)
        if layer is recurrence.layers[0]:
            _wait_as(loop, gru)
        x = gru[0]
        # As the result, a final state can join those of other directions.
        final = x if layer is top and not stacks else gru[1]
        for tensor in layer.state.finals:
            graph.redirect(tensor, final)

    if stacks and not keeps_all and not picks:
        x = graph.add("ExpandDims", x, 0)[0]
    for node, controls in waits.items():
        graph.respell(node, "Identity", {"T": opdefs.encode("Identity", "T", tf.float32)})
        graph.connect(node, [x], _by_name(controls - graph.guards.controls(x)))
    for value in loop.carried:
        for tensor in value.finals if value not in loop.changing else ():
            graph.redirect(tensor, value.initial)
    hand_over_controls([*loop.nodes, *(stacks if picks else [])], gru)
    graph.prune()
    graph.forget_shapes()


def hand_over_controls(old: list[Node], new: Node) -> None:
    """Makes the other nodes that waited for the `old` ones wait for `new`."""
    gone = set(old)
    for user in {user: None for node in old for user in node.users if user not in gone}:
        new.graph.connect(user, controls=[new if c in gone else c for c in user.controls])


def _add_layer(recurrence: Recurrence, layer: Layer, x: Tensor, every_step: bool) -> Node:
    cell = layer.cell
    return recurrence.loop.graph.add(
        "OpweldGru",
        x,
        [] if recurrence.padding is None else [recurrence.padding],
        [_initial_state(recurrence.loop, layer, x)],
        named=f"{recurrence.loop.name}/gru",
        result="time_major" if every_step else "last",
        time_major=True,
        mask_time_major=True,
        needs_a_step=recurrence.needs_a_step,
        broadcasts=recurrence.broadcasts,
        units=[cell.units],
        input_weights=[tf.make_tensor_proto(cell.input_weights)],
        state_weights=[tf.make_tensor_proto(cell.state_weights)],
        biases=[tf.make_tensor_proto(cell.biases)],
        reset_after=[int(cell.reset_after)],
        reads=["forward"],
        writes=["forward"],
        pads=[layer.pads],
    )


def _initial_state(loop: Loop, layer: Layer, x: Tensor) -> Tensor:
    """The op takes a scalar zero for a state of zeros, which saves building it."""
    given = layer.state.initial
    fits = x.dims is not None and given.dims == (*x.dims[1:2], layer.cell.units)
    return loop.graph.const(0.0) if fits and is_zeros(loop, given) else given


def _picks_of_last(stacks: list[Node]) -> list[Node]:
    """The users of the stacked outputs, if each of them is `outputs[-1]`."""
    last = op.StridedSlice(Var(), [-1], Var(), [1], shrink_axis_mask=1)
    users = [user for stack in stacks for user in stack[0].users]
    return users if all(user.dtypes and match(last, user[0]) for user in users) else []


def _wait_as(loop: Loop, gru: Node) -> None:
    """Makes the op wait for all that the loop did, including the branch that it lay in."""
    graph, guards, inside = loop.graph, loop.graph.guards, set(loop.nodes)
    controls = {c for node in loop.nodes for c in node.controls if c not in inside}
    controls.update(*map(guards.controls, loop.entries))
    controls.difference_update(*map(guards.controls, gru.inputs))
    gates = {gate for entry in loop.entries for gate in guards.gates(entry)}
    gates.difference_update(*map(guards.gates, gru.inputs))
    pivots = [graph.add("Identity", gate) for gate in sorted(gates, key=lambda t: t.name)]
    graph.connect(gru, controls=_by_name(controls) + pivots)


def _by_name(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: node.name)
