"""Finds padding that cannot reach a result, so that the kernel may leave those positions out.

A candidate is a mask with one number for each position. Suppose that it is 0 at some position,
or 1. The position can go if every sum over the sequence then gets 0 from it, and every softmax a
score so low that its weight is 0.

The argument needs all values to be finite and modest, since 0 times NaN is NaN. So steps that
could make others rule it out, and the kernel leaves nothing out of an example with an extreme
input. Nor does it where a softmax finds all its keys masked.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from opweld.plans.dense.program import FUNCTIONS, KEYS, MOVES, ROWS, WIDTH, Program, Step, needed
from opweld.plans.dense.ranges import ZERO, Range, range_of, stays_finite

# A masked score is at most this. The kernel checks that a softmax has a key far above it.
_MASKED = -5e8
# Multiply-adds for each position, below which finding the padding costs more than it saves.
_WORTH_SKIPPING = 400
_CHEAP = FUNCTIONS | MOVES | {"load", "constant", "position", "length", "sum"}


@dataclass(frozen=True)
class Padding:
    """The positions of `sequence` at which `mask` is `value` change no result."""

    sequence: int
    mask: Step
    value: int


def find_padding(p: Program, steps: Sequence[Step], results: Sequence[Step]) -> list[Padding]:
    found: list[Padding] = []
    for sequence in sorted({p.root(step.rows) for step in steps} - {0}):
        along = [step for step in steps if sequence in (p.root(step.rows), p.root(step.keys))]
        if sum(step.multiply_adds for step in along) < _WORTH_SKIPPING:
            continue
        anywhere: dict[Step, Range] = {}
        for step in steps:
            anywhere[step] = range_of(p, step, [anywhere[operand] for operand in step.operands])
        finite = all(stays_finite(s, [anywhere[o] for o in s.operands]) for s in along)
        if not finite or any(
            anywhere[step].high == math.inf for step in along if not step.operands
        ):
            continue
        masks = (
            Padding(sequence, step, value)
            for step in reversed(along)
            if step.width == 1 and not step.keys and _is_mask(steps, step)
            for value in (0, 1)
        )
        unseen = (mask for mask in masks if _is_unseen(p, steps, results, anywhere, mask))
        found += itertools.islice(unseen, 1)
    return found


def _is_mask(steps: Sequence[Step], step: Step) -> bool:
    counts = step.name == "load" or (step.is_small and step.name in FUNCTIONS)
    return counts and all(s.name in _CHEAP and not s.keys for s in needed(steps, [step]))


def _is_unseen(
    p: Program,
    steps: Sequence[Step],
    results: Sequence[Step],
    anywhere: dict[Step, Range],
    padding: Padding,
) -> bool:
    # What each step gives where a padded position is its row, and where it is its key.
    known = {ROWS: dict(anywhere), KEYS: dict(anywhere)}

    def counts(step: Step, role: int) -> bool:
        return p.root(step.rows if role == ROWS else step.keys) == padding.sequence

    for step in steps:
        for role in (role for role in known if counts(step, role)):
            given = known[ROWS + KEYS - role if step.name == "flip" else role]
            known[role][step] = range_of(p, step, [given[operand] for operand in step.operands])
        if step is padding.mask:
            known[ROWS][step] = Range(padding.value, padding.value)

        first = step.operands[0] if step.operands else step
        over = step.parameters[0] if step.name in ("sum", "max", "min") else WIDTH
        if over != WIDTH and counts(first, over):
            unseen = step.name == "sum" and known[over][first] == ZERO
        elif step.name == "softmax" and counts(step, KEYS):
            unseen, known[KEYS][step] = known[KEYS][first].high <= _MASKED, ZERO
        elif step.name == "mix" and counts(first, KEYS):
            unseen = ZERO in (known[KEYS][first], known[ROWS][step.operands[1]])
        else:
            continue
        if not unseen:
            return False
    # The kernel writes zeros where it leaves a position out of a result.
    return all(
        known[role][step] == ZERO and not (step.rows and step.keys)
        for step in results
        for role in known
        if counts(step, role)
    )
