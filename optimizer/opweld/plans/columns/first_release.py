"""Reads the plan of the first release's `OpweldColumns`: three lists, taken from the front."""

from collections.abc import Callable, Mapping
from typing import Any

from opweld.plans.columns import column as co
from opweld.plans.columns import expressions as ex
from opweld.plans.columns.script import Columns, plan_for
from opweld.plans.columns.shapes import REST, keeping
from opweld.plans.columns.tensors import Real

_ARITIES = {**dict.fromkeys(ex.OPERATORS, 2), "Select": 3, "Int32": 1}


def upgrade(attrs: Mapping[str, Any]) -> Columns:
    """The plan of an op with the same inputs and outputs."""
    dtypes = ["float32" if name == "resource" else name for name in attrs["Tinputs"]]
    groups = _Reader(attrs, dtypes).groups()
    return plan_for(groups, lambda at: ex.Feature(at, dtypes[at]), range(len(dtypes)))[0]


class _Reader:
    def __init__(self, attrs: Mapping[str, Any], dtypes: list[str]) -> None:
        lists = (iter(attrs[name]).__next__ for name in ("integers", "reals", "words"))
        self._int, self._real, self._word = lists
        self._dtypes, self._slots = dtypes, dict[int, Any]()

    def groups(self) -> tuple[co.Group, ...]:
        for at in range(self._int()):
            self._slots[at] = self._step(self._word().decode())
        return self._list(self._group)

    def _list(self, read: Callable[[], Any]) -> tuple[Any, ...]:
        return tuple([read() for _ in range(self._int())])

    def _slot(self) -> Any:
        return self._slots[self._int()]

    def _optional(self) -> int | None:
        return None if (number := self._int()) < 0 else number

    def _entries(self) -> tuple[Any, Any, tuple[Any, ...]]:
        layout, ids, keep = self._slot(), self._slot(), self._optional()
        text = ids[0] if isinstance(ids, tuple) else ids
        return layout, text, () if keep is None else (self._slots[keep],)

    def _step(self, name: str) -> Any:
        """A whole hash is the pair of its text and its key, until its buckets are known."""
        number, slot = self._int, self._slot
        if name in _ARITIES:
            return ex.Apply(name, tuple([slot() for _ in range(_ARITIES[name])]))
        readers: dict[str, Callable[[], Any]] = {
            "dense": lambda: co.Dense(number(), (keeping(number(), REST),), -1),
            "sparse": lambda: co.Sparse(number(), number(), number(), bool(number())),
            "segments": lambda: co.Segments(number(), self._optional()),
            "ragged": lambda: co.Ragged(number()),
            "cross": lambda: co.Cross(
                key=number(), features=self._list(lambda: co.Entries(*self._entries()))
            ),
            "literal": lambda: ex.Literal(number()),
            "feature": number,
            "truncate32": lambda: ex.Truncated(number(), "int32"),
            "truncate64": lambda: ex.Truncated(number(), "int64"),
            "bucketize": lambda: ex.Buckets(number(), self._list(self._real)),
            "spread": lambda: ex.Spread(slot(), number(), number()),
            "decimal": lambda: ex.Decimal(slot()),
            "compare_word": lambda: ex.Apply(
                operands=(slot(), ex.Word(self._word())), op="Equal" if number() else "NotEqual"
            ),
            "find_word": lambda: self._find(are_words=True),
            "find_number": lambda: self._find(are_words=False),
            "fingerprint": lambda: (slot(), None),
            "siphash": lambda: (slot(), (number(), number())),
            "bucket": self._bucket,
        }
        return readers[name]()

    def _bucket(self) -> ex.Expression:
        hashed, buckets = self._slot(), self._int()
        if isinstance(hashed, co.Cross):
            return ex.CrossHash(hashed, buckets)
        return ex.Hash(hashed[0], buckets, hashed[1])

    def _find(self, are_words: bool) -> ex.Find:
        key, _, default = self._slot(), are_words and self._slot(), self._int()
        pairs = self._list(lambda: (self._word() if are_words else self._int(), self._int()))
        known = ex.Vocabulary.of([key for key, _ in pairs], [id_ for _, id_ in pairs], are_words)
        return ex.Find(key, known, default)

    def _group(self) -> co.Group:
        summed, rank = self._int(), self._int()
        tail, bias = self._list(self._int), self._list(self._real)
        parts = self._list(lambda: self._part(rank))
        return co.Group(parts, "add" if summed else "concat", rank, bias, (keeping(rank, *tail),))

    def _part(self, rank: int) -> co.Part:
        width = self._int()
        if self._int():
            return co.Part(self._column(), (keeping(rank, width),))
        at, matrix = self._int(), self._list(self._real)
        floats = at if self._dtypes[at] == "float32" else Real(at)
        moves = (keeping(rank, len(matrix) // width or width),)
        return co.Part(co.Numeric(floats, moves, matrix, width if matrix else 0))

    def _column(self) -> co.Column:
        values, weights, default_id = self._entries(), self._optional(), self._optional()
        pruned, masked, positive, trimmed, rejects, safe = [bool(self._int()) for _ in range(6)]
        entries = co.Entries(*values, weights, positive, pruned, rejects, masked)
        combiner, order = self._word().decode(), self._word().decode()
        empty, norm, width, dealt = self._real(), self._real(), self._int(), self._int()
        shards = self._list(lambda: co.Shard(self._int(), offset=self._int(), rows=self._int()))
        table = co.Table(shards, width, "mod" if dealt else "div", norm or None)
        rows = table if shards else co.OneHot(width)
        return co.Column(entries, rows, combiner, default_id, empty, safe, trimmed, order)
