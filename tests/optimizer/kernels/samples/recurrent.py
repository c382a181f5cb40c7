"""Recurrent plans, with what a plain loop over each row computes in double precision."""

from dataclasses import replace
from itertools import product

import numpy as np

from opweld.plans.recurrent import Cell, Direction, Lengths, Operand, Recurrence
from tests.support.native import Sample


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gru_step(given, projected, states):
    [h], (z, r, c) = states, np.split(projected, 3)
    uz, ur, uc = np.split(given["state_weights"], 3, 1)
    z, r, bias = sigmoid(z + h @ uz), sigmoid(r + h @ ur), given["reset_bias"]
    c = np.tanh(c + ((r * h) @ uc if bias is None else r * (h @ uc + bias)))
    return [z * c + (1 - z) * h if given["takes_candidate"] else z * h + (1 - z) * c]


STEPS = {"gru": gru_step}


class Maker:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def floats(self, *shape):
        return self.random.uniform(-1, 1, shape).astype(np.float32)

    def weights(self, rows, columns):
        return self.floats(rows, columns) / np.float32(rows**0.5)

    def gru(self, units, reset_after=False, takes_candidate=False):
        parameters = {
            "state_weights": self.weights(units, 3 * units),
            "reset_bias": self.floats(units) if reset_after else None,
            "takes_candidate": takes_candidate,
        }
        return Cell("gru", (units,), self.weights(3, 3 * units), self.floats(3 * units), parameters)

    def sample(self, directions, rows, steps, padding=None, axes="btf", result="btf", given=True):
        arrays = {"x": self.floats(rows, steps, 3)}
        lengths = np.int32((steps + 3 * np.arange(rows)) % (steps + 1))
        real = np.ones((rows, steps), bool)
        plan = Recurrence((), Operand("x", axes), result)
        if padding == "lengths":
            real, arrays["lengths"] = np.arange(steps) < lengths[:, None], lengths
            plan = replace(plan, lengths=Lengths("lengths", "b", checked=True))
        elif padding == "mask":
            real = arrays["mask"] = (self.floats(rows, steps) > -0.3) & (lengths[:, None] > 0)
            plan = replace(plan, mask=Operand("mask", axes[:2]))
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
                projected = np.float64(arrays["x"][row, at]) @ cell.input_weights + cell.bias
                states = STEPS[cell.kind](cell.parameters, projected, states)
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
    a, b = make.gru(5), make.gru(2, reset_after=True)
    for pads, padding in product(("zeros", "previous", "state"), (None, "lengths", "mask")):
        pair = [Direction(a, pads=pads), Direction(b, (), "backward", "backward", pads)]
        yield make.sample(pair, 7, 6, padding, "tbf", "btf")
        yield make.sample(pair, 7, 6, padding, "btf", "bf", given=padding == "mask")
    within = Direction(a, (), "backward_within_length", "backward_within_length")
    yield make.sample([within, Direction(b, (), "backward_within_length")], 50, 6, "lengths")
    yield make.sample([Direction(b)], 1, 500, result="tbf", given=False)
    yield make.sample([within], 2, 0, "lengths")
    yield make.sample([Direction(a)], 0, 3)
