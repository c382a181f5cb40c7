"""Recognizes the choice that a loop makes, row by row, between a real step and a padded one."""

from dataclasses import dataclass, replace

import tensorflow as tf

from opweld.plans.recurrent import Lengths, Operand
from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import OneOf, Var, op, variables
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.passes.recurrent.reads import column, read_step


@dataclass(frozen=True)
class Choice:
    """`real` on a real step, and else `padded`. `padding` is a mask or the lengths."""

    real: Tensor
    padded: Tensor | None = None
    padding: Operand | None = None


@dataclass(frozen=True)
class _Condition:
    padding: Operand
    means_real: bool
    # 0 for a vector.
    columns: int | None
    # Whether lengths of rank 0 would get this far.
    takes_scalar: bool = False


def read_choice(loop: Loop, tensor: Tensor) -> Choice:
    predicate, yes, no = variables("predicate yes no")
    broadcasting = op.SelectV2(predicate, yes, no)
    if not (found := loop.match(OneOf(broadcasting, op.Select(predicate, yes, no)), tensor)):
        return Choice(loop.resolve(tensor))
    condition, broadcasts = _read_condition(loop, found[predicate]), broadcasting in found
    # `Select` takes a vector as one choice for each row. `SelectV2` broadcasts it along the rows.
    need(condition.columns != (0 if broadcasts else 1), f"{tensor.node} does not choose whole rows")
    real, padded = (loop.resolve(found[v]) for v in (yes, no)[:: 1 if condition.means_real else -1])
    padding = replace(condition.padding, broadcasts=broadcasts)
    if isinstance(padding, Lengths):
        padding = replace(padding, takes_scalar=condition.takes_scalar)
    return Choice(real, padded, padding)


def _read_condition(loop: Loop, tensor: Tensor) -> _Condition:
    tensor, inner, repeats = loop.resolve(tensor), Var(), Var()
    if mask := read_step(loop, tensor):
        one_each = tensor.dtype == tf.bool and ("f" not in mask.axes or mask.width == 1)
        need(one_each, "the mask does not have one value for each row and step")
        return _Condition(Operand(mask.sequence, mask.axes), True, mask.width or 0)
    t, lengths = loop.counter, loop.outer
    within, beyond = OneOf(t < lengths, lengths > t), OneOf(t >= lengths, lengths <= t)
    if found := loop.match(OneOf(within, beyond), tensor):
        given = found[lengths]
        if given.rank in (1, None):
            return _Condition(Lengths(given, "b"), within in found, 0, takes_scalar=True)
        if (given.shape or ())[1:] == (1,):
            return _Condition(Lengths(given, "bf"), within in found, 1)
    last = op.ExpandDims(inner, Var(where=lambda axis: axis.items == (-1,)))
    upright, negated = OneOf(last, column(inner)), ~inner
    if found := loop.match(OneOf(negated, upright, op.Tile(inner, repeats)), tensor):
        before = _read_condition(loop, found[inner])
        if negated in found:
            return replace(before, means_real=not before.means_real)
        if upright in found and before.columns == 0:
            return replace(before, columns=1, takes_scalar=last in found)
        match before.columns, repeats in found and found[repeats].items:
            case 1, [1, count]:
                return replace(before, columns=1 if count == 1 else None, takes_scalar=False)
    raise MissError(f"it chooses by {tensor.node}, which is neither a length nor a mask")
