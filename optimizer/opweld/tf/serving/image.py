"""Writes `serving/`: an image of stock TensorFlow Serving that runs the result, and checks it."""

import base64
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from numpy.typing import NDArray

from opweld.backend import Source
from opweld.config import Config
from opweld.kernels.libraries import install
from opweld.tf.model import Model
from opweld.tf.serving.examples import Example

_FILES = Path(__file__).with_name("files")
# What Serving's REST API reads and writes. Text is `object`.
_JSON_TYPES = {"float32", "float64", "int8", "int16", "int32", "int64", "bool", "object"}
_JSON_TYPES |= {"uint8", "uint32", "uint64"}


def write_serving_folder(
    model: Model,
    result: Source,
    folder: Path,
    examples: Sequence[Example],
    config: Config,
    server_flags: Sequence[str],
) -> None:
    serving = folder / "serving"
    serving.mkdir()
    has_ops = any(folder.glob("lib/*/libopweld_ops.so"))
    if has_ops:
        install("preload", folder, serving.name)
        install("object", folder, serving.name)
        shutil.copyfile(_FILES / "BUILD.bazel", serving / "BUILD")
    for name in ("check.sh", "compare.awk"):
        shutil.copyfile(_FILES / name, serving / name)
    if example := next(filter(_fits_json, examples), None):
        _write_example(model, example, serving)
    template = jinja2.Template(
        (_FILES / "Dockerfile.jinja").read_text(), trim_blocks=True, keep_trailing_newline=True
    )
    check = ["bash", "/opt/opweld/check.sh", f"{config.rtol:g}", f"{config.atol:g}", *server_flags]
    dockerfile = template.render(
        model=result.path.relative_to(folder).as_posix(),
        has_ops=has_ops,
        check=json.dumps(check),
        flags=json.dumps(list(server_flags)) if server_flags else None,
    )
    (serving / "Dockerfile").write_text(dockerfile)


def _fits_json(example: Example) -> bool:
    """Nested lists cannot give the shape of an empty tensor."""
    sample, answer = example
    arrays = [*sample.feeds.values(), *answer.values()]
    known = all(array.dtype.name in _JSON_TYPES for array in arrays)
    return known and all(array.size for array in sample.feeds.values())


def _write_example(model: Model, example: Example, serving: Path) -> None:
    sample, answer = example
    request = {"signature_name": sample.signature, "inputs": sample.feeds}
    (serving / "request.json").write_text(json.dumps(request, default=_plain) + "\n")
    outputs: Any = {key: array for key, array in answer.items() if _is_comparable(key, array)}
    if outputs and len(model.signatures[sample.signature].outputs) == 1:
        (outputs,) = outputs.values()
    (serving / "expected.json").write_text(json.dumps({"outputs": outputs}, default=_plain) + "\n")


def _is_comparable(key: str, array: NDArray[Any]) -> bool:
    """JSON has several spellings of any text but printable ASCII, and the check compares bytes."""
    texts = [key.encode(), *(array.flat if array.dtype == object else ())]
    return not key.endswith("_bytes") and all(map(_is_printable, texts))


def _is_printable(text: bytes) -> bool:
    return text.isascii() and text.decode().isprintable()


def _plain(value: Any) -> Any:
    if not isinstance(value, bytes):
        return value.tolist()
    return value.decode() if _is_printable(value) else {"b64": base64.b64encode(value).decode()}
