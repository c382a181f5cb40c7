"""Finds where columns meet: a concatenation, a stack or a sum. One op can write such a result."""

from dataclasses import dataclass

import tensorflow as tf

from opweld.tf.graph.nodes import ARGUMENT, PLACEHOLDERS, Tensor
from opweld.tf.graph.patterns import Constant, Var, match, op, skip_identities
from opweld.tf.passes.columns.column import Column
from opweld.tf.passes.columns.extents import (
    VIEWS,
    static_size,
    unviewed,
    viewed,
    without_trailing_ones,
)
from opweld.tf.passes.columns.recognize import Recognizer

_JOINS = ("ConcatV2", "Pack")
_REQUEST_OPS = PLACEHOLDERS | {ARGUMENT, "ParseExample", "ParseExampleV2"}
# A larger product is a dense layer, which has a better kernel.
_LARGEST_MATRIX = 256
_DEEPEST = 64


@dataclass(frozen=True)
class Numeric:
    """Floats as they are, or in a sum, multiplied by `matrix`, which is flattened."""

    tensor: Tensor
    matrix: tuple[float, ...] = ()


@dataclass(frozen=True)
class Part:
    """`width` floats for each of the group's rows. That may be several rows of a column."""

    value: Column | Numeric
    width: int


@dataclass(frozen=True)
class Group:
    """The parts must agree on their first `batch_rank` dimensions, or the request fails."""

    result: Tensor
    batch_rank: int
    parts: tuple[Part, ...]
    # Whether the parts are added, and then `bias`. Otherwise they lie side by side.
    summed: bool = False
    bias: tuple[float, ...] = ()

    @property
    def columns(self) -> list[Column]:
        return [part.value for part in self.parts if isinstance(part.value, Column)]

    @property
    def tail(self) -> tuple[int, ...]:
        """The static dimensions of the result."""
        return tuple(size or 0 for size in (self.result.shape or ())[self.batch_rank :])


class Grouper:
    def __init__(self, recognizer: Recognizer) -> None:
        self._column_at = recognizer.column_at

    def group_at(self, result: Tensor) -> Group | None:
        """The group that ends at `result`. A column on its own is a group of one."""
        if result.dtype != tf.float32:
            return None
        if column := self._column_at(result):
            return Group(result, column.batch_rank, (Part(column, column.table.width),))
        if result.op not in (*VIEWS, *_JOINS, "AddN", "BiasAdd", "Sum") or not result.shape:
            return None
        rank = max([1, *(axis + 1 for axis, size in enumerate(result.shape) if size is None)])
        core = self._core(result, rank)
        if core.op in _JOINS:
            rank = max(rank, _join_rank(core))
            core = self._core(result, rank)
        if not (width := _width(result, rank)):
            return None
        group = self._sum(result, core, rank) or Group(result, rank, self._parts(core, rank, 0))
        fits = group.summed or sum(part.width for part in group.parts) == width
        return group if fits and _is_of_features(group) else None

    def _core(self, tensor: Tensor, rank: int) -> Tensor:
        """`tensor` from before its reshaping, short of a result that others need as it is."""
        while not self._column_at(tensor) and (source := viewed(tensor, rank)):
            if source.op in (*_JOINS, "AddN", "BiasAdd") and not _has_one_user(source):
                break
            tensor = source
        return tensor

    def _parts(self, tensor: Tensor, rank: int, depth: int) -> tuple[Part, ...]:
        width = _width(tensor, rank)
        tensor = self._core(tensor, rank)
        column = self._column_at(tensor)
        if column and column.batch_rank >= rank:
            return (Part(column, width),)
        operands = _joined(tensor, rank) if depth < _DEEPEST else []
        cheap = all(unviewed(item, rank).op in _REQUEST_OPS for item in operands)
        if operands and (depth == 0 or cheap or _has_one_user(tensor)):
            return tuple(part for item in operands for part in self._parts(item, rank, depth + 1))
        return (Part(Numeric(tensor), width),)

    def _sum(self, result: Tensor, core: Tensor, rank: int) -> Group | None:
        width, bias = _width(result, rank), None
        adds_bias = core.op == "BiasAdd" and core.node.attr("data_format") == b"NHWC"
        if adds_bias and core.rank == rank + 1:
            inner, offsets = core.node.inputs
            bias = offsets.value
            if bias is None or bias.shape != (width,) or not _has_one_user(inner):
                return None
            core = self._core(inner, rank)
        terms = _terms(core, rank)
        if bias is not None and not terms:
            terms = [core]
        if not terms or any(_width(term, rank) != width for term in terms):
            return None
        parts = tuple(Part(self._term(term, rank), width) for term in terms)
        return Group(result, rank, parts, True, () if bias is None else tuple(bias.tolist()))

    def _term(self, tensor: Tensor, rank: int) -> Column | Numeric:
        tensor = self._core(tensor, rank)
        column = self._column_at(tensor)
        if column and column.batch_rank >= rank:
            return column
        x, matrix = Var(), Constant(where=lambda value: 0 < value.size <= _LARGEST_MATRIX)
        found = match(op.MatMul(x, matrix), tensor) if rank == 1 else None
        values = found[matrix].value if found else None
        if found and values is not None and (found[x].shape or ())[1:] == values.shape[:1]:
            return Numeric(self._core(found[x], rank), tuple(values.ravel().tolist()))
        return Numeric(tensor)


def _width(tensor: Tensor, rank: int) -> int:
    """The number of elements after the batch dimensions; zero if that is not static."""
    shape = tensor.shape
    return (static_size(shape[rank:]) or 0) if shape is not None and len(shape) >= rank else 0


def _has_one_user(tensor: Tensor) -> bool:
    return sum(user.op != "Shape" for user in tensor.users) == 1


def _axis(join: Tensor) -> int | None:
    axis = (join.node.attr("axis"),) if join.op == "Pack" else join.node.inputs[-1].items
    return axis[0] % join.rank if axis and isinstance(axis[0], int) and join.rank else None


def _join_rank(join: Tensor) -> int:
    return len(without_trailing_ones((join.dims or ())[: _axis(join)]))


def _joined(tensor: Tensor, rank: int) -> list[Tensor]:
    """The operands of a concatenation or stack that lays them side by side in each row."""
    axis = _axis(tensor) if tensor.op in _JOINS else None
    if axis is None or axis < rank or static_size((tensor.shape or ())[rank:axis]) != 1:
        return []
    operands = tensor.node.inputs if tensor.op == "Pack" else tensor.node.inputs[:-1]
    free = () if tensor.op == "Pack" else (axis,)
    shapes = {
        tuple(size for at, size in enumerate(item.shape or ()) if at >= rank and at not in free)
        for item in operands
    }
    if len(shapes) > 1 or len({item.rank for item in operands}) > 1:
        return []
    fits = all(_width(item, rank) for item in operands)
    return operands if fits and not _is_interaction(operands) else []


def _is_interaction(operands: list[Tensor]) -> bool:
    """A repeated query, or `[q, k, q - k, q * k]`: an attention unit, which has its own kernel."""
    own = set(operands)
    pairs = (set(item.node.inputs) for item in operands)
    return len(own) == 1 < len(operands) or any(len(pair) == 2 and pair <= own for pair in pairs)


def _terms(tensor: Tensor, rank: int) -> list[Tensor]:
    """The operands of `AddN`, or of a join that is summed along the axis that it joins on."""
    if tensor.op == "AddN":
        shapes = {(term.rank, (term.shape or ())[rank:]) for term in tensor.node.inputs}
        return tensor.node.inputs if len(shapes) == 1 else []
    if tensor.op != "Sum":
        return []
    join = skip_identities(tensor.node.inputs[0])
    operands = _joined(join, rank) if _has_one_user(join) else []
    axis, shape = (_axis(join) or 0) if operands else 0, join.shape or ()
    along = tensor.node.inputs[1].items in ((axis,), (axis - len(shape),))
    return operands if operands and along and shape[axis] == len(operands) else []


def _is_input(part: Part) -> bool:
    return isinstance(part.value, Numeric) and part.value.tensor.op in _REQUEST_OPS


def _is_of_features(group: Group) -> bool:
    return bool(group.columns) or (len(group.parts) > 1 and all(map(_is_input, group.parts)))
