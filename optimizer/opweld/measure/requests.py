"""Reads TensorFlow Serving REST bodies, and decodes them against a model's signatures."""

import base64
import gzip
import json
import pkgutil
import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Sample, Signature, TensorSpec
from opweld.errors import LimitError, RequestsError, unknown
from opweld.strict import unique_keys

MAX_REQUESTS_BYTES = 256 * 2**20
MAX_REQUESTS = 10_000
DEFAULT_SIGNATURE = "serving_default"
_FORMS = ("inputs", "instances", "examples")
# Named, so that other requests are read without TensorFlow.
_SERIALIZE_EXAMPLES = "opweld.tf.sampling.rest_examples:serialize"
_SPACE = re.compile(r"\s*")


def read_bodies(path: Path, is_gzipped: bool = False) -> list[Any]:
    """The file holds one body, a list of them, or one a line."""
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
            data = file.read(MAX_REQUESTS_BYTES + 1)
        if len(data) > MAX_REQUESTS_BYTES:
            raise LimitError(f"{path.name} is larger than {MAX_REQUESTS_BYTES >> 20} MiB")
        bodies = list(_bodies(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise RequestsError(f"cannot read {path}: {error.strerror or error}") from None
    except UnicodeError as error:
        raise RequestsError(f"save {path.name} as UTF-8 ({error})") from None
    except (ValueError, RecursionError) as error:
        raise RequestsError(f"{path.name} is not valid JSON: {error}") from None
    if not bodies:
        raise RequestsError(f"{path.name} holds no request")
    return bodies


def _bodies(text: str) -> Iterator[Any]:
    decoder, position, count = json.JSONDecoder(object_pairs_hook=unique_keys), 0, 0
    while (position := _skip_space(text, position)) < len(text):
        document, position = decoder.raw_decode(text, position)
        bodies = document if isinstance(document, list) else [document]
        if (count := count + len(bodies)) > MAX_REQUESTS:
            raise LimitError(f"the requests file holds more than {MAX_REQUESTS} requests")
        yield from bodies


def _skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def decode_bodies(
    bodies: list[Any], signatures: Mapping[str, Signature], ignored: set[str] | None = None
) -> list[Sample]:
    """Adds to `ignored` the keys that are no input of their request's signature."""
    samples = []
    for number, body in enumerate(bodies, 1):
        try:
            samples.append(_decode(body, signatures, set() if ignored is None else ignored))
        except (ValueError, RecursionError) as error:
            raise RequestsError(f"request {number}: {error}") from None
    return samples


def ignored_keys_warning(where: str, keys: Collection[str]) -> str:
    listed = ", ".join(f"{key!r:.60}" for key in sorted(keys)[:10]) + ", ..." * (len(keys) > 10)
    return (
        f"Requests in {where} have keys that their signature lacks, which were ignored: {listed}. "
        "A server may refuse such requests, for the original as for the result."
    )


def _decode(body: Any, signatures: Mapping[str, Signature], ignored: set[str]) -> Sample:
    forms = [form for form in _FORMS if form in body] if isinstance(body, dict) else []
    if len(forms) != 1:
        raise ValueError('expected an object with one of "inputs", "instances" and "examples"')
    for key in body.keys() - {*_FORMS, "signature_name", "context"}:
        raise ValueError(unknown("key", key, [*_FORMS, "signature_name"]))
    name = _signature_name(body.get("signature_name"), signatures)
    value = body[forms[0]]
    if forms == ["instances"]:
        value = _columns(value)
    elif forms == ["examples"]:
        value = pkgutil.resolve_name(_SERIALIZE_EXAMPLES)(value, body.get("context", {}))
    return Sample(name, _feeds(value, signatures[name].inputs, ignored), "requests")


def _signature_name(given: Any, signatures: Mapping[str, Signature]) -> str:
    if not given and len(signatures) == 1:
        return next(iter(signatures))
    name = str(given or DEFAULT_SIGNATURE)
    if name not in signatures:
        raise ValueError(f"signature_name: {unknown('signature', name, signatures)}")
    return name


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and not isinstance(value.get("b64"), str)


def _columns(instances: Any) -> Any:
    if not isinstance(instances, list) or not instances:
        raise ValueError('"instances" must be a list with at least one entry')
    if not _is_named(first := instances[0]):
        return instances
    for number, instance in enumerate(instances, 1):
        if not isinstance(instance, dict) or instance.keys() != first.keys():
            raise ValueError(f"instance {number} does not have the same keys as instance 1")
    return {key: [instance[key] for instance in instances] for key in first}


def input_named(given: str, inputs: Collection[str]) -> str | None:
    spellings = (given, f"{given}:0", given.removesuffix(":0"))
    return next((key for key in spellings if key in inputs), None)


def _feeds(value: Any, inputs: Mapping[str, TensorSpec], ignored: set[str]) -> Arrays:
    required = [key for key, spec in inputs.items() if not spec.optional]
    if not _is_named(value):
        if len(only := required or list(inputs)) != 1:
            raise ValueError(f"the signature has {len(only)} inputs, so each must be named")
        value = {only[0]: value}
    feeds, extra = {}, []
    for given, data in value.items():
        if (key := input_named(given, inputs)) is None:
            extra.append(given)
            continue
        if key in feeds:
            raise ValueError(f"input {key!r} is given twice")
        try:
            feeds[key] = _array(data, inputs[key].dtype)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"input {key!r}: {error}") from None
    if missing := [key for key in required if key not in feeds]:
        typos = [given for given in extra if get_close_matches(given[:200], missing)] or extra
        hint = f" ({unknown('input', typos[0], inputs)})" if typos else ""
        raise ValueError(f"missing inputs: {', '.join(map(repr, missing))}{hint}")
    ignored.update(extra)
    return feeds


def _array(data: Any, dtype: str) -> NDArray[Any]:
    cells = np.array(data, dtype=object)
    values = cells.ravel().tolist()
    if any(isinstance(value, list) for value in values):
        raise ValueError("its rows differ in length")
    if dtype == "string":
        return np.array([as_bytes(value) for value in values], dtype=object).reshape(cells.shape)
    try:
        kind = np.dtype(dtype).kind
    except TypeError:
        raise ValueError(f"{dtype} cannot be written in JSON") from None
    for value in values:
        if not _fits(value, kind):
            raise ValueError(f"expected {dtype}, got {json.dumps(value):.60}")
    return np.array([int(v) for v in values] if kind in "iu" else values, dtype).reshape(
        cells.shape
    )


def _fits(value: Any, kind: str) -> bool:
    if kind == "b":
        return value in (True, False)
    if kind in "iu" and isinstance(value, float):
        return value.is_integer()
    return isinstance(value, int | float)


def as_bytes(value: Any) -> bytes:
    match value:
        case bytes():
            return value
        case str():
            return value.encode()
        case {"b64": str(encoded)}:
            try:
                padded = encoded + "=" * (-len(encoded) % 4)
                return base64.b64decode(padded, altchars=b"-_", validate=True)
            except ValueError:
                raise ValueError(f"{encoded!r:.60} is not base64") from None
    raise ValueError(f"expected a string, got {json.dumps(value):.60}")
