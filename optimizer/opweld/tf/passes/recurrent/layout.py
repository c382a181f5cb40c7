"""Takes the transposes and reversals around a one-direction `OpweldGru` into its attributes.

x -> ReverseSequence -> Transpose -> GRU -> Transpose -> ReverseSequence      becomes
x -> GRU(batch-major, reads and writes backward within each length)
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.shape_rules import integers
from opweld.tf.passes.recurrent.lowering import hand_over_controls

_WITHIN_LENGTH = "backward_within_length"


@dataclass(frozen=True)
class _View:
    """`tensor` holds the loop's steps in this layout and order, `passed` ops away from the op."""

    tensor: Tensor
    time_major: bool = True
    order: str = "forward"
    lengths: Tensor | None = None
    passed: tuple[Node, ...] = ()

    def across(self, node: Node, beyond: Tensor) -> "_View | None":
        """The view from the other side of a node. Each such op is its own inverse."""
        there = replace(self, tensor=beyond, passed=(*self.passed, node))
        time, rows = (0, 1) if self.time_major else (1, 0)
        if node.controls:
            return None
        if node.op == "Transpose" and integers(node.inputs[1]) in ([1, 0], [1, 0, 2]):
            return replace(there, time_major=not self.time_major)
        if node.op == "ExpandDims" and beyond.dtype == tf.bool and beyond.rank == 2:
            return there if integers(node.inputs[1]) in ([-1], [2]) else None
        if node.op == "ReverseV2" and self.order == "forward":
            axes = ([time], [time - beyond.rank]) if beyond.rank else ([time],)
            return replace(there, order="backward") if integers(node.inputs[1]) in axes else None
        if node.op == "ReverseSequence" and self.order == "forward":
            in_time = (node.attr("seq_dim"), node.attr("batch_dim")) == (time, rows)
            return replace(there, order=_WITHIN_LENGTH, lengths=node.inputs[1]) if in_time else None
        return None


def absorb_layouts(graph: Graph) -> int:
    """Returns how many ops were absorbed."""
    absorbed: set[Node] = set()
    for gru in graph.find("OpweldGru"):
        if _is_as_lowered(gru):
            absorbed.update(_absorb_inputs(gru))
            graph.prune()
            absorbed.update(_absorb_outputs(gru))
            graph.prune()
    graph.forget_shapes()
    return len(absorbed)


def same_lengths(first: Tensor, second: Tensor) -> Tensor | None:
    """The one that the op must be given, if both hold the same lengths once they are int32."""
    if {first.dtype, second.dtype} == {tf.int32, tf.int64}:
        for cast, source in ((first, second), (second, first)):
            if cast.op == "Cast" and cast.node.inputs[0] == source:
                return source
    return first if first == second else None


def padding_of(gru: Node) -> Tensor | None:
    return gru.inputs[1] if gru.attr("Tpadding") else None


def _is_as_lowered(gru: Node) -> bool:
    """False for an op from an earlier optimization, which may have absorbed some already."""
    flags = gru.attr("time_major") and gru.attr("mask_time_major")
    orders = [*gru.attr("reads"), *gru.attr("writes")]
    return bool(flags) and orders == [b"forward"] * 2 and gru.attr("result") != b"batch_major"


def _sources(tensor: Tensor) -> Iterator[_View]:
    view: _View | None = _View(tensor)
    while view is not None:
        yield view
        node = view.tensor.node
        view = view.across(node, node.inputs[0]) if node.inputs else None


def _absorb_inputs(gru: Node) -> tuple[Node, ...]:
    padding = padding_of(gru)
    views = list(_sources(gru.inputs[0]))
    if padding is not None and padding.dtype == tf.bool:
        # The kernel reverses the mask along with the input, so both must have been.
        masks = {view.order: view for view in _sources(padding) if view.lengths is None}
        x = [view for view in views if view.order in masks][-1]
        mask = masks[x.order]
        _update(gru, x, mask.tensor, mask_time_major=mask.time_major)
        return x.passed + mask.passed
    x = [view for view in views if view.lengths is None or _shared(view, padding)][-1]
    _update(gru, x, _shared(x, padding) or padding)
    return x.passed


def _shared(view: _View, lengths: Tensor | None) -> Tensor | None:
    return same_lengths(lengths, view.lengths) if lengths and view.lengths else None


def _update(gru: Node, x: _View, padding: Tensor | None, **attrs: Any) -> None:
    given = [] if padding is None else [padding]
    types = [tensor.dtype for tensor in given]
    _set(gru, time_major=x.time_major, reads=[x.order], Tpadding=types, **attrs)
    gru.graph.connect(gru, [x.tensor, *given, gru.inputs[-1]])


def _absorb_outputs(gru: Node) -> tuple[Node, ...]:
    if gru.attr("result") != b"time_major":
        return ()
    view = _View(gru[0])
    while len(users := view.tensor.users) == 1 and users[0].dtypes:
        further = view.across(users[0], users[0][0])
        if further is None or (further.lengths and not _reads_within(gru, further)):
            break
        view = further
    if view.passed:
        _set(gru, result="time_major" if view.time_major else "batch_major", writes=[view.order])
        gru.graph.redirect(view.tensor, gru[0])
        hand_over_controls(list(view.passed), gru)
    return view.passed


def _reads_within(gru: Node, view: _View) -> bool:
    """Whether the op already checks these lengths, so that it rejects no more than before."""
    checks = gru.attr("reads") == [_WITHIN_LENGTH.encode()]
    return checks and _shared(view, padding_of(gru)) == padding_of(gru)


def _set(gru: Node, **attrs: Any) -> None:
    encoded = {name: opdefs.encode(gru.op, name, value) for name, value in attrs.items()}
    gru.graph.respell(gru, gru.op, {**gru.attrs, **encoded})
