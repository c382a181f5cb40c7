"""The requests in TensorFlow Serving's warm-up file.

Its schemas ship only with Serving's client package, so the few fields are read by number.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow.python.lib.io.tf_record import tf_record_iterator

from opweld.backend import Arrays, Sample, Signature
from opweld.errors import LimitError, ModelError
from opweld.measure.requests import DEFAULT_SIGNATURE, ignored_keys_warning

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
_MOST_RECORDS = 1000  # TensorFlow Serving's own limit.
_MOST_VALUES = 100_000_000
# The kinds of record, by their field in a PredictionLog.
_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _SESSION_RUN, _PREDICT, _PREDICT_STREAMED = range(2, 8)


def read_warmup(
    folder: Path, signatures: Mapping[str, Signature]
) -> tuple[list[Sample], list[str]]:
    """The file's requests for these signatures, and warnings about them."""
    if not (folder / WARMUP_FILE).is_file():
        return [], []
    try:
        records = itertools.islice(tf_record_iterator(str(folder / WARMUP_FILE)), _MOST_RECORDS)
        found = [sample for record in records for sample in logged_requests(record, signatures)]
    except (tf.errors.OpError, DecodeError, TypeError, ValueError) as error:
        raise ModelError(f"{WARMUP_FILE} is damaged: {error}") from None
    samples, ignored = [], set()
    for sample in (sample for sample in found if sample.signature in signatures):
        inputs = signatures[sample.signature].inputs
        feeds = {key: array for key, array in sample.feeds.items() if key in inputs}
        ignored |= sample.feeds.keys() - feeds.keys()
        samples.append(replace(sample, feeds=feeds))
    return samples, [ignored_keys_warning(WARMUP_FILE, ignored)] if ignored else []


def _fields(message: bytes, *path: int) -> list[Any]:
    """The values at a path of field numbers."""
    values = [message]
    for number in path:
        sets: list[Any] = [UnknownFieldSet(Empty.FromString(value)) for value in values]
        values = [field.data for fields in sets for field in fields if field.field_number == number]
    return values


def is_log(record: bytes) -> bool:
    """Whether it has more than the first field, which is all that an `Example` has."""
    return any(_fields(record, kind) for kind in range(_CLASSIFY, _PREDICT_STREAMED + 1))


def logged_requests(record: bytes, signatures: Mapping[str, Signature]) -> Iterator[Sample]:
    for kind in (_CLASSIFY, _REGRESS):
        for request in _fields(record, kind, 1):
            yield Sample(_signature(request), _examples(request), "warmup")
    for request in _fields(record, _MULTI_INFERENCE, 1):
        for task in _fields(request, 1):
            yield Sample(_signature(task), _examples(request), "warmup")
    for kind in (_PREDICT, _PREDICT_STREAMED):
        for request in _fields(record, kind, 1):
            yield Sample(_signature(request), _tensors(request), "warmup")
    for request in _fields(record, _SESSION_RUN, 1):
        yield from _session_run(request, signatures)


def _signature(request: bytes) -> str:
    return b"".join(_fields(request, 1, 3)).decode() or DEFAULT_SIGNATURE


def _session_run(request: bytes, signatures: Mapping[str, Signature]) -> Iterator[Sample]:
    """It names tensors, unless it says that its names are a signature's keys."""
    tensors = _tensors(request)
    if any(_fields(request, 6)):
        yield Sample(_signature(request), tensors, "warmup")
        return
    fed = {name if ":" in name else f"{name}:0": array for name, array in tensors.items()}
    for name, signature in signatures.items():
        inputs = signature.inputs.items()
        if fed and all(spec.optional or spec.name in fed for _, spec in inputs):
            yield Sample(
                name, {k: fed[spec.name] for k, spec in inputs if spec.name in fed}, "warmup"
            )


def _tensors(request: bytes) -> Arrays:
    feeds = {}
    for entry in _fields(request, 2):
        tensor = TensorProto.FromString(b"".join(_fields(entry, 2)))
        if math.prod(dim.size for dim in tensor.tensor_shape.dim) > _MOST_VALUES:
            raise LimitError(f"a logged request has a tensor of more than {_MOST_VALUES:,} values")
        feeds[b"".join(_fields(entry, 1)).decode()] = tf.make_ndarray(tensor)
    return dict(sorted(feeds.items()))


def _examples(request: bytes) -> Arrays:
    # Joining serialized messages merges them, which is how a context applies to each example.
    context = b"".join(_fields(request, 2, 2, 2))
    examples = _fields(request, 2, 1, 1) + [context + e for e in _fields(request, 2, 2, 1)]
    return {"inputs": np.array(examples, object)}
