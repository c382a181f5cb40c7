"""Reads a whole loop as layers: one, or several that feed each other within a step.

Nothing is changed here. Every value that leaves the loop must be accounted for, so that the loop
is dead once they have been replaced.
"""

from dataclasses import dataclass, replace

from opweld.plans.recurrent import Direction, Lengths, Operand, Pads, Recurrence
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.loops import Carried, Loop
from opweld.tf.graph.nodes import Node, Tensor, post_order
from opweld.tf.graph.patterns import op
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.passes.recurrent import steps
from opweld.tf.passes.recurrent.algebra import Algebra, regroup_hard_gates
from opweld.tf.passes.recurrent.cells import Reading, kinds
from opweld.tf.passes.recurrent.constants import constant, is_zeros
from opweld.tf.passes.recurrent.padding import Choice, read_choice
from opweld.tf.passes.recurrent.reads import Read, read_step, side_by_side
from opweld.tf.passes.recurrent.steps import Collected, Duration


@dataclass(frozen=True)
class Layer:
    """All plans have the loop's input as `x`, though only the first layer reads it."""

    name: str
    plan: Recurrence
    states: list[Carried]


def read_layers(loop: Loop) -> tuple[list[Layer], Collected | None]:
    """The layers, first to last, and the outputs of the last one if they are used."""
    regroup_hard_gates(loop)
    states = _find_states(loop)
    found = {node[0]: read_step(loop, node[0]) for node in loop.operations if node.dtypes}
    reads = {tensor: read for tensor, read in found.items() if read}
    readings, x = _read_cells(loop, states, reads)
    paddings = {choice.padding for choice in states.values()}
    need(len(paddings) == 1, "its states skip different steps")
    padding = paddings.pop()
    lengths = padding if isinstance(padding, Lengths) else None
    x, duration = steps.read_duration(loop, x, lengths.source if lengths else None)
    outputs, pads = _read_outputs(loop, states, readings[-1].states[0], duration)
    _check_effects(loop, [*(read.node for read in reads), *([outputs.write] if outputs else [])])

    # Keras shapes its zeros after a trial run of the first step.
    tries_a_step = any(loop.match(op.ZerosLike(...), entry) for entry in loop.entries)
    if lengths and duration.longest and duration.longest.node.inputs[1].value is not None:
        # A scalar has no such axis to take the longest over.
        lengths = replace(lengths, takes_scalar=False)
    common = Recurrence(
        (),
        Operand(x.sequence, x.axes, not {"ConcatV2", "Select"} & {n.op for n in loop.operations}),
        "tbf",
        mask=None if lengths else padding,
        lengths=lengths,
        steps=duration.fixed,
        needs_a_step=tries_a_step or bool(outputs and not outputs.may_be_empty),
    )
    carried, layers = {value.current: value for value in loop.changing}, []
    for reading in readings:
        values = [carried[state] for state in reading.states]
        direction = Direction(reading.cell, _initial(loop, values, reading, x), pads=pads)
        scores = Operand(read.sequence, read.axes, True) if (read := reading.scores) else None
        plan = replace(common, directions=(direction,), scores=scores)
        layers.append(Layer(reading.name, plan, values))
    return layers, outputs


def _find_states(loop: Loop) -> dict[Tensor, Choice]:
    """The carried matrices from which their own next value is computed, with that value."""

    def operands(node: Node) -> list[Node]:
        return [loop.resolve(t).node for t in node.inputs] if node in inside else []

    states, inside = {}, set(loop.operations)
    for value in loop.changing:
        is_flow = loop.match(op.TensorArrayWriteV3(...), value.next)
        if not value.dtype.is_floating or is_flow:
            continue
        choice = read_choice(loop, value.next)
        if value.current.node in post_order([choice.real.node], operands):
            kind = value.dtype.name
            need(kind == "float32", f"its state is {kind}, and the kernel's is float32")
            need(choice.padded in (None, value.current), "a padded step does not keep the state")
            states[value.current] = choice
    need(states, "it carries no state from step to step")
    return states


def _read_cells(
    loop: Loop, states: dict[Tensor, Choice], reads: dict[Tensor, Read]
) -> tuple[list[Reading], Read]:
    """The first one reads the loop's input, and each other one the output of the one before."""
    updates = {state: choice.real for state, choice in states.items()}
    widths = {}
    for value in (value for value in loop.changing if value.current in states):
        new = updates[value.current]
        shapes = [t.shape for t in (value.current, value.initial, new, *new.node.inputs)]
        known = [shape[1] for shape in shapes if shape and len(shape) == 2 and shape[1]]
        need(known, "its state is not a matrix of a fixed width")
        widths[value.current] = widths[new] = known[0]
    algebra = Algebra(loop, reads, widths)
    cells = [cell for h in states for kind in kinds() if (cell := kind.read(algebra, h, updates))]
    formulas = " or ".join(kind.FORMULA for kind in kinds())
    covered = [state for cell in cells for state in cell.states]
    need(set(covered) == set(states), f"the new state is not {formulas}")
    stack = [cell for cell in cells if all(map(algebra.read, cell.inputs))][:1]
    for before in stack:
        stack += [cell for cell in cells if cell.inputs == (updates[before.states[0]],)][:1]
    one_stack = len(stack) == len(cells) and len(covered) == len(states)
    need(one_stack, "its cells do not form one stack over one input")
    return stack, side_by_side([algebra.reads[source] for source in stack[0].inputs])


def _initial(loop: Loop, values: list[Carried], reading: Reading, x: Read) -> tuple[Tensor, ...]:
    """None of them if all are zeros, which saves building them."""
    pairs = zip(values, reading.cell.states, strict=True)
    fit = all(value.initial.dims == (x.size("b"), width) for value, width in pairs)
    given = tuple(value.initial for value in values)
    return () if fit and all(is_zeros(loop, state) for state in given) else given


def _read_outputs(
    loop: Loop, states: dict[Tensor, Choice], h: Tensor, duration: Duration
) -> tuple[Collected | None, Pads]:
    used = [value for value in loop.changing if any(map(steps.real_users, value.finals))]
    need(used, "nothing uses its results")
    if not (others := [value for value in used if value.current not in states]):
        return None, "state"
    outputs = steps.read_collected(loop, others[0], duration)
    if outputs is None or len(others) > 1:
        raise MissError("it has a result that is neither its cell's output nor a state")
    pads = _read_pads(loop, h, states[h], read_choice(loop, outputs.value))
    ends_well = duration.longest is None or (pads == "zeros" and not outputs.only_last)
    need(ends_well, "it stops at the longest row, but does not pad with zeros")
    return outputs, pads


def _read_pads(loop: Loop, h: Tensor, state: Choice, output: Choice) -> Pads:
    same = (output.real, output.padding) == (state.real, state.padding)
    need(same, "its output is not the new state of its last cell")
    if output.padded is None or output.padded == h:
        return "state"
    if is_zeros(loop, output.padded):
        return "zeros"
    previous = loop.carried_as(output.padded)
    if previous and is_zeros(loop, previous.initial) and read_choice(loop, previous.next) == output:
        return "previous"
    raise MissError("a padded step puts out neither zeros nor the output before it")


def _check_effects(loop: Loop, known: list[Node]) -> None:
    for node in loop.operations:
        is_weight = node.op == "ReadVariableOp" and constant(loop, node[0]) is not None
        need(
            is_pure(node) or is_weight or node.op == "NoOp" or node in known, f"it also runs {node}"
        )
