"""TFRecord files and their messages, for `opweld.traffic.records`, which imports no framework."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.example.example_pb2 import Example, SequenceExample
from tensorflow.python.lib.io.tf_record import tf_record_iterator

from opweld.backend import Feature, Sample, Signature
from opweld.tf.sampling import warmup
from opweld.tf.sampling.examples import VALUE_LISTS


def read(path: Path, is_gzipped: bool) -> Iterator[bytes]:
    tf.compat.v1.logging.set_verbosity(tf.compat.v1.logging.ERROR)
    try:
        yield from tf_record_iterator(str(path.resolve()), "GZIP" if is_gzipped else "")
    except tf.errors.OpError as error:
        raise ValueError(f"the file is cut short or damaged ({error.message})") from None


def is_log(record: bytes) -> bool:
    try:
        return warmup.is_log(record)
    except DecodeError:
        raise ValueError("it is neither a tf.Example nor a PredictionLog") from None


def requests_in(record: bytes, signatures: Mapping[str, Signature]) -> list[Sample]:
    try:
        return list(warmup.logged_requests(record, signatures))
    except (DecodeError, TypeError) as error:
        raise ValueError(f"it is not a PredictionLog ({error})") from None


def features_in(record: bytes) -> dict[str, list[Any]]:
    """A `SequenceExample` whose lists are left out is an `Example`, so this reads both."""
    try:
        message = SequenceExample.FromString(record)
    except DecodeError:
        raise ValueError("it is not a tf.Example") from None
    features = {name: _values(feature) for name, feature in message.context.feature.items()}
    for name, steps in message.feature_lists.feature_list.items():
        features[name] = [value for step in steps.feature for value in _values(step)]
    return features


def _values(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    return list(getattr(feature, kind).value) if kind else []


def serialize(columns: Sequence[tuple[Feature, Sequence[list[Any]]]], count: int) -> list[bytes]:
    has_steps = any(feature.has_steps for feature, _ in columns)
    messages = [SequenceExample() if has_steps else Example() for _ in range(count)]
    plain = [(message.context if has_steps else message.features).feature for message in messages]
    for feature, rows in columns:
        kind = VALUE_LISTS[tf.as_dtype(feature.dtype)]
        for message, features, values in zip(messages, plain, rows, strict=True):
            if feature.has_steps:
                steps = message.feature_lists.feature_list[feature.name]
                steps.SetInParent()
                for at in range(0, len(values), feature.size):
                    getattr(steps.feature.add(), kind).value.extend(values[at : at + feature.size])
            elif values:
                getattr(features[feature.name], kind).value.extend(values)
    return [message.SerializeToString(deterministic=True) for message in messages]
