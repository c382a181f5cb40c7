"""What each TensorFlow op does with its operands' axes, as labels for `sharing.sides`.

An op that is not listed here stays with the candidates.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from opweld.plans.recurrent import Recurrence
from opweld.sharing.sides import Labelled, Operation, Work
from opweld.tf.graph.axes import REDUCTIONS
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.shape_rules import BROADCASTING_OPS, UNARY_OPS, integers
from opweld.tf.graph.slices import WHOLE, index_of
from opweld.tf.passes.recurrent.lowering import plan_of

Labels = list[Hashable]
BATCH_MATMULS = ("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")

_OF_FIRST_INPUT = """AsString Bucketize Cast CheckNumerics StaticRegexReplace StringLower
    StringStrip StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber"""
_MAY_FAIL = ("CheckNumerics", "StringToNumber")
_INTEGERS_MAY_FAIL = ("Div", "FloorDiv", "FloorMod", "Mod", "Pow")


class _UnknownError(Exception):
    """A rank or an axis is not known before a request comes."""


def meaning_of(node: Node) -> Operation | None:
    try:
        found = _MEANINGS[node.op](node) if node.op in _MEANINGS else None
    except _UnknownError:
        return None
    labelled = [*found.inputs, *found.outputs] if found else []
    return found if all(tensor.rank == len(labels) for tensor, labels in labelled) else None


def _rank(tensor: Tensor) -> int:
    if tensor.rank is None:
        raise _UnknownError
    return tensor.rank


def _numbers(tensor: Tensor) -> list[int]:
    if (found := integers(tensor)) is None:
        raise _UnknownError
    return found


def _labels(tensor: Tensor, mixed: Sequence[int] = ()) -> Labels:
    """Counted from the last axis, so that operands line up as they broadcast."""
    rank = _rank(tensor)
    gone = {axis % rank for axis in mixed} if rank else set()
    return [None if axis in gone else axis - rank for axis in range(rank)]


def _kept(labels: Labels) -> Labels:
    return [label for label in labels if label is not None]


def _inserted(labels: Labels, axis: int) -> Labels:
    at = axis % (len(labels) + 1)
    return [*labels[:at], None, *labels[at:]]


def _along(node: Node, x: Tensor, axes: Sequence[int], work: Work = Work.NONE) -> Operation:
    """The op works along these axes of `x`, and its results have the rank of `x`."""
    labels = _labels(x, axes)
    return Operation(node, [(x, labels)], [(result, labels) for result in node.outputs], work)


def _elementwise(node: Node, broadcasts: bool = False, work: Work = Work.LIGHT) -> Operation:
    is_lax = node.op in ("Equal", "NotEqual") and not node.attr("incompatible_shape_error")
    if is_lax and all(operand.rank for operand in node.inputs):
        raise _UnknownError
    if node.op == "BiasAdd" and node.attr("data_format") != b"NHWC":
        raise _UnknownError
    may_fail = node.op in _MAY_FAIL or (node.op in _INTEGERS_MAY_FAIL and node.dtypes[0].is_integer)
    inputs = [(operand, _labels(operand)) for operand in node.inputs]
    return Operation(node, inputs, [(node[0], _labels(node[0]))], work, broadcasts, may_fail)


def _select(node: Node) -> Operation:
    """A vector chooses whole rows."""
    condition, labels = node.inputs[0], _labels(node[0])
    inputs: list[Labelled] = [(operand, labels) for operand in node.inputs[1:]]
    inputs.append((condition, labels[: _rank(condition)]))
    return Operation(node, inputs, [(node[0], labels)], Work.LIGHT)


def _table_lookup(node: Node) -> Operation | None:
    keys, default = node.inputs[1:]
    return _along(node, keys, [], Work.LIGHT) if default.rank == 0 else None


def _gather(node: Node) -> Operation:
    table, indices = node.inputs[:2]
    batch, rank = node.attr("batch_dims"), _rank(node[0]) - _rank(indices) + 1
    if batch < 0:
        raise _UnknownError
    rank += batch
    axis = _numbers(node.inputs[2])[0] % rank if node.op == "GatherV2" else batch
    own: Labels = [None if at == axis else at for at in range(rank)]
    picked = [*own[:batch], *_labels(indices)[batch:]]
    # A variable's handle has no axes, and so cannot be matched with a batch.
    if node.op != "GatherV2" and batch:
        raise _UnknownError
    inputs = [(indices, picked), (table, own)][: 1 + (node.op == "GatherV2")]
    result = [*own[:axis], *picked[batch:], *own[axis + 1 :]]
    return Operation(node, inputs, [(node[0], result)], Work.LIGHT, may_fail=True)


def _one_hot(node: Node) -> Operation:
    labels = _labels(x := node.inputs[0])
    return Operation(node, [(x, labels)], [(node[0], _inserted(labels, node.attr("axis")))])


def _reduction(node: Node) -> Operation:
    labels = _labels(x := node.inputs[0], _numbers(node.inputs[1]))
    keeps = node.op in REDUCTIONS and node.attr("keep_dims")
    return Operation(
        node, [(x, labels)], [(node[0], labels if keeps else _kept(labels))], Work.LIGHT
    )


def _reverse_sequence(node: Node) -> Operation:
    x, lengths = node.inputs
    labels = _labels(x, [node.attr("seq_dim")])
    inputs = [(x, labels), (lengths, [labels[node.attr("batch_dim")]])]
    return Operation(node, inputs, [(node[0], labels)], may_fail=True)


def _concat(node: Node) -> Operation:
    labels = _labels(node[0], _numbers(node.inputs[-1]))
    return Operation(node, [(part, labels) for part in node.inputs[:-1]], [(node[0], labels)])


def _with_new_axis(node: Node) -> Operation:
    parts = node.inputs if node.op == "Pack" else node.inputs[:1]
    axis = node.attr("axis") if node.op == "Pack" else _numbers(node.inputs[1])[0]
    labels = _labels(parts[0])
    return Operation(node, [(p, labels) for p in parts], [(node[0], _inserted(labels, axis))])


def _without_axes(node: Node) -> Operation | None:
    axes = [node.attr("axis")] if node.op == "Unpack" else node.attr("squeeze_dims")
    labels = _labels(x := node.inputs[0], axes)
    results = [(result, _kept(labels)) for result in node.outputs]
    # A `Squeeze` that names no axes would also take that of a single user.
    return Operation(node, [(x, labels)], results) if axes else None


def _transpose(node: Node) -> Operation:
    labels = _labels(x := node.inputs[0])
    return Operation(
        node, [(x, labels)], [(node[0], [labels[a] for a in _numbers(node.inputs[1])])]
    )


def _strided_slice(node: Node) -> Operation | None:
    x = node.inputs[0]
    if (index := index_of(node, _rank(x))) is None:
        return None
    parts = [(part, at if part == WHOLE else None) for at, part in enumerate(index)]
    given = [label for part, label in parts if part is not None]
    result = [label for part, label in parts if part is None or isinstance(part, slice)]
    return Operation(node, [(x, given)], [(node[0], result)])


def _where_not(node: Node, *idle: int) -> Operation:
    """An axis is left alone where the operands after the first hold these numbers."""
    x = node.inputs[0]
    items = [operand.items or [None] * _rank(x) for operand in node.inputs[1:]]
    return _along(node, x, [a for a, found in enumerate(zip(*items, strict=True)) if found != idle])


def _pad(node: Node) -> Operation | None:
    if (amounts := node.inputs[1].value) is None:
        return None
    return _along(node, node.inputs[0], [axis for axis, pair in enumerate(amounts) if pair.any()])


def _ensure_shape(node: Node) -> Operation:
    sizes = node.attr("shape") or ()
    return _along(node, node.inputs[0], [a for a, size in enumerate(sizes) if size is not None])


def _matmul(node: Node) -> Operation:
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    inputs = [
        (operand, [*_labels(operand)[:-2], *(axes[::-1] if node.attr(flag) else axes)])
        for operand, flag, axes in zip(node.inputs, flags, ("mk", "kp"), strict=True)
    ]
    result = [(node[0], [*_labels(node[0])[:-2], "m", "p"])]
    return Operation(node, inputs, result, Work.PRODUCT, node.op in BATCH_MATMULS[1:])


def _einsum(node: Node) -> Operation:
    def labelled(tensor: Tensor, text: str) -> Labelled:
        before, _, after = text.partition("...")
        return tensor, [*before, *range(len(before + after) - _rank(tensor), 0), *after]

    *inputs, result = node.attr("equation").decode().replace("->", ",").split(",")
    operands = [labelled(*pair) for pair in zip(node.inputs, inputs, strict=True)]
    return Operation(node, operands, [labelled(node[0], result)], Work.PRODUCT)


def _by_image(node: Node) -> Operation:
    work = Work.PRODUCT if len(node.inputs) > 1 else Work.LIGHT
    return _along(node, node.inputs[0], range(1, _rank(node[0])), work)


def _batch_norm(node: Node) -> Operation | None:
    """In training it works on each channel alone, which is how Keras 2 normalizes a layer."""
    if any(statistic.users for statistic in node.outputs[1:]):
        return None
    layout, training = node.attr("data_format").decode(), node.attr("is_training")
    labels = [None if training and letter != "C" else letter for letter in layout]
    vectors = node.inputs[1:3] if training else node.inputs[1:]
    inputs: list[Labelled] = [(node.inputs[0], labels), *((vector, "C") for vector in vectors)]
    return Operation(node, inputs, [(node[0], labels)], Work.LIGHT)


def recurrent_inputs(plan: Recurrence) -> list[Labelled]:
    def rows(axes: str) -> Labels:
        return [axis if axis == "b" else None for axis in axes]

    states = [(state, rows("bf")) for direction in plan.directions for state in direction.initial]
    return [*((operand.source, rows(operand.axes)) for operand in plan.operands.values()), *states]


def _recurrent(node: Node) -> Operation:
    plan = plan_of(node)
    results = [(node[0], plan.result), *((state, "bf") for state in node.outputs[1:])]
    return Operation(node, recurrent_inputs(plan), results, Work.PRODUCT, may_fail=True)


def _named_axes(position: int, work: Work = Work.NONE, x: int = 0) -> Callable[[Node], Operation]:
    return lambda node: _along(node, node.inputs[x], _numbers(node.inputs[position]), work)


_MEANINGS: dict[str, Callable[[Node], Operation | None]] = {
    **dict.fromkeys([*UNARY_OPS, *_OF_FIRST_INPUT.split()], _elementwise),
    **dict.fromkeys(["AddN", "BiasAdd", "ClipByValue", "StringJoin"], _elementwise),
    **dict.fromkeys([*BROADCASTING_OPS, "SelectV2"], partial(_elementwise, broadcasts=True)),
    **dict.fromkeys(
        ["Identity", "OnesLike", "Snapshot", "StopGradient", "ZerosLike"],
        partial(_elementwise, work=Work.NONE),
    ),
    **dict.fromkeys([*REDUCTIONS, "ArgMax", "ArgMin"], _reduction),
    **dict.fromkeys(["MatMul", *BATCH_MATMULS], _matmul),
    **dict.fromkeys(["GatherV2", "ResourceGather"], _gather),
    **dict.fromkeys(["ExpandDims", "Pack"], _with_new_axis),
    **dict.fromkeys(["Squeeze", "Unpack"], _without_axes),
    **dict.fromkeys(["MirrorPad", "Pad", "PadV2"], _pad),
    **dict.fromkeys(["Cumprod", "Cumsum"], _named_axes(1, Work.LIGHT)),
    **dict.fromkeys(["AvgPool", "Conv2D", "DepthwiseConv2dNative", "MaxPool"], _by_image),
    **dict.fromkeys(["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], _batch_norm),
    **dict.fromkeys(
        ["LogSoftmax", "Softmax", "TopKV2"],
        lambda node: _along(node, node.inputs[0], [-1], Work.LIGHT),
    ),
    "ConcatV2": _concat,
    "Einsum": _einsum,
    "EnsureShape": _ensure_shape,
    "LookupTableFindV2": _table_lookup,
    "MatrixBandPart": lambda node: _along(node, node.inputs[0], [-2, -1]),
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "ReverseV2": _named_axes(1),
    "Select": _select,
    "Slice": lambda node: _where_not(node, 0, -1),
    "Split": _named_axes(0, x=1),
    "SplitV": _named_axes(2),
    "StridedSlice": _strided_slice,
    "Tile": lambda node: _where_not(node, 1),
    "Transpose": _transpose,
    Recurrence.op: _recurrent,
}
