"""Tells what a file is from its content, since an upload may have any name."""

import itertools
import mmap
import os
import re
import sys
from pathlib import Path
from typing import Literal

from opweld.errors import ModelError
from opweld.sources import wire
from opweld.sources.limits import Limits

Kind = Literal["saved_model", "frozen_graph", "onnx"]

KERAS_ADVICE = (
    "a Keras model file, which holds no graph. Export it first: "
    'keras.models.load_model(PATH).export("model"), or with Keras 2, '
    'tf.saved_model.save(model, "model")'
)
PYTORCH_ADVICE = (
    "a PyTorch file, which opweld does not read. Export it to ONNX first: "
    'torch.onnx.export(model, example_inputs, "model.onnx")'
)
_LFS_POINTER = b"version https://git-lfs."
_OTHER_FILES = {
    re.escape(_LFS_POINTER): "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    rb"\x89HDF": KERAS_ADVICE,
    rb"\x80[\x02-\x05]": f"a Python pickle or {PYTORCH_ADVICE}",
    rb'.{4}\0{4}\{"': f"a safetensors file: the weights of {PYTORCH_ADVICE}",
    rb".{4}TFL3": "a TensorFlow Lite model. Give the SavedModel that it was converted from",
    rb"BZh|7z\xbc\xaf|Rar!": "an archive other than zip, tar, tar.gz, tar.xz or tar.zst",
    rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": (
        "an archive inside an archive or a folder. Give it alone"
    ),
    rb"(?i)\s*<(!doctype|html)": "a web page, perhaps saved by a failed download",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text. Save a text graph as UTF-8",
    rb"\Z": "empty",
}

_TEXT_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*+(\w+)\s*[:{<]")
_TEXT_KINDS: dict[bytes, Kind] = {
    b"saved_model_schema_version": "saved_model",
    b"meta_graphs": "saved_model",
    b"node": "frozen_graph",
    b"library": "frozen_graph",
    b"versions": "frozen_graph",
}
_TEXT_NODE = re.compile(rb"node(?:_def)?[\s:]*+[{<]")
_OP_NAME = re.compile(rb"[A-Za-z_][\w>]*")

# How ONNX writes the key of an external tensor's file name, wherever the tensor is.
_LOCATION_KEY = re.compile(rb"\x0a\x08location(?=\x12)")

# Where a format keeps its nodes: field numbers, with None at each list of nodes.
_Outline = dict[int, "_Outline | None"]
_GRAPH_DEF: _Outline = {1: None, 2: {1: {3: None}}}
_OUTLINES: dict[Kind, _Outline] = {
    "frozen_graph": _GRAPH_DEF,
    "saved_model": {2: {2: _GRAPH_DEF}},
    "onnx": {7: {1: None}, 25: {7: None}},
}


def head(path: Path, size: int = 65536) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def is_text(path: Path) -> bool:
    """Whether a graph or a SavedModel is written as text."""
    return _text_kind(path) is not None


def is_lfs_pointer(path: Path) -> bool:
    return head(path, len(_LFS_POINTER)) == _LFS_POINTER


def kind_of(path: Path) -> Kind | None:
    """The model format that a file begins like, if any."""
    if path.stat().st_size == 0:
        return None
    if kind := _text_kind(path):
        return kind
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _binary_kind(data)
        except wire.MalformedError:
            return None


def describe(path: Path) -> str | None:
    """What a file that is no model is instead, if that is known."""
    opening = head(path)
    known = (what for magic, what in _OTHER_FILES.items() if re.match(magic, opening, re.DOTALL))
    return next(known, None)


def check_graph(path: Path, kind: Kind, limits: Limits, label: str) -> None:
    """Refuses a graph file that is cut short or too large, before anything parses it."""
    limits.check("graph_bytes", path.stat().st_size, label)
    most = limits.graph_nodes
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            if is_text(path):
                nodes = sum(1 for _ in itertools.islice(_TEXT_NODE.finditer(data), most + 1))
            else:
                nodes = _count_nodes(data, 0, len(data), _OUTLINES[kind], most)
        except wire.MalformedError:
            raise ModelError(f"{label} is truncated or damaged") from None
    limits.check("graph_nodes", nodes, label)


def external_data(model: Path) -> set[Path]:
    """The files that an ONNX model names."""
    found = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for key_end in [key.end() for key in _LOCATION_KEY.finditer(data)]:
            try:
                value = next(wire.fields(data, key_end, key_end + 4096))
            except wire.MalformedError:
                continue
            found.add(Path(os.fsdecode(data[value.start : value.end])))
    return found


def _text_kind(path: Path) -> Kind | None:
    opening = _TEXT_OPENING.match(head(path))
    return _TEXT_KINDS.get(opening[1]) if opening else None


def _binary_kind(data: mmap.mmap) -> Kind | None:
    """Looks only at openings, so that a truncated file is still known for what it was."""
    has_version = False
    for field in itertools.islice(wire.fields(data, 0, sys.maxsize), 8):
        if not field.delimited:
            has_version |= field.number == 1
        elif field.number == 1:
            op = _member(data, field, 2)
            is_node = op and _OP_NAME.fullmatch(data[op.start : min(op.end, op.start + 200)])
            return "frozen_graph" if is_node else None
        elif field.number == 2 and _member(data, field, 2):
            return "saved_model"
        elif field.number in (7, 8) and has_version:
            return "onnx"
    return None


def _member(data: mmap.mmap, message: wire.Field, number: int) -> wire.Field | None:
    """A string or message inside `message`, if that is a message at all."""
    members = itertools.islice(wire.fields(data, message.start, message.end), 1000)
    try:
        return next((m for m in members if m.number == number and m.delimited), None)
    except wire.MalformedError:
        return None


def _count_nodes(data: mmap.mmap, start: int, end: int, outline: _Outline, most: int) -> int:
    """Stops counting once past `most`. No real message has more other fields than that, either."""
    nodes = 0
    for seen, field in enumerate(wire.fields(data, start, end)):
        if field.delimited and field.number in outline:
            inner = outline[field.number]
            nested = inner and _count_nodes(data, field.start, field.end, inner, most - nodes)
            nodes += nested or 1
        if nodes > most or seen > most + 10_000:
            return most + 1
    return nodes
