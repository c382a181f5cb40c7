"""Strings that the graph parses. What is inside them is drawn for the ops behind the parser."""

import base64
import csv
import io
from itertools import islice
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.sampling.examples import examples, sequence_examples
from opweld.tf.sampling.flow import picked_columns, uses
from opweld.tf.sampling.values import Drawer, Encoder

_MOST_TOKENS = 8
_MOST_FIELDS = 1000


def _csv_lines(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    wanted = parser.attr("select_cols") or range(len(parser.outputs))
    rows = [[""] * (max(wanted) + 1) for _ in range(count)]
    for column, field, default in zip(wanted, parser.outputs, parser.inputs[1:], strict=True):
        is_optional = 0 not in (default.shape or ())
        absent = is_optional & (drawer.rng.random(count) < drawer.style.missing)
        for row, value, skip in zip(rows, drawer.draw(field, (count,)), absent, strict=True):
            text = value.decode("latin-1") if isinstance(value, bytes) else str(value)
            row[column] = "" if skip else text or "x" * (not is_optional)
    lines = io.StringIO()
    csv.writer(lines, delimiter=parser.attr("field_delim").decode("latin-1")).writerows(rows)
    return lines.getvalue().encode("latin-1").split(b"\r\n")[:count]


def _joined(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    given = skip_identities(parser.inputs[1]).value
    separator = (b"" if given is None else given.item()) or b" "
    # The first version of the op takes a set of characters.
    separator = separator[:1] if parser.op == "StringSplit" else separator
    if fields := _fields(parser[1]):
        columns = [drawer.draw(field, (count,)) for field in fields]
        return [separator.join(text or b"0" for text in row) for row in zip(*columns, strict=True)]
    style, inside = drawer.style, drawer.domain(parser[1])
    lengths = drawer.lengths(count, max(style.longest_list, min(style.steps, _MOST_TOKENS)))
    if inside.is_number_text or inside.parser:
        # An empty string may count as one token, which would have to parse.
        lengths = lengths.clip(1)
    tokens = iter(drawer.draw(parser[1], (int(lengths.sum()),)))
    return [separator.join(islice(tokens, length)) for length in lengths]


def _fields(tokens: Tensor) -> list[Tensor]:
    """Where each string is a record, as in "id:weight", the tensor that holds each field."""
    used = [user for user, position in uses(tokens) if position == (user.op == "Split")]
    widths = [(user.inputs[1].items or (0,))[1:] for user in used if user.op == "Reshape"]
    widths += [user.inputs[3].items or () for user in used if user.op == "StridedSlice"]
    width = max((w[-1] for w in widths if w and isinstance(w[-1], int)), default=0)
    fields: dict[int, Tensor] = {}
    for piece in (piece for user in used for piece in user.outputs):
        columns = picked_columns(piece, min(width, _MOST_FIELDS) if width > 1 else _MOST_FIELDS)
        if columns and len(columns) == 1 and columns[0] < _MOST_FIELDS - 1:
            fields.setdefault(columns[0], piece)
    count = max(width if width > 1 else 0, max(fields, default=-1) + 1)
    return [fields.get(at, tokens) for at in range(min(count, _MOST_FIELDS))]


def _protos(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    pool, source = descriptor_pool.Default(), parser.attr("descriptor_source")
    if source.startswith(b"bytes://"):
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(source[len(b"bytes://") :]).file:
            pool.Add(file)
    descriptor = pool.FindMessageTypeByName(parser.attr("message_type").decode())
    messages = [message_factory.GetMessageClass(descriptor)() for _ in range(count)]
    for name, values in zip(parser.attr("field_names"), parser.outputs[1:], strict=True):
        field = descriptor.fields_by_name[name.decode()]
        lengths = drawer.lengths(count).clip(1) if field.is_repeated else np.ones(count, int)
        drawn = iter(drawer.draw(values, (int(lengths.sum()),)).tolist())
        for message, length in zip(messages, lengths, strict=True):
            for value in islice(drawn, length):
                _set(message, field, value, bool(drawer.domain(values).parser))
    return [message.SerializePartialToString(deterministic=True) for message in messages]


def _set(message: Any, field: Any, value: Any, is_parsed: bool) -> None:
    held = getattr(message, field.name)
    if field.message_type:
        (held.add() if field.is_repeated else held).MergeFromString(value if is_parsed else b"")
        return
    if field.type == field.TYPE_STRING:
        value = value.decode(errors="replace")
    if field.is_repeated:
        held.append(value)
    else:
        setattr(message, field.name, value)


def _base64(drawer: Drawer, parser: Node, count: int) -> list[bytes]:
    return [base64.urlsafe_b64encode(text) for text in drawer.draw(parser[0], (count,))]


ENCODERS: dict[str, Encoder] = {
    "DecodeBase64": _base64,
    "DecodeCSV": _csv_lines,
    "DecodeProtoV2": _protos,
    "ParseExample": examples,
    "ParseExampleV2": examples,
    "ParseSingleExample": examples,
    "ParseSequenceExample": sequence_examples,
    "ParseSequenceExampleV2": sequence_examples,
    "ParseSingleSequenceExample": sequence_examples,
    "StringSplit": _joined,
    "StringSplitV2": _joined,
}
