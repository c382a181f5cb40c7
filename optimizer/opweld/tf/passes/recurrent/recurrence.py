"""Reads a whole loop as GRU layers: one, or several that feed each other within a step.

Nothing is changed here. Every value that leaves the loop must be accounted for, so that the loop
is dead once they have been replaced.
"""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from opweld.plans.sizes import Dim
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.loops import Carried, Loop
from opweld.tf.graph.nodes import Node, Tensor, post_order
from opweld.tf.passes.recurrent.cell import Cell, Update, read_cell, read_update
from opweld.tf.passes.recurrent.padding import Choice, read_choice
from opweld.tf.passes.recurrent.reading import DiffersError, constant, is_zeros
from opweld.tf.passes.recurrent.steps import (
    READS,
    WRITES,
    Collected,
    Duration,
    read_collected,
    read_duration,
    real_users,
    sequence_read_by,
)

Pads = Literal["zeros", "previous", "state"]


@dataclass
class Layer:
    state: Carried
    choice: Choice
    cell: Cell
    outputs: Collected | None = None
    # What a padded step puts out. With "state", the last output is the final state.
    pads: Pads = "state"


@dataclass(frozen=True)
class Recurrence:
    loop: Loop
    x: Tensor
    steps: Dim
    padding: Tensor | None
    layers: list[Layer]
    needs_a_step: bool
    broadcasts: bool


def read_recurrence(loop: Loop) -> Recurrence:
    try:
        layers = _read_layers(loop)
    except RecursionError:
        raise DiffersError("its body is far deeper than a GRU's") from None
    x, padding = sequence_read_by(loop, layers[0].cell.x), layers[0].choice.padding
    if any(layer.choice.padding != padding for layer in layers):
        raise DiffersError("its layers skip different steps")
    duration = read_duration(loop, x, padding)
    writes = _read_outputs(loop, layers, duration)
    _check_effects(loop, writes)
    ops = {node.op for node in loop.operations}
    broadcasts = not ops & {"ConcatV2", "Select"}
    needs_a_step = _needs_a_step(loop, layers)
    return Recurrence(loop, x, duration.steps, padding, layers, needs_a_step, broadcasts)


def _read_layers(loop: Loop) -> list[Layer]:
    """The first one reads the loop's input, and each other one the new state of the one before."""
    states = _find_states(loop)
    updates = {state: read_update(loop, state, choice.real) for state, choice in states.items()}
    widths = {n[0]: _input_width(loop, n[0]) for n in _reads(loop) if n.dtypes[0] == tf.float32}
    for state, update in updates.items():
        widths[state.current] = widths[states[state].real] = _state_width(state, update)
    pending = [
        Layer(state, choice, read_cell(loop, state, updates[state], widths))
        for state, choice in states.items()
    ]
    layers = [layer for layer in pending if layer.cell.x.op in READS]
    if len(layers) == 1:
        for before in layers:
            layers += [layer for layer in pending if layer.cell.x == before.choice.real][:1]
    if len(layers) != len(pending) or sum(layer.cell.x.op in READS for layer in layers) != 1:
        raise DiffersError("its cells do not form one stack over one input")
    return layers


def _find_states(loop: Loop) -> dict[Carried, Choice]:
    """The carried matrices from which their own next value is computed."""
    states = {}
    for value in loop.changing:
        if not value.dtype.is_floating or loop.resolve(value.next).op in WRITES:
            continue
        choice = read_choice(loop, value.next)
        if value.current.node not in _upstream(loop, [choice.real]):
            continue
        if value.dtype != tf.float32:
            raise DiffersError(f"its state is {value.dtype.name}, and the kernel's is float32")
        if choice.padded not in (None, value.current):
            raise DiffersError("a padded step does not keep the state")
        states[value] = choice
    if not states:
        raise DiffersError("it carries no state from step to step")
    return states


def _upstream(loop: Loop, tensors: list[Tensor]) -> set[Node]:
    """The nodes on whose values these depend within one iteration."""

    def operands(node: Node) -> list[Node]:
        return [loop.resolve(t).node for t in node.inputs] if node in inside else []

    inside = set(loop.operations)
    return set(post_order([loop.resolve(tensor).node for tensor in tensors], operands))


def _reads(loop: Loop) -> list[Node]:
    return [node for node in loop.operations if node.op in READS]


def _input_width(loop: Loop, read: Tensor) -> int:
    return _known_width([read.shape, (sequence_read_by(loop, read).shape or ())[1:]], "input")


def _state_width(state: Carried, update: Update) -> int:
    return _known_width(
        [t.shape for t in (state.current, state.initial, update.candidate)], "state"
    )


def _known_width(shapes: list[tuple[int | None, ...] | None], role: str) -> int:
    for shape in shapes:
        if shape and len(shape) == 2 and shape[1]:
            return shape[1]
    raise DiffersError(f"its {role} is not a matrix of a fixed width")


def _read_outputs(loop: Loop, layers: list[Layer], duration: Duration) -> list[Node]:
    """Gives the last layer its outputs, and returns the nodes that write them."""
    states, top, writes = [layer.state for layer in layers], layers[-1], []
    used = [value for value in loop.changing if any(map(real_users, value.finals))]
    if not used:
        raise DiffersError("nothing uses its results")
    for value in used:
        if value in states:
            continue
        if loop.resolve(value.next).op not in WRITES or top.outputs is not None:
            raise DiffersError("it has a result that is neither a GRU's output nor its state")
        top.outputs = read_collected(loop, value, duration.steps)
        top.pads = _read_pads(loop, top, read_choice(loop, top.outputs.value))
        if duration.ends_early and (top.pads != "zeros" or top.outputs.only_last):
            raise DiffersError("it stops at the longest row, but does not pad with zeros")
        writes.append(loop.resolve(value.next).node)
    return writes


def _read_pads(loop: Loop, layer: Layer, output: Choice) -> Pads:
    if (output.real, output.padding) != (layer.choice.real, layer.choice.padding):
        raise DiffersError("its output is not the new state of its last cell")
    if output.padded in (None, layer.state.current):
        return "state"
    assert output.padded is not None
    if is_zeros(loop, output.padded):
        return "zeros"
    previous = loop.carried_as(output.padded)
    if previous and is_zeros(loop, previous.initial) and read_choice(loop, previous.next) == output:
        return "previous"
    raise DiffersError("a padded step puts out neither zeros nor the output before it")


def _check_effects(loop: Loop, writes: list[Node]) -> None:
    for node in loop.operations:
        if node.op == "ReadVariableOp" and constant(loop, node[0]) is not None:
            continue
        if not (is_pure(node) or node.op == "NoOp" or node.op in READS or node in writes):
            raise DiffersError(f"it also runs {node}")


def _needs_a_step(loop: Loop, layers: list[Layer]) -> bool:
    """Whether the original fails on a sequence of no steps."""
    outputs = layers[-1].outputs
    if outputs is not None and not outputs.may_be_empty:
        return True
    # Keras shapes its zeros after a trial run of the first step.
    return any(loop.resolve(entry).op == "ZerosLike" for entry in loop.entries)
