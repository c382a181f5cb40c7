"""Respells the two products of Alibaba's TensorFlow fork in stock ops, as a graph is read.

    IndicatorMatMul(x, y, indicator)  ->  BatchMatMul(x[where(is_user, indicator, 0)], y)

This works on the protos, since this TensorFlow has no definition of those ops.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from opweld.errors import ModelError

# The axis of `x` that counts users.
_USER_AXES = {"IndicatorMatMul": 0, "ParallelIndicatorMatMul": 1}
_OUTPUT_NAMES = {"GreaterEqual": "z", "Less": "z", "LogicalAnd": "z"}


def respell_indicator_products(graph_def: Any) -> list[str]:
    """Edits `graph_def`, and returns notes for the report."""
    found = _respell(graph_def.node, in_function=False)
    for function in graph_def.library.function:
        products = _respell(function.node_def, in_function=True)
        found += products
        names = {node.name for node in products}
        # A function names each output, and the fork's name for this one may not be TensorFlow's.
        for node in function.node_def if names else ():
            node.input[:] = [_as_output(name, names) for name in node.input]
        for key, name in list(function.ret.items()) if names else ():
            function.ret[key] = _as_output(name, names)
    ops = " and ".join(sorted({node.op for node in found}))
    note = (
        f"This TensorFlow has no {ops}. The original was verified and timed with their plain"
        " meaning in stock ops, a gather and a batched product, and not with the fork's kernels."
    )
    return [note] if found else []


def _as_output(reference: str, products: set[str]) -> str:
    node = reference.partition(":")[0]
    return f"{node}:output:0" if node in products else reference


def _respell(nodes: Any, in_function: bool) -> list[Any]:
    """Returns the products as they were."""
    products = [node for node in nodes if node.op in _USER_AXES]
    by_name = {node.name: node for node in nodes} if products else {}
    originals = [NodeDef(name=node.name, op=node.op) for node in products]
    for node in products:
        _Writer(nodes, by_name, node, in_function).write()
    return originals


class _Writer:
    def __init__(self, nodes: Any, by_name: dict[str, Any], node: Any, in_function: bool) -> None:
        self._nodes, self._by_name, self._node = nodes, by_name, node
        self._in_function = in_function
        # Inside a TensorFlow 1 loop, a constant joins the loop through a control edge.
        self._anchor: list[str] = []

    def write(self) -> None:
        node, axis = self._node, _USER_AXES[self._node.op]
        operands = [name for name in node.input if not name.startswith("^")]
        if len(operands) != 3 or "T" not in node.attr:
            raise ModelError(
                f"the graph is malformed: the {node.op} {node.name!r} needs three inputs and `T`"
            )
        (x, y, indicator), floats = operands, node.attr["T"]
        integers = node.attr.get("Tindices") or _type(tf.int64)
        dtype, same = tf.as_dtype(integers.type), {"T": integers}
        indicator = self._add("Identity", [indicator], same)
        self._anchor = [] if self._in_function else [f"^{indicator}"]

        whole, at = self._counted(x, axis)
        shape = self._add("Shape", [whole], {"T": floats, "out_type": integers})
        users = self._gather(shape, self._constant(at, dtype), 0, integers, integers)
        zero = self._constant(0, dtype)
        bounds = [
            self._add("GreaterEqual", [indicator, zero], same),
            self._add("Less", [indicator, users], same),
        ]
        index = self._add("SelectV2", [self._add("LogicalAnd", bounds, {}), indicator, zero], same)
        gathered = self._gather(x, index, axis, floats, integers)

        node.op = "BatchMatMul"
        node.input[:] = [gathered, y, *(name for name in node.input if name.startswith("^"))]
        for name in set(node.attr) - {"T", "adj_x", "adj_y"}:
            del node.attr[name]

    def _counted(self, x: str, axis: int) -> tuple[str, int]:
        """Where to count the users. Slices of one tensor then share an index, as siblings must."""
        source = self._by_name.get(x.partition(":")[0])
        if source is None or source.op != "Unpack" or not source.input:
            return x, axis
        unpacked = source.attr["axis"].i if "axis" in source.attr else 0
        return source.input[0], axis + (unpacked % (axis + 4) <= axis)

    def _gather(self, x: str, index: str, axis: int, values: Any, integers: Any) -> str:
        attrs = {"Tparams": values, "Tindices": integers, "Taxis": _type(tf.int32)}
        return self._add("GatherV2", [x, index, self._constant(axis, tf.int32)], attrs)

    def _constant(self, value: int, dtype: tf.DType) -> str:
        tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
        return self._add("Const", self._anchor, {"dtype": _type(dtype), "value": tensor})

    def _add(self, op: str, inputs: list[str], attrs: Mapping[str, Any]) -> str:
        name = f"{self._node.name}/{op}"
        while name in self._by_name:
            name += "_"
        self._by_name[name] = self._nodes.add(name=name, op=op, input=inputs, attr=attrs)
        return f"{name}:{_OUTPUT_NAMES.get(op, 'output')}:0" if self._in_function else name


def _type(dtype: tf.DType) -> Any:
    return AttrValue(type=dtype.as_datatype_enum)
