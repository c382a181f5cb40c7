"""The `examples` of a REST body, as serialized `tf.Example`s."""

from typing import Any

from tensorflow.core.example.example_pb2 import Example

from opweld.measure.requests import as_bytes


def serialize(examples: Any, context: Any) -> list[bytes]:
    if not isinstance(examples, list) or not all(isinstance(e, dict) for e in [context, *examples]):
        raise ValueError('"examples" must be a list of objects, and "context" an object')
    messages = [Example() for _ in examples]
    for message, example in zip(messages, examples, strict=True):
        for key, value in {**context, **example}.items():
            _fill(message.features.feature[key], key, value if isinstance(value, list) else [value])
    return [message.SerializeToString(deterministic=True) for message in messages]


def _fill(feature: Any, key: str, values: list[Any]) -> None:
    """As in TensorFlow Serving, a feature takes its type from how its values are written."""
    try:
        if not all(isinstance(value, int | float) for value in values):
            feature.bytes_list.value.extend(map(as_bytes, values))
        elif any(isinstance(value, float) for value in values):
            feature.float_list.value.extend(values)
        elif values:
            feature.int64_list.value.extend(map(int, values))
    except (ValueError, OverflowError) as error:
        raise ValueError(f"feature {key!r}: {error}") from None
