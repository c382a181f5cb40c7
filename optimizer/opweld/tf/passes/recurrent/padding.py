"""Recognizes the choice that a loop makes, row by row, between a real step and a padded one."""

from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.passes.recurrent.reading import DiffersError, is_counter, listed
from opweld.tf.passes.recurrent.steps import READS, sequence_read_by

# For each comparison: where the counter stands, and whether true means a real step.
_COMPARISONS = {
    "Less": (0, True),
    "Greater": (1, True),
    "GreaterEqual": (0, False),
    "LessEqual": (1, False),
}
# `Select` takes a vector as one choice for each row. `SelectV2` would broadcast it along the rows.
_Spread = Literal["vector", "column", "matrix"]
_ACCEPTED = {"Select": ("vector", "matrix"), "SelectV2": ("column", "matrix")}


@dataclass(frozen=True)
class Choice:
    """`real` on a real step, and else `padded`. `padding` is a vector of lengths or a mask."""

    real: Tensor
    padded: Tensor | None = None
    padding: Tensor | None = None


@dataclass(frozen=True)
class _Condition:
    padding: Tensor
    means_real: bool
    spread: _Spread


def read_choice(loop: Loop, tensor: Tensor) -> Choice:
    tensor = loop.resolve(tensor)
    if tensor.op not in _ACCEPTED:
        return Choice(tensor)
    predicate, *branches = map(loop.resolve, tensor.node.inputs)
    condition = _read_condition(loop, predicate)
    if condition.spread not in _ACCEPTED[tensor.op]:
        raise DiffersError(f"{tensor.node} does not choose whole rows")
    real, padded = branches if condition.means_real else branches[::-1]
    return Choice(real, padded, condition.padding)


def _read_condition(loop: Loop, tensor: Tensor) -> _Condition:
    tensor = loop.resolve(tensor)
    node = tensor.node
    if node.op in READS:
        return _read_mask(loop, tensor)
    if node.op in _COMPARISONS:
        at, means_real = _COMPARISONS[node.op]
        lengths = loop.resolve(node.inputs[1 - at])
        is_vector = loop.is_outside(lengths) and lengths.rank in (1, None)
        if is_vector and is_counter(loop, node.inputs[at]):
            return _Condition(lengths, means_real, "vector")
    elif node.op in ("ExpandDims", "LogicalNot", "Tile"):
        inner = _read_condition(loop, node.inputs[0])
        if node.op == "LogicalNot":
            return _Condition(inner.padding, not inner.means_real, inner.spread)
        setting = listed(loop, node.inputs[1]) or node.inputs[1].items
        match node.op, inner.spread, setting:
            case "ExpandDims", "vector", 1 | -1:
                return _Condition(inner.padding, inner.means_real, "column")
            case "Tile", "column", [1, count]:
                spread: _Spread = "column" if count == 1 else "matrix"
                return _Condition(inner.padding, inner.means_real, spread)
    raise DiffersError(f"it chooses by {node}, which is neither a length nor a mask")


def _read_mask(loop: Loop, read: Tensor) -> _Condition:
    mask = sequence_read_by(loop, read)
    shape = read.shape or (mask.shape or ())[1:]
    if mask.dtype != tf.bool or not shape or shape[1:] not in ((), (1,)):
        raise DiffersError("the mask does not have one value for each row and step")
    return _Condition(mask, True, "column" if shape[1:] else "vector")
