"""Fuses the dozen small ops that turn a classifier's logits into its outputs.

logits -+- Sigmoid                                        logistic
        +- [zeros, logits] -+- Softmax                    probabilities
        |  (two classes)    +- ArgMax - ExpandDims -+     class_ids
        |                                 AsString -+     classes
        +- Shape - ... - Tile(constant row)               all_class_ids, all_classes
"""

from collections import defaultdict
from dataclasses import dataclass

import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import Constant, OneOf, Var, match, op
from opweld.tf.model import Model

_TYPES = {
    "logistic": [tf.float32],
    "probabilities": [tf.float32],
    "class_ids": [tf.int64],
    "classes": [tf.string],
    "repeated": [tf.int32, tf.int64, tf.string],
}


@dataclass(frozen=True)
class _Output:
    kind: str
    logits: Tensor
    # Whether the classes' scores are `[0, logit]`.
    binary: bool = False
    # For "repeated": the constant that every example gets.
    row: Tensor | None = None


def run(model: Model, context: PassContext) -> None:
    # A request pays for all of an op's outputs, so only those that are wanted together share one.
    wanted_by: dict[Tensor, set[str]] = defaultdict(set)
    for name, signature in model.signatures.items():
        for spec in signature.outputs.values():
            wanted_by[model.graph.sinks[spec.name].inputs[0]].add(name)
    graph = model.graph
    heads: dict[tuple[Tensor, frozenset[str]], dict[Tensor, _Output]] = defaultdict(dict)
    for tensor, signatures in wanted_by.items():
        if not graph.guards.is_gated(tensor.node) and (output := _recognize(tensor)):
            heads[output.logits, frozenset(signatures)][tensor] = output
    # Last first, so that no head's logits are replaced before it is built.
    position = {node: at for at, node in enumerate(graph.ordered())}
    for (logits, _), outputs in sorted(heads.items(), key=lambda h: -position[h[0][0].node]):
        if any(output.kind not in ("logistic", "probabilities") for output in outputs.values()):
            _fuse(graph, logits, outputs)
            context.rewrote("prediction heads fused")


def _is_logits(tensor: Tensor) -> bool:
    return tensor.dtype == tf.float32 and tensor.rank == 2


def _recognize(tensor: Tensor) -> _Output | None:
    logit = Var("one logit", lambda t: _is_logits(t) and (t.shape or ())[1] == 1)
    logits, row = Var("logits", _is_logits), Constant("a row", lambda v: v.ndim == 2 == len(v) + 1)
    scores = OneOf(op.ConcatV2(op.ZerosLike(logit), logit, OneOf(-1, 1)), logits)
    class_ids = op.ExpandDims(op.ArgMax(scores, OneOf(-1, 1)), OneOf(-1, 1))
    shape = op.Shape(OneOf(op.Softmax(scores), scores))
    batch = op.StridedSlice(shape, [0], [1], [1], shrink_axis_mask=1)
    patterns = {
        "logistic": op.Sigmoid(logits),
        "probabilities": op.Softmax(scores),
        "class_ids": class_ids,
        "classes": op.AsString(class_ids),
        "repeated": op.Tile(row, op.Pack(batch, 1)),
    }
    for kind, pattern in patterns.items():
        if tensor.dtype in _TYPES[kind] and (found := match(pattern, tensor)):
            binary = logit in found
            return _Output(kind, found[logit if binary else logits], binary, found.get(row))
    return None


def _fuse(graph: Graph, logits: Tensor, outputs: dict[Tensor, _Output]) -> None:
    head = graph.add(
        "OpweldPredictionHead",
        logits,
        [output.row for output in outputs.values() if output.row],
        kinds=[output.kind for output in outputs.values()],
        binary=[int(output.binary) for output in outputs.values()],
        Toutputs=[tensor.dtype for tensor in outputs],
    )
    for old, new in zip(outputs, head.outputs, strict=True):
        graph.replace(old, new)
