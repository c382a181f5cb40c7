"""Where ops name axes, so that -1 and 2 are the same axis of a tensor of rank 3."""

from typing import Any

import numpy as np

from opweld.tf.graph.nodes import Node

REDUCTIONS = frozenset({"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"})
# Op -> the attribute or input that names axes, and the input that they are axes of.
_AXES: dict[str, tuple[str | int, int]] = {
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin", "Cumprod", "Cumsum"], (1, 0)),
    **dict.fromkeys(["ExpandDims", "ReverseV2"], (1, 0)),
    **dict.fromkeys(["OneHot", "Pack", "Unpack"], ("axis", 0)),
    "ConcatV2": (-1, 0),
    "GatherV2": (2, 0),
    "Split": (0, 1),
    "SplitV": (2, 0),
    "Squeeze": ("squeeze_dims", 0),
}
_ADD_AN_AXIS = ("ExpandDims", "OneHot", "Pack")
_TAKE_A_SET = REDUCTIONS | {"ExpandDims", "ReverseV2", "Squeeze"}


def names_axes(node: Node, where: str | int) -> bool:
    """Whether that attribute, or the input at that position, names axes."""
    named = _AXES.get(node.op, (None,))[0]
    return where == (len(node.inputs) - 1 if named == -1 else named)


def same_axes(node: Node, found: Any, wanted: Any) -> bool:
    """Whether the node would do the same with `wanted` as it does with `found`."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.size != wanted.size or (wanted.size and wanted.dtype.kind != "i"):
        return False
    if node.op not in _TAKE_A_SET and found.shape != wanted.shape:
        return False
    spellings = [found.ravel().tolist(), wanted.ravel().tolist()]
    if spellings[0] == spellings[1]:
        return True
    if (rank := node.inputs[_AXES[node.op][1]].rank) is None:
        return False
    rank += node.op in _ADD_AN_AXIS
    if any(not -rank <= axis < rank for axes in spellings for axis in axes):
        return False
    first, second = (sorted(axis % rank for axis in axes) for axes in spellings)
    return first == second
