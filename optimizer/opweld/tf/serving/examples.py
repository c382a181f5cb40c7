"""Requests that a server can be sent before any user's: to warm it up, or to check it."""

from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from opweld.backend import Arrays, Sample
from opweld.tf.graph.effects import called_nodes
from opweld.tf.graph.nodes import Node, ancestors
from opweld.tf.io.variables import VARIABLE_OPS
from opweld.tf.model import Model
from opweld.tf.sampling.warmup import WARMUP_FILE

Example = tuple[Sample, Arrays]

_METHODS = {f"tensorflow/serving/{name}" for name in ("predict", "classify", "regress")}
_STATE_CHANGES = ("TableInsert", "TableRemove", "TableImport", "Queue", "Iterator")


def replayable(model: Model, examples: Sequence[Example]) -> list[Example]:
    """Each signature's first, the default one's ahead. A bad one would stop the model's load."""
    chosen: dict[str, Example] = {}
    for sample, answer in examples:
        whole = sample.feeds.keys() == model.signatures[sample.signature].inputs.keys()
        if whole and sample.origin == "generated" and not sample.probe:
            chosen.setdefault(sample.signature, (sample, answer))
    names = sorted(chosen, key=lambda name: (name != "serving_default", name))
    return [chosen[n] for n in names if _can_predict(model, n) and not _changes_state(model, n)]


def _can_predict(model: Model, name: str) -> bool:
    """Serving's Predict knows no sparse or ragged tensors."""
    signature = model.export.meta.signature_def[name]
    tensors = [*signature.inputs.values(), *signature.outputs.values()]
    has_both = bool(signature.inputs and signature.outputs)
    return has_both and signature.method_name in _METHODS and all(info.name for info in tensors)


def _changes_state(model: Model, name: str) -> bool:
    """Whether a request of ours could change the answers to later ones."""
    outputs = model.signatures[name].outputs.values()
    needed = ancestors([model.graph.sinks[spec.name] for spec in outputs])
    needed += [inner for node in needed for inner in called_nodes(node)]
    return any(map(_is_state, needed))


def _is_state(node: Node) -> bool:
    if node.op in VARIABLE_OPS:
        return not node.read_only
    return any(part in node.op for part in _STATE_CHANGES)


def write_warmup(model_folder: Path, samples: Sequence[Sample]) -> None:
    """Unless the model has a warm-up file already."""
    path = model_folder / WARMUP_FILE
    if samples and not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tf.io.TFRecordWriter(str(path)) as writer:
            for sample in samples:
                writer.write(_prediction_log(sample))


def _prediction_log(sample: Sample) -> bytes:
    """Serving's schemas ship only with its client package, so the fields are written by number."""
    request = _field(1, _field(3, sample.signature.encode()))
    for key, array in sorted(sample.feeds.items()):
        tensor = tf.make_tensor_proto(array, tf.string if array.dtype == object else None)
        request += _field(2, _field(1, key.encode()) + _field(2, tensor.SerializeToString()))
    return _field(6, _field(1, request))


def _field(number: int, value: bytes) -> bytes:
    sized = BytesValue(value=value).SerializeToString()[1:] or b"\0"
    return bytes([number << 3 | 2]) + sized
