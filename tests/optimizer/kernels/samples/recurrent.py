"""Recurrent plans, with what a plain loop over each row computes in double precision."""

from dataclasses import replace
from itertools import product

import numpy as np

from opweld.plans.recurrent import Cell, Direction, Lengths, Operand, Recurrence
from tests.support.native import Sample


def gate(cell, a):
    if cell.gate_slope is None:
        return 1 / (1 + np.exp(-a))
    return np.clip(cell.gate_slope * a + 0.5, 0, 1)


def gru_step(cell, projected, score, h):
    given, count = cell.parameters, len(projected) // len(h)
    (*z, r, c), (*uz, ur, uc) = (
        np.split(projected, count),
        np.split(given["state_weights"], count, 1),
    )
    r, bias = gate(cell, r + h @ ur), given["reset_bias"]
    c = np.tanh(c + ((r * h) @ uc if bias is None else r * (h @ uc + bias)))
    w = gate(cell, z[0] + h @ uz[0]) if z else 1
    if cell.kind == "attention_gru":
        w = w * (1 - score if given["complements_score"] else score)
    return [w * c + (1 - w) * h if given["takes_candidate"] else w * h + (1 - w) * c]


def lstm_step(cell, projected, _, h, c):
    given = {name: value for name, value in cell.parameters.items() if value is not None}
    i, f, o, g = np.split(projected + h @ given["state_weights"], 4)
    pi, pf, po = given.get("peepholes", (0, 0, 0))
    c = gate(cell, f + pf * c) * c + gate(cell, i + pi * c) * np.tanh(g)
    c = np.clip(c, *given.get("cell_clip", (-np.inf, np.inf)))
    h = (gate(cell, o + po * c) * np.tanh(c)) @ given.get("projection", np.eye(len(c)))
    return [np.clip(h, *given.get("output_clip", (-np.inf, np.inf))), c]


STEPS = {"gru": gru_step, "attention_gru": gru_step, "lstm": lstm_step}


class Maker:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def floats(self, *shape):
        return self.random.uniform(-1, 1, shape).astype(np.float32)

    def weights(self, rows, columns):
        return self.floats(rows, columns) / np.float32(rows**0.5)

    def cell(self, kind, states, gates, **parameters):
        columns = gates * states[-1]
        parameters["state_weights"] = self.weights(states[0], columns)
        return Cell(kind, states, self.weights(3, columns), self.floats(columns), parameters)

    def gru(self, units, reset_after=False, takes_candidate=False, **attention):
        kind, gates = (
            "attention_gru" if attention else "gru",
            2 + attention.get("has_update_gate", 1),
        )
        bias = self.floats(units) if reset_after else None
        return self.cell(
            kind, (units,), gates, reset_bias=bias, takes_candidate=takes_candidate, **attention
        )

    def lstm(self, units, outputs=None, peeps=False, clips=False):
        return self.cell(
            "lstm",
            (outputs or units, units),
            4,
            peepholes=self.floats(3, units) if peeps else None,
            projection=self.weights(units, outputs) if outputs else None,
            cell_clip=np.float32([-0.3, 0.5]) if clips else None,
            output_clip=np.float32([-0.1, 0.1]) if clips and outputs else None,
        )

    def sample(self, directions, rows, steps, padding=None, axes="btf", result="btf", given=True):
        cell = directions[0].cell
        features = len(cell.bias if cell.input_weights is None else cell.input_weights)
        arrays = {"x": self.floats(rows, steps, features), "scores": self.floats(rows, steps) ** 2}
        lengths = np.int32((steps + 3 * np.arange(rows)) % (steps + 1))
        real = np.ones((rows, steps), bool)
        plan = Recurrence((), Operand("x", axes), result)
        if padding == "lengths":
            real, arrays["lengths"] = np.arange(steps) < lengths[:, None], lengths
            plan = replace(plan, lengths=Lengths("lengths", "b", checked=True))
        elif padding == "mask":
            real = arrays["mask"] = (self.floats(rows, steps) > -0.3) & (lengths[:, None] > 0)
            plan = replace(plan, mask=Operand("mask", axes[:2]))
        if cell.kind == "attention_gru":
            plan = replace(plan, scores=Operand("scores", axes[:2]))
        sequences, finals = [], []
        for number, direction in enumerate(directions):
            initial = [self.floats(rows, width) * given for width in direction.cell.states]
            names = [f"state {number}.{k}" for k in range(len(initial))] if given else []
            arrays |= dict(zip(names, initial, strict=False))
            started = replace(direction, initial=tuple(names))
            plan = replace(plan, directions=(*plan.directions, started))
            sequence, last, states = looped(direction, arrays, real, initial)
            sequences.append(last if result == "bf" else sequence)
            finals += states
        if padding == "mask" or all(d.reads != "backward" for d in directions):
            arrays["x"][~real] = np.nan  # Padding must not be read.
        for operand in plan.operands.values():
            if operand.axes[0] == "t":
                arrays[operand.source] = arrays[operand.source].swapaxes(0, 1).copy()
        joined = np.concatenate(sequences, -1)
        outputs = [joined.swapaxes(0, 1) if result == "tbf" else joined, *finals]
        plan, names = plan.numbered()
        return Sample(plan, [arrays[n] for n in names], [y.astype(np.float32) for y in outputs])


def looped(direction, arrays, real, initial):
    """The output of each step, that of the last iteration, and the final states."""
    cell, (rows, steps) = direction.cell, real.shape
    sequence, last = np.zeros((rows, steps, cell.states[0])), np.zeros((rows, cell.states[0]))
    finals = [state.astype(np.float64) for state in initial]
    for row in range(rows):
        states = [state[row] for state in finals]
        output = states[0] * (direction.pads == "state")
        end = {"forward": 0, "backward": steps}.get(direction.reads, real[row].sum())
        for i in range(steps):
            at = end - 1 - i if i < end else i
            if real[row, at if "mask" in arrays else i]:
                x = np.float64(arrays["x"][row, at])
                projected = (
                    x if cell.input_weights is None else x @ cell.input_weights
                ) + cell.bias
                states = STEPS[cell.kind](cell, projected, arrays["scores"][row, at], *states)
                output = states[0]
            elif direction.pads == "zeros":
                output = np.zeros_like(output)
            sequence[row, i if direction.writes == "forward" else at] = output
        last[row] = output
        for final, state in zip(finals, states, strict=True):
            final[row] = state
    return sequence, last, finals


def samples():
    make = Maker()
    for units, after in product((1, 3, 16, 17, 45), (False, True)):
        cell = make.gru(units, after, takes_candidate=units == 17)
        yield make.sample([Direction(cell)], 26 if units < 20 else 3, 4, "lengths")
    for units, outputs, peeps in product((1, 16, 19), (None, 3, 90), (False, True)):
        cell = make.lstm(units, outputs, peeps, clips=units == 19)
        yield make.sample([Direction(cell)], 7, 3, "mask")
    for gated, complements, takes in product((False, True), repeat=3):
        cell = make.gru(17, takes, takes, has_update_gate=gated, complements_score=complements)
        order = "backward" if takes else "forward"
        yield make.sample(
            [Direction(cell, (), order, order)], 26, 5, "mask", "tbf" if gated else "btf"
        )
    for cell in (make.gru(5), make.lstm(5, peeps=True)):
        yield make.sample([Direction(replace(cell, gate_slope=0.9, input_weights=None))], 3, 4)
    a, b = make.lstm(5), make.gru(2, reset_after=True)
    for pads, padding in product(("zeros", "previous", "state"), (None, "lengths", "mask")):
        pair = [Direction(a, pads=pads), Direction(b, (), "backward", "backward", pads)]
        yield make.sample(pair, 7, 6, padding, "tbf", "btf")
        yield make.sample(pair, 7, 6, padding, "btf", "bf", given=padding == "mask")
    within = Direction(a, (), "backward_within_length", "backward_within_length")
    yield make.sample([within, Direction(b, (), "backward_within_length")], 50, 6, "lengths")
    yield make.sample([Direction(b)], 1, 500, result="tbf", given=False)
    yield make.sample([within], 2, 0, "lengths")
    yield make.sample([Direction(a)], 0, 3)
