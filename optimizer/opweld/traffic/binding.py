"""Meets a file's columns with a signature's inputs, by name."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from opweld.backend import Lists, RowLayout, Signature
from opweld.traffic.inputs import Dense, Input, Listed, Need, Rows, Serialized

_PART = re.compile(r"[_/.]+(flat_values|values|indices|ids|\d)$")
_NUMBERED = re.compile(r"(.+?)[_.\[]?(\d+)\]?")


class Binding:
    """`columns` gives each need that the file meets its column, or its numbered columns."""

    def __init__(
        self,
        signature: Signature,
        layout: RowLayout,
        names: Sequence[str],
        has_records: bool = False,
    ) -> None:
        """With `has_records`, the rows are `Example`s already, and are fed as they are."""
        self._names = names
        features = {feature.name for group in layout.examples.values() for feature in group}
        spelled = Counter(key.casefold() for key in {*signature.inputs, *features})
        self._twins = {key for key, count in spelled.items() if count > 1}
        self.fixed_batch = fixed_batch(signature, layout)
        self.inputs: list[Input] = []
        # The needs that take the file's records, and the features that the model reads of them.
        self.verbatim: list[Need] = []
        inside: list[Need] = []
        taken = set()
        for lists in layout.lists:
            # Ids of groups may well be a column of their own.
            if not all(role == "row_ids" and key in names for key, role in lists.parts.items()):
                taken |= {*lists.values, *lists.parts}
                spellings = list(_list_names(lists, signature.inputs))
                self.inputs.append(Listed(lists, signature.inputs, spellings))
        for key, spec in signature.inputs.items():
            if key not in taken:
                rows = Rows.of(() if key in layout.single else spec.shape, self.fixed_batch)
                dense = Dense(key, spec, rows, layout.padding.get(key, 0))
                if key not in layout.examples or self.named(dense.need.names):
                    self.inputs.append(dense)
                    continue
                serialized = Serialized(key, layout.examples[key], rows)
                self.inputs.append(dense if has_records else serialized)
                if has_records:
                    self.verbatim.append(dense.need)
                    inside += serialized.needs
        needs = [need for one in self.inputs for need in one.needs if need not in self.verbatim]
        self.wanted = {name for need in needs + inside for name in need.names}
        found = {need: self.named(need.names) for need in needs + inside}
        claimed = {name for columns in found.values() for name in columns}
        found = {need: columns or self._numbered(need, claimed) for need, columns in found.items()}
        self.columns = {need: found[need] for need in needs if found[need]}
        self.used = {name for columns in found.values() for name in columns}
        lacking = [need for need, columns in found.items() if not columns]
        self.missing = [min(n.names, key=len) for n in lacking if n.is_required or not self.used]
        optional = [one.need for one in self.inputs if isinstance(one, Dense)]
        self.absent_features = [n.names[0] for n in lacking if n not in optional]

    def named(self, spellings: Sequence[str]) -> list[str]:
        """The column of one of these names, or else the only one that differs just in case."""
        exact = [name for name in spellings if name in self._names]
        folded = {name.casefold() for name in spellings} - self._twins
        alike = {name for name in self._names if name.casefold() in folded}
        return exact[:1] or list(alike) * (len(alike) == 1)

    def _numbered(self, need: Need, claimed: set[str]) -> list[str]:
        """A vector as one column a value: `x_0`, `x_1` and so on, from 0 or from 1."""
        matches = (_NUMBERED.fullmatch(name) for name in self._names if name not in claimed)
        found = {int(m[2]): m[0] for m in matches if m and m[1] in need.names}
        first = min(found, default=0)
        is_whole = first < 2 and sorted(found) == list(range(first, first + (need.most or 0)))
        return [found[at] for at in sorted(found)] if is_whole and need.is_list else []

    def complaint(self, names: Sequence[str]) -> str:
        """Names these missing columns, each with the one that may have been meant."""
        spare = [name for name in self._names if name not in self.used]
        listed = []
        for name in names[:20]:
            near = get_close_matches(name, [other[:200] for other in spare[:1000]], n=1)
            listed.append(f"{name!r}" + (f" (is it {near[0]!r}?)" if near else ""))
        text = f"has no column {', '.join(listed)}" + ", ..." * (len(names) > 20)
        return text if self.used else f"{text}. Its columns are {listing(self._names) or 'none'}"


def listing(names: Sequence[str], most: int = 50) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.60}" for name in names[:most]) + more


def _list_names(lists: Lists, inputs: Collection[str]) -> Iterator[list[str]]:
    """`tags/values` and `tags_indices` also take the column `tags`, unless another input does."""
    others = {key.removesuffix(":0") for key in {*inputs} - {*lists.values, *lists.parts}}
    for at, key in enumerate(lists.values):
        bare = key.removesuffix(":0")
        shared = os.path.commonprefix([key, *lists.parts])  # noqa: RUF071
        stems = [shared.rstrip("_/.")] if shared[-1:] in "_/." and not at else []
        stems += [_PART.sub("", bare)]
        yield [bare, key, *(stem for stem in stems if stem and stem not in others)]


def fixed_batch(signature: Signature, layout: RowLayout) -> int | None:
    """The number of rows in each request, if the signature allows only one."""
    specs = [
        replace(spec, shape=()) if key in layout.single else spec
        for key, spec in signature.inputs.items()
        if not spec.optional
    ]
    shapes = [spec.shape or (None,) for spec in specs if spec.shape != ()]
    if not shapes:
        return 1 if specs else None
    if len({shape[0] for shape in shapes}) > 1 or (size := shapes[0][0]) is None:
        return None
    in_outputs = all((spec.shape or ())[:1] == (size,) for spec in signature.outputs.values())
    return size if size == 1 or in_outputs or all(None not in s for s in shapes) else None
