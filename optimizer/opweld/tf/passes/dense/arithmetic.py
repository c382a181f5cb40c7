"""Element-wise ops, sums and softmax. Each keeps TensorFlow's order of operations.

Batch normalization, layer normalization, PReLU, Dice, GELU and the sums of a factorization
machine need no rule of their own: in any spelling, they are made of these.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import ANY, OneOf, Var, match, op
from opweld.tf.graph.shape_rules import integers
from opweld.tf.graph.weights import Weight
from opweld.tf.passes.dense.program import Lowering, Operand, Program, Value, need, values_only

# Integers are carried as floats. They compare exactly with any constant below this.
_EXACT_INTEGERS = 1 << 24
_SELU_SCALE, _SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768


def _step(name: str) -> Callable[..., Value]:
    return lambda program, *operands: program.map(name, *operands)


def _swapped(name: str) -> Callable[..., Value]:
    return lambda program, x, y: program.map(name, y, x)


def _elu(p: Program, x: Value, below: float = 1.0, above: float = 1.0) -> Value:
    negative = p.map("multiply", p.map("subtract", p.map("exp", x), 1.0), below)
    return p.map("select", p.map("less", x, 0.0), negative, p.map("multiply", x, above))


def _softplus(p: Program, x: Value) -> Value:
    tail = p.map("log1p", p.map("exp", p.map("negate", p.map("abs", x))))
    return p.map("add", tail, p.map("relu", x))


def _add_all(p: Program, *terms: Operand) -> Value:
    values = values_only(*terms)
    p.same_batch(values)
    return functools.reduce(lambda total, term: p.map("add", total, term), values)


def _select_rows(p: Program, *operands: Operand) -> Value:
    condition, yes, no = values_only(*operands)
    p.same_batch([condition, yes, no])
    spread = condition.reshaped(condition.shape + (1,) * (len(yes.shape) - len(condition.shape)))
    return p.map("select", spread, yes, no)


_FORMULAS: dict[str, Callable[..., Value]] = {
    **{
        name: _step(name.lower())
        for name in ("Abs", "Erf", "Erfc", "Exp", "Log", "Log1p", "Sigmoid", "Sqrt", "Square")
    },
    **{name: _step(name.lower()) for name in ("Tanh", "Maximum", "Minimum")},
    "Neg": _step("negate"),
    "AddV2": _step("add"),
    "Sub": _step("subtract"),
    "Mul": _step("multiply"),
    "Div": _step("divide"),
    "RealDiv": _step("divide"),
    "SelectV2": _step("select"),
    "LogicalAnd": _step("multiply"),
    "LogicalOr": _step("maximum"),
    "LogicalNot": lambda p, x: p.map("equal", x, 0.0),
    "Reciprocal": lambda p, x: p.map("divide", 1.0, x),
    "Rsqrt": lambda p, x: p.map("divide", 1.0, p.map("sqrt", x)),
    "Softsign": lambda p, x: p.map("divide", x, p.map("add", p.map("abs", x), 1.0)),
    "SquaredDifference": lambda p, x, y: p.map("square", p.map("subtract", x, y)),
    "ZerosLike": lambda p, x: p.map("select", x, 0.0, 0.0),
    "OnesLike": lambda p, x: p.map("select", x, 1.0, 1.0),
    "Elu": _elu,
    "Selu": lambda p, x: _elu(p, x, _SELU_SCALE_ALPHA, _SELU_SCALE),
    "Softplus": _softplus,
    "AddN": _add_all,
    "Select": _select_rows,
}
_COMPARISONS = {
    "Equal": _step("equal"),
    "NotEqual": _step("not_equal"),
    "Less": _step("less"),
    "LessEqual": _step("less_equal"),
    "Greater": _swapped("less"),
    "GreaterEqual": _swapped("less_equal"),
}


def _formula(tensor: Tensor) -> Lowering:
    need(not tensor.dtype.is_integer, "it computes integers")
    return Lowering(tensor.node.inputs, _FORMULAS[tensor.op])


def _comparison(tensor: Tensor) -> Lowering:
    node = tensor.node
    if "incompatible_shape_error" in node.attrs:
        need(node.attr("incompatible_shape_error"), "it accepts shapes that do not broadcast")
    if node.inputs[0].dtype.is_integer:
        constants = [value for t in node.inputs if (value := t.value) is not None]
        small = constants and (np.abs(constants[0].astype(float)) < _EXACT_INTEGERS).all()
        need(small, "it compares large integers")
    return Lowering(node.inputs, _COMPARISONS[node.op])


def _cast(tensor: Tensor) -> Lowering:
    source = tensor.node.inputs[0]
    if tensor.dtype == tf.bool:
        return Lowering([source], lambda p, x: p.map("not_equal", x, 0.0))
    keeps_value = source.dtype == tf.bool or (source.dtype, tensor.dtype) == (tf.int32, tf.int64)
    need(keeps_value or tensor.dtype == tf.float32, "it truncates")
    return Lowering([source], lambda p, x: x)


def _bias_add(tensor: Tensor) -> Lowering:
    node = tensor.node
    need(node.attr("data_format") == b"NHWC" and tensor.dtype == tf.float32, "it is not NHWC float")
    return Lowering(node.inputs, _step("add"))


def _relu(tensor: Tensor) -> Lowering:
    need(tensor.dtype == tf.float32, "it computes integers")
    name = "layer_relu" if _ends_stock_layer(tensor) else "relu"
    if tensor.op == "Relu":
        return Lowering(tensor.node.inputs, _step(name))
    return Lowering(tensor.node.inputs, lambda p, x: p.map("minimum", p.map(name, x), 6.0))


def _ends_stock_layer(activation: Tensor) -> bool:
    """Whether Grappler would merge it with a `MatMul` and a bias. oneDNN then turns NaN into 0."""
    product, bias = op.MatMul(Var(), Var(), transpose_b=ANY), Var()
    biased = OneOf(op.BiasAdd(product, bias), op.AddV2(product, bias))
    if not (found := match(biased, activation.node.inputs[0])):
        return False
    columns = (found[product].shape or ())[-1:]
    is_bias = found[bias].shape in (columns, (1, *columns))
    return is_bias and len(found[product].users) == len(found[biased].users) == 1


def _leaky_relu(tensor: Tensor) -> Lowering:
    def apply(p: Program, x: Value) -> Value:
        scaled = p.map("multiply", x, tensor.node.attr("alpha"))
        return p.map("select", p.map("less", 0.0, x), x, scaled)

    return Lowering(tensor.node.inputs, apply)


def _power(tensor: Tensor) -> Lowering:
    base, exponent = tensor.node.inputs
    need(tensor.dtype == tf.float32 and exponent.rank == 0, "its exponent is not one float")
    need(exponent.value in (2, 3), "its exponent is not 2 or 3")
    if exponent.value == 2:
        return Lowering([base], _step("square"))
    return Lowering([base], lambda p, x: p.map("multiply", p.map("square", x), x))


def _batch_norm(tensor: Tensor) -> Lowering:
    node = tensor.node
    need(tensor.index == 0 and not node.attr("is_training"), "it uses the batch's statistics")
    need(node.attr("data_format").endswith(b"C"), "its channels are not last")

    def apply(p: Program, x: Operand, *statistics: Operand) -> Value:
        arrays = [s.load() for s in statistics if isinstance(s, Weight)]
        need(len(arrays) == 4, "its statistics are not constant")
        scale, offset, mean, variance = arrays
        with np.errstate(all="ignore"):
            factor = scale / np.sqrt(variance + np.float32(node.attr("epsilon")))
        return p.map("add", p.map("multiply", p.map("subtract", x, mean), factor), offset)

    return Lowering(node.inputs, apply)


def sum_over(p: Program, x: Value, axes: Sequence[int]) -> Value:
    """The summed axes stay, with size 1."""
    summed = sorted({p.inner_axis(axis, len(x.shape)) for axis in axes})
    shape = [1 if axis in summed else size for axis, size in enumerate(x.shape)]
    count = math.prod(x.shape[axis] for axis in summed)
    if count == 1:
        return x
    first = summed[0]
    together = x.viewed(lambda index: np.moveaxis(index, summed, range(first, first + len(summed))))
    return p.emit("sum", [together], [count, math.prod(shape[first:])], shape)


def mean_over(p: Program, x: Value, axes: Sequence[int]) -> Value:
    total = sum_over(p, x, axes)
    return p.map("divide", total, x.index.size / total.index.size)


_REDUCTIONS: dict[str, Callable[[Program, Value, Sequence[int]], Value]] = {
    "Sum": sum_over,
    "Mean": mean_over,
    "Any": lambda p, x, axes: p.map("less", 0.0, sum_over(p, x, axes)),
    "All": lambda p, x, axes: p.map("equal", mean_over(p, x, axes), 1.0),
}


def _reduction(tensor: Tensor) -> Lowering:
    x, axes = tensor.node.inputs[0], integers(tensor.node.inputs[1]) or []
    need(axes and not tensor.dtype.is_integer, "it sums integers, or over unknown axes")

    def apply(p: Program, value: Value) -> Value:
        result = _REDUCTIONS[tensor.op](p, value, axes)
        dropped = tuple({axis % len(value.shape) for axis in axes})
        return (
            result if tensor.node.attr("keep_dims") else result.viewed(lambda i: i.squeeze(dropped))
        )

    return Lowering([x], apply)


def _softmax(tensor: Tensor) -> Lowering:
    def apply(p: Program, x: Value) -> Value:
        return p.emit("softmax", [x], [x.shape[p.inner_axis(-1, len(x.shape))]], x.shape)

    return Lowering(tensor.node.inputs, apply)


RULES: dict[str, Callable[[Tensor], Lowering]] = {
    **dict.fromkeys(_FORMULAS, _formula),
    **dict.fromkeys(_COMPARISONS, _comparison),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "LeakyRelu": _leaky_relu,
    "Pow": _power,
    "Relu": _relu,
    "Relu6": _relu,
    "Softmax": _softmax,
}
