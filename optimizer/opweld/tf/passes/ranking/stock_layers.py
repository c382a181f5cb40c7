"""Grappler merges `relu(x @ w + b)` into one op, which under oneDNN turns NaN into 0.

A split product is no longer such a layer. So where NaN can arrive, its ReLU becomes one again:
`relu(reshape(sum, [-1, 1]) @ [[1]] + [0])`, which does whatever the serving process would.
"""

import tensorflow as tf

from opweld.tf.graph.nodes import FED, PLACEHOLDERS, Node, Tensor, ancestors
from opweld.tf.graph.patterns import uniform_value

# Of these, the last operand decides.
_PARTIAL_FUNCTIONS = ("Div", "Log", "Log1p", "RealDiv", "Reciprocal", "Rsqrt", "Sqrt")
_UNBOUNDED = {*PLACEHOLDERS, FED, "Bitcast", "Exp", "Pow", "StringToNumber"}


def kept_as_stock_layer(product: Tensor, total: Tensor) -> dict[Tensor, Tensor]:
    """What to replace, given that `total` stands for `product`."""
    add = _only_user(product, "AddV2", "BiasAdd")
    relu = add and _only_user(add[0], "Relu", "Relu6")
    if product.op != "MatMul" or product.dtype != tf.float32 or not add or not relu:
        return {product: total}
    if not any(map(_may_give_nan, ancestors([product.node]))):
        return {product: total}
    graph = product.node.graph
    operands = [total if operand == product else operand for operand in add.inputs]
    biased = graph.insert(add.op, operands, add.attrs, add.name)[0]
    column = graph.add("Reshape", biased, [-1, 1])[0]
    layer = graph.add("BiasAdd", graph.add("MatMul", column, [[1.0]])[0], [0.0])[0]
    shape = graph.add("Shape", biased)[0]
    return {relu[0]: graph.add("Reshape", graph.add(relu.op, layer)[0], shape)[0]}


def _only_user(tensor: Tensor, *ops: str) -> Node | None:
    users = tensor.users
    return users[0] if len(users) == 1 and users[0].op in ops else None


def _may_give_nan(node: Node) -> bool:
    if not any(dtype.is_floating for dtype in node.dtypes):
        return False
    if node.op in _PARTIAL_FUNCTIONS:
        return not _is_kept_from_zero(node.inputs[-1])
    return node.op in _UNBOUNDED or node.op.startswith(("Decode", "Parse"))


def _is_kept_from_zero(x: Tensor) -> bool:
    """A positive number, or a variance or a count with its epsilon."""
    candidates = x.node.inputs if x.op in ("AddV2", "Maximum") else [x]
    return any((uniform_value(each) or 0) > 0 for each in candidates)
