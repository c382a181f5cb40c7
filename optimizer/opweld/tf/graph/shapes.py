"""Shape inference, on demand: TensorFlow's own for what is static, `shape_rules` for the rest.

Each node is mirrored once into a scratch `tf.Graph`, which runs the op's shape function. Facts
flow forwards only, from the inputs' declared shapes. Exporters' `_output_shapes` hints are not
trusted. A fact about a tensor holds whenever the tensor is computed without an error.

Mirroring is slow. Only the shape of a computed float matters downstream, so floats of one shape
share a mirror, and a repeated layer is inferred once.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from opweld.kernels.libraries import is_own_op
from opweld.plans.sizes import Dim, new_size
from opweld.tf.graph import opdefs, shape_rules
from opweld.tf.graph.nodes import ARGUMENT, FED, PLACEHOLDERS, Node, Tensor, post_order
from opweld.tf.graph.retired import RETIRED

# Shape functions read only small constants, and mirroring a large one would copy it.
_LARGEST_MIRRORED_CONSTANT = 1024

_Shape = tuple[int | None, ...] | None


@dataclass(frozen=True)
class Facts:
    dims: tuple[Dim, ...] | None
    items: tuple[Dim | None, ...] | None
    mirror: Any


def _data_operands(node: Node) -> list[Node]:
    return [tensor.node for tensor in node.inputs if not tensor.op.endswith("NextIteration")]


class Shapes:
    def __init__(self) -> None:
        self._facts: dict[Node, list[Facts]] = {}
        self._stand_ins: dict[tuple[tf.DType, _Shape], Any] = {}
        self._shared: dict[Hashable, list[Any]] = {}

    @cached_property
    def _scratch(self) -> tf.Graph:
        return tf.Graph()

    def of(self, tensor: Tensor) -> Facts:
        if tensor.node not in self._facts:
            for node in post_order([tensor.node], _data_operands, skip=self._facts):
                self._facts[node] = self._infer(node)
        return self._facts[tensor.node][tensor.index]

    def inherit(self, old: Tensor, new: Tensor) -> None:
        """Lets a fused op, which has no rule, know the shape of what it replaces."""
        if old.node in self._facts and is_own_op(new.op):
            self.of(new)
            self._facts[new.node][new.index] = self.of(old)

    def _infer(self, node: Node) -> list[Facts]:
        facts = []
        for tensor, mirror in zip(node.outputs, self._mirror(node), strict=True):
            dims = _combine(mirror.shape, shape_rules.dims(tensor))
            shape = None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)
            if tensor.dtype.is_floating and node.op != "Const":
                mirror = self._stand_in(tensor.dtype, shape)
            elif node.op != "Const":
                mirror.set_shape(shape)
            facts.append(Facts(dims, shape_rules.items(tensor, dims), mirror))
        return facts

    def _mirror(self, node: Node) -> list[Any]:
        shapes = _declared_shapes(node)
        if shapes is None:
            try:
                inputs = [self.of(tensor).mirror for tensor in node.inputs]
                if node.op != "Const" and not all(dtype.is_floating for dtype in node.dtypes):
                    return self._create(node.op, inputs, node.attrs)
                attrs = tuple((k, v.SerializeToString()) for k, v in node.attrs.items())
                if (key := (node.op, attrs, *map(id, inputs))) not in self._shared:
                    self._shared[key] = self._create(node.op, inputs, node.attrs)
                return self._shared[key]
            except (ValueError, TypeError, tf.errors.OpError):
                # The op needs a reference input, or fails on every request.
                shapes = [None] * len(node.dtypes)
        return [
            (self._stand_in if dtype.is_floating else self._placeholder)(dtype, shape)
            for dtype, shape in zip(node.dtypes, shapes, strict=True)
        ]

    def _stand_in(self, dtype: tf.DType, shape: _Shape) -> Any:
        if (dtype, shape) not in self._stand_ins:
            self._stand_ins[dtype, shape] = self._placeholder(dtype, shape)
        return self._stand_ins[dtype, shape]

    def _placeholder(self, dtype: tf.DType, shape: _Shape) -> Any:
        attrs = {
            "dtype": opdefs.encode("Placeholder", "dtype", dtype),
            "shape": opdefs.encode_shape(shape),
        }
        return self._create("Placeholder", [], attrs)[0]

    def _create(self, op: str, inputs: list[Any], attrs: opdefs.Attrs) -> list[Any]:
        public = {name: value for name, value in attrs.items() if not name.startswith("_")}
        created = self._scratch._create_op_internal(op, inputs, attrs=public, compute_device=False)
        return list(created.outputs)


def _declared_shapes(node: Node) -> list[Any] | None:
    """The output shapes of a node whose shape function cannot or must not run."""
    unknown = [None] * len(node.dtypes)
    if node.op in RETIRED:
        return unknown
    if node.op in PLACEHOLDERS or node.op == ARGUMENT:
        return [node.attr("shape")]
    if node.op == FED:
        return list(node.attr("_fed_shapes"))
    if node.op == "Const":
        shape = tuple(dim.size for dim in node.attrs["value"].tensor.tensor_shape.dim)
        is_weight = bool(shape) and node.dtypes[0].is_floating
        return [shape] if is_weight or math.prod(shape) > _LARGEST_MIRRORED_CONSTANT else None
    if node.function_names:
        return (node.attr("output_shapes") if "output_shapes" in node.attrs else None) or unknown
    if any(tensor.op.endswith("NextIteration") for tensor in node.inputs):
        return unknown
    return None


def _combine(static: Any, symbolic: shape_rules.PartialDims | None) -> tuple[Dim, ...] | None:
    if static.rank is None:
        if symbolic is None:
            return None
        static = [None] * len(symbolic)
    if symbolic is None or len(symbolic) != len(static):
        symbolic = [None] * len(static)
    known = (s if s is not None else d for s, d in zip(static, symbolic, strict=True))
    return tuple(new_size() if dim is None else dim for dim in known)
