"""What values a tensor should hold, judged by the ops that they flow into."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opweld.backend import Hints
from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.graph.shape_rules import BROADCASTING_OPS, integers
from opweld.tf.graph.tables import table_contents
from opweld.tf.graph.weights import weight_of
from opweld.tf.sampling.flow import uses
from opweld.tf.sampling.landmarks import Landmarks, Mark

# (op, input) that sets the size of the op's output
_SIZES = {("BroadcastTo", 1), ("Fill", 0), ("OneHot", 1), ("Range", 1), ("Tile", 1)}
_ORDERINGS = ("Greater", "GreaterEqual", "Less", "LessEqual")
_MOST_WORDS = 500


@dataclass
class Domain:
    rows: int | None = None  # Values index a table of this many rows.
    words: list[Any] = field(default_factory=list)  # Keys of its vocabularies.
    sentinels: list[Any] = field(default_factory=list)  # Tested for equality: "missing".
    thresholds: list[float] = field(default_factory=list)
    is_length: bool = False
    longest: int | None = None
    is_hashed: bool = False
    is_number_text: bool = False
    is_positive: bool = False
    width: int | None = None  # What a product or a reshape needs the last axis to be.
    may_be_scalar: bool = False  # Only broadcasting ops use it, as they do a dropout rate.
    parser: Node | None = None
    is_size: bool = False
    marks: list[Mark] = field(default_factory=list)

    @property
    def hints(self) -> Hints:
        return Hints(
            thresholds=[mark.values for mark in self.marks if not mark.cancels],
            zeros=[mark.values for mark in self.marks if mark.cancels],
            rows=self.rows,
            is_key=self.is_hashed or bool(self.words),
            is_size=self.is_size or self.is_length,
        )


def domain_of(
    source: Tensor, assets: Mapping[str, Path], parsers: Collection[str], marks: Landmarks
) -> Domain:
    domain = Domain(may_be_scalar=all(user.op in BROADCASTING_OPS for user in source.users))
    if source.dtype.is_floating or source.dtype.is_integer:
        domain.marks = marks.of(source)
    for user, position in uses(source):
        if user.op in parsers and position == 0:
            domain.parser = domain.parser or user
        elif user.op in ("LookupTableFind", "LookupTableFindV2") and position == 1:
            contents = table_contents(user.inputs[0], assets)
            keys = contents[0].tolist() if contents else []
            domain.words += keys[:: 1 + len(keys) // _MOST_WORDS]
        elif user.op in ("Equal", "NotEqual", *_ORDERINGS):
            _note_comparison(domain, user, user.inputs[1 - position])
        elif (rows := _indexed_rows(user, position)) is not None:
            domain.rows = min(rows, domain.rows or rows)
        else:
            _note_use(domain, user, position, source)
    return domain


def _indexed_rows(user: Node, position: int) -> int | None:
    if user.op == "OneHot" and position == 0:
        return next(iter(integers(user.inputs[1]) or ()), None)
    gathers = user.op in ("Gather", "GatherV2", "ResourceGather") or "SparseSegment" in user.op
    if not gathers or position != 1:
        return None
    table = weight_of(user.inputs[0]) or user.inputs[0]
    axis = (integers(user.inputs[2]) or [0])[0] if user.op == "GatherV2" else 0
    return table.shape[axis] if table.shape else None


def _note_comparison(domain: Domain, user: Node, other: Tensor) -> None:
    other = skip_identities(other)
    value = other.value
    if value is not None and value.size == 1:
        (domain.thresholds if user.op in _ORDERINGS else domain.sentinels).append(value.item())
    elif user.op in _ORDERINGS and other.dtype.is_integer:
        # Compared with positions or with a loop's counter, as a sequence mask does.
        domain.is_length = True
        domain.longest = domain.longest or (other.shape[-1] if other.shape else None)


def _note_use(domain: Domain, user: Node, position: int, source: Tensor) -> None:
    if user.op == "Bucketize":
        domain.thresholds += user.attr("boundaries")
    elif user.op == "ReverseSequence" and position == 1:
        shape = user.inputs[0].shape
        domain.is_length = True
        domain.longest = domain.longest or (shape[user.attr("seq_dim")] if shape else None)
    elif user.op == "MatMul" and skip_identities(user.inputs[0]) == source:
        weight = weight_of(user.inputs[1])
        domain.width = weight.shape[user.attr("transpose_b")] if weight else None
    elif user.op == "Reshape" and skip_identities(user.inputs[0]) == source:
        row = (user.inputs[1].items or ())[1:]
        sizes = [size for size in row if isinstance(size, int) and size > 0]
        domain.width = math.prod(sizes) if row and len(sizes) == len(row) else domain.width
    domain.is_positive |= user.op == "RealDiv" and position == 1
    domain.is_hashed |= user.op == "AsString" or user.op.startswith("SparseCross")
    domain.is_size |= (user.op, position) in _SIZES
    domain.is_number_text |= user.op == "StringToNumber"
    domain.is_positive |= user.op in ("Log", "Log1p", "Rsqrt", "Sqrt")
