"""Finds the inputs that together make one sparse or ragged tensor."""

import re
from collections.abc import Mapping

from opweld.backend import TensorSpec
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import post_order
from opweld.tf.graph.protos import tensor_named

_SPARSE, _RAGGED = ("indices", "values", "dense_shape"), ("values", "row_splits")
# `tf.function` numbers the components after the first; people spell them out.
_SPELLINGS = (
    (_SPARSE, _SPARSE),
    (_SPARSE, ("indices", "values", "shape")),
    (_SPARSE, ("/0", "/1", "/2")),
    (_SPARSE, ("", "_1", "_2")),
    (_RAGGED, _RAGGED),
    (_RAGGED, ("/0", "/1")),
    (_RAGGED, ("", "_1")),
)


def components(graph: Graph, key: str, inputs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """The keys by role, or nothing if `key` is an ordinary dense input."""
    port = ":0" * key.endswith(":0")
    for roles, suffixes in _SPELLINGS:
        for stem in (key.removesuffix(own + port) for own in suffixes if key.endswith(own + port)):
            parts = {role: stem + end + port for role, end in zip(roles, suffixes, strict=True)}
            if all(name in inputs for name in parts.values()) and _fits(graph, parts, inputs):
                return parts
    return {}


def _fits(graph: Graph, parts: Mapping[str, str], inputs: Mapping[str, TensorSpec]) -> bool:
    if "indices" in parts:
        indices = inputs[parts["indices"]]
        return indices.dtype == "int64" and indices.shape in (None, (None, 2), (None, None))
    splits = inputs[parts["row_splits"]]
    if "int" not in splits.dtype or splits.shape not in (None, (None,)):
        return False
    # "x" and "x_1" may be two plain features, unless the second is cut up as row splits are.
    users = tensor_named(graph, splits.name).users
    nearby = post_order(users, lambda node: node.users if node.op in ("Cast", "Identity") else ())
    sliced = any(re.match("Ragged|StridedSlice", node.op) for node in nearby)
    return sliced or not parts["row_splits"].endswith(("_1", "_1:0"))
