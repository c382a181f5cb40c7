"""How unknown sizes travel through ops: as dimensions, and as elements of shape tensors.

A rule gives None for whatever it cannot prove. TensorFlow's static inference fills in the rest.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import tensorflow as tf

from opweld.plans.sizes import Dim, Symbolic, product, quotient
from opweld.tf.graph.axes import REDUCTIONS
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.slices import WHOLE, Index, index_of, is_static

PartialDims = Sequence[Dim | None]
_ItemsOf = Callable[[Tensor], PartialDims | None]

UNARY_OPS = frozenset(
    """Abs Ceil Cos Elu Erf Erfc Exp Expm1 Floor IsFinite IsInf IsNan LeakyRelu Log Log1p
    LogicalNot Neg Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Softplus Softsign
    Sqrt Square Tanh""".split()  # noqa: SIM905
)
BROADCASTING_OPS = frozenset(
    """Add AddV2 Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less LessEqual
    LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv SquaredDifference
    Sub""".split()  # noqa: SIM905
)
SHAPED_LIKE_FIRST_INPUT = UNARY_OPS | frozenset(
    """AddN AsString BiasAdd Bucketize Cast CheckNumerics ClipByValue Cumsum EnsureShape Identity
    LogSoftmax OnesLike ReverseSequence ReverseV2 Snapshot Softmax StopGradient StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber ZerosLike""".split()  # noqa: SIM905
)
_LONGEST_SHAPE_TENSOR = 32


def integers(tensor: Tensor) -> list[int] | None:
    """The elements of a scalar or vector, if all are known."""
    known = [item for item in tensor.items or () if isinstance(item, int)]
    return known if tensor.items is not None and len(known) == len(tensor.items) else None


def broadcast(left: PartialDims | None, right: PartialDims | None) -> PartialDims | None:
    if left is None or right is None:
        return None
    pairs = zip_longest(reversed(left), reversed(right), fillvalue=1)
    return [b if a == 1 else a if b in (1, a) else None for a, b in pairs][::-1]


def dims(tensor: Tensor) -> PartialDims | None:
    node = tensor.node
    if node.op in ("Reshape", "BroadcastTo", "Fill"):
        return _dims_from_operand(node)
    if node.op == "LookupTableFindV2" and node.inputs[2].rank == 0:
        return node.inputs[1].dims
    if "_size_sources" in node.attrs:
        return _planned_dims(tensor)
    if node.op == "RaggedBincount" and node.inputs[1].rank == 1:
        return [None, *(node.inputs[-2].items or [None])]
    if node.op == "SparseBincount" and node.inputs[2].shape == (2,):
        return [None, *(node.inputs[-2].items or [None])]
    if node.op == "ScatterNd":
        return node.inputs[2].items
    if node.op == "SparseToDense":
        return node.inputs[1].items
    if node.op == "Select":
        return node.inputs[1].dims
    if node.op == "ResourceGather" and not node.attr("batch_dims"):
        return _gathered_variable_dims(node)
    if node.op == "OpweldMaxOverSteps" and (given := node.inputs[0].dims):
        return [given[1 if node.attr("time_major") else 0], given[-1]]
    if not node.inputs or node.inputs[0].op.endswith("NextIteration"):
        return None
    first = node.inputs[0].dims
    return None if first is None else _dims_from_first_input(node, list(first))


def _planned_dims(tensor: Tensor) -> PartialDims | None:
    """A fused op's output. `fused.add_plan` names the input and axis behind each unknown size."""
    node = tensor.node
    *earlier, shape = node.attr("_output_shapes")[: tensor.index + 1]
    first = sum((sizes or ()).count(None) for sizes in earlier)
    numbers = iter(node.attr("_size_sources")[2 * first :])

    def unknown() -> Dim | None:
        position, axis = next(numbers), next(numbers)
        given = node.inputs[position].dims if position >= 0 else None
        return given[axis] if given else None

    return None if shape is None else [unknown() if size is None else size for size in shape]


def _dims_from_operand(node: Node) -> PartialDims | None:
    wanted = node.inputs[0 if node.op == "Fill" else 1].items
    if wanted is None:
        return None
    source = node.inputs[0].dims
    others = [dim for dim in wanted if dim is not None and dim != -1]
    rest = None
    if source is not None and len(others) == len(wanted) - 1 and -1 in wanted:
        rest = quotient(product(source), product(others))
    return [rest if isinstance(dim, int) and dim < 0 else dim for dim in wanted]


def _gathered_variable_dims(node: Node) -> PartialDims | None:
    variable, indices = node.inputs
    shape = variable.node.attr("shape") if variable.op == "VarHandleOp" else None
    return None if shape is None or indices.dims is None else [*indices.dims, *shape[1:]]


def _dims_from_first_input(node: Node, first: list[Dim]) -> PartialDims | None:
    rank = len(first)
    if node.op in SHAPED_LIKE_FIRST_INPUT:
        return first
    if node.op in BROADCASTING_OPS or node.op == "SelectV2":
        if node.op in ("Equal", "NotEqual") and not node.attr("incompatible_shape_error"):
            return first if node.inputs[1].rank == 0 else None
        result: PartialDims | None = first
        for other in node.inputs[1:]:
            result = broadcast(result, other.dims)
        return result
    if node.op in ("MatMul", "BatchMatMul", "BatchMatMulV2"):
        return _product_dims(node, first)
    if node.op == "Pack":
        axis = node.attr("axis") % (rank + 1)
        return [*first[:axis], len(node.inputs), *first[axis:]]
    if node.op == "Unpack" and rank:
        return [dim for axis, dim in enumerate(first) if axis != node.attr("axis") % rank]
    if node.op == "Squeeze" and rank and (axes := node.attr("squeeze_dims")):
        return [dim for axis, dim in enumerate(first) if axis not in [a % rank for a in axes]]
    if node.op == "OneHot" and node.attr("axis") in (-1, rank):
        return [*first, None]
    if node.op == "DenseBincount":
        return [*first[:-1], None]
    if node.op == "StridedSlice":
        return _sliced_dims(node, first)
    if node.op == "Slice" and (sizes := node.inputs[2].items) and len(sizes) == rank:
        begins = node.inputs[1].items or [None] * rank
        triples = zip(first, begins, sizes, strict=False)
        return [size if size != -1 else dim if at == 0 else None for dim, at, size in triples]
    if node.op == "Tile" and (counts := node.inputs[1].items) and len(counts) == rank:
        pairs = zip(first, counts, strict=True)
        return [None if count is None else product([dim, count]) for dim, count in pairs]
    return _dims_along_axes(node, first)


def _dims_along_axes(node: Node, first: list[Dim]) -> PartialDims | None:
    """The ops whose last input names axes."""
    rank = len(first)
    axes = integers(node.inputs[-1]) if len(node.inputs) > 1 else None
    if node.op == "ExpandDims" and axes:
        axis = axes[0] % (rank + 1)
        return [*first[:axis], 1, *first[axis:]]
    if axes is None or not rank:
        return None
    axes = [axis % rank for axis in axes]
    if node.op == "Transpose":
        return [first[axis] for axis in axes]
    if node.op in REDUCTIONS and node.attr("keep_dims"):
        return [1 if axis in axes else dim for axis, dim in enumerate(first)]
    if node.op in REDUCTIONS or node.op in ("ArgMax", "ArgMin"):
        return [dim for axis, dim in enumerate(first) if axis not in axes]
    if node.op == "ConcatV2":
        # Empty inputs need not agree with the others, so all must be seen to.
        parts = [part.dims for part in node.inputs[:-1]]
        if all(part is not None and len(part) == rank for part in parts):
            return [None if axis in axes else dim for axis, dim in enumerate(first)]
    if node.op == "GatherV2" and axes and (indices := node.inputs[1].dims) is not None:
        return [*first[: axes[0]], *indices[node.attr("batch_dims") :], *first[axes[0] + 1 :]]
    return None


def _product_dims(node: Node, left: list[Dim]) -> PartialDims | None:
    right = node.inputs[1].dims
    if right is None or min(len(left), len(right)) < 2:
        return None
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    rows = left[-1 if node.attr(flags[0]) else -2]
    columns = right[-2 if node.attr(flags[1]) else -1]
    return [*(broadcast(left[:-2], right[:-2]) or []), rows, columns]


def _sliced_dims(node: Node, source: list[Dim]) -> PartialDims | None:
    """Follows the axes that a `StridedSlice` takes whole."""
    if (index := index_of(node, len(source))) is None:
        return None
    sizes = iter(source)
    pairs = [(part, 1 if part is None else next(sizes)) for part in index]
    kept = [(part, size) for part, size in pairs if part is None or isinstance(part, slice)]
    return [size if part in (None, WHOLE, slice(None, size)) else None for part, size in kept]


def items(tensor: Tensor, shape: tuple[Dim, ...] | None) -> tuple[Dim | None, ...] | None:
    if tensor.dtype not in (tf.int32, tf.int64) or shape is None or len(shape) > 1:
        return None
    length = shape[0] if shape else 1
    if not isinstance(length, int) or length > _LONGEST_SHAPE_TENSOR:
        return None
    known = derive_items(tensor, lambda operand: operand.items)
    return tuple(known) if known is not None and len(known) == length else (None,) * length


def derive_items(tensor: Tensor, items_of: _ItemsOf) -> PartialDims | None:
    """A shape tensor's elements, given those of its operands."""
    node = tensor.node
    if (value := tensor.value) is not None:
        return list(value.ravel().tolist())
    if node.op in ("Shape", "ShapeN"):
        return node.inputs[tensor.index].dims
    if node.op in ("Size", "Rank") and (source := node.inputs[0].dims) is not None:
        return [product(source) if node.op == "Size" else len(source)]
    if node.op == "SparseSlice" and tensor.index == 2 and node.inputs[2] == node.inputs[4]:
        return items_of(node.inputs[2]) if set(integers(node.inputs[3]) or ()) == {0} else None
    if node.op == "Minimum":
        # `bincount` finds its size as min(n, max(n, largest id + 1)).
        for limit, other in (node.inputs, node.inputs[::-1]):
            if other.op == "Maximum" and limit in other.node.inputs:
                return items_of(limit)
    if node.op in ("Pack", "ConcatV2"):
        parts = list(map(items_of, node.inputs if node.op == "Pack" else node.inputs[:-1]))
        return None if None in parts else [item for part in parts for item in part or ()]
    if not node.inputs or node.inputs[0].op.endswith("NextIteration"):
        return None
    first = items_of(node.inputs[0])
    return None if first is None else _items_from_first_input(tensor, first)


def _items_from_first_input(tensor: Tensor, first: PartialDims) -> PartialDims | None:
    node = tensor.node
    if node.op in ("Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient"):
        return first
    if node.op == "Cast":
        return [None if isinstance(i, int) and abs(i) >= 2**31 else i for i in first]
    if node.op == "Unpack":
        return first[tensor.index : tensor.index + 1]
    if node.op == "Prod" and integers(node.inputs[1]) in ([0], [-1]):
        return [_size_product(first)]
    if node.op == "Mul" and len(first) == 1:
        return [_size_product([*first, other]) for other in node.inputs[1].items or ()]
    if node.op == "StridedSlice":
        return _sliced_items(index_of(node), first)
    if node.op not in ("GatherV2", "Slice"):
        return None
    match node.op, [integers(operand) for operand in node.inputs[1:]]:
        case "GatherV2", [[*positions], _] if all(0 <= at < len(first) for at in positions):
            return [first[at] for at in positions]
        case "Slice", [[begin], [size]] if begin >= 0:
            return first[begin:] if size == -1 else first[begin : begin + size]
    return None


def _size_product(factors: PartialDims) -> Dim | None:
    sizes = [f for f in factors if isinstance(f, Symbolic) or (f is not None and f >= 0)]
    result = product(sizes) if len(sizes) == len(factors) else None
    return None if isinstance(result, int) and result >= 2**31 else result


def _sliced_items(index: Index | None, source: PartialDims) -> PartialDims | None:
    match index if index and is_static(index) else None:
        case (slice() as part,):
            return source[part]
        case (int(at),) if -len(source) <= at < len(source):
            return [source[at]]
    return None
