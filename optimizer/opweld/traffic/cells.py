"""Turns a column into values of an input's type, or names the cell that has none."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from opweld.traffic.lists import CellError, Cells, refuse

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_GROUPED = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class Converter:
    """Holds what one file has shown of how it writes numbers. `delimiter` is a CSV file's."""

    def __init__(self, delimiter: str | None = None) -> None:
        self._delimiter = delimiter
        self._decimal_mark: str | None = None

    def cells(self, column: Any, dtype: str, is_list: bool | None) -> Cells:
        """`is_list` says whether text stands for lists. With None, brackets decide."""
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if _is_text(column.type):
            if is_list is None:
                is_list = dtype != "string" and pc.any(pc.starts_with(column, "[")).as_py()
            # Only a CSV file has to write a list of strings as one string.
            if is_list and (dtype != "string" or self._delimiter):
                column = self._lists(column, dtype == "string")
            elif dtype != "string":
                # One number may come as a list of one.
                column = pc.utf8_trim(column, " \t\xa0[]")
                column = pc.if_else(pc.equal(column, ""), None, column)
        values, lengths, shape = _flatten(column)
        try:
            refuse(values.is_null().to_numpy(False), "its list has a missing value")
            return Cells(self._values(values, dtype), lengths, shape)
        except CellError as error:
            error.index = int(np.searchsorted(lengths.cumsum(), error.index, "right"))
            raise

    def _lists(self, column: Any, of_strings: bool) -> Any:
        rows = []
        for at, cell in enumerate(column.to_pylist()):
            text = (cell or "").strip()
            if not of_strings:
                has_commas = text.startswith(("[", "(", "{")) or self._delimiter in (",", None)
                marks = "[](){}|;," if has_commas else "|;"
                rows.append(text.translate(dict.fromkeys(map(ord, marks), " ")).split())
            elif text.startswith("[") and text.endswith("]"):
                rows.append(_strings(at, text))
            else:
                rows.append(cell.split("|") if text else [])
        return pa.array(rows, pa.list_(pa.string()))

    def _values(self, values: Any, dtype: str) -> NDArray[Any]:
        if dtype == "string":
            if not (_is_text(values.type) or "binary" in str(values.type)):
                values = _cast(values, pa.string(), "text")
            return np.asarray(values.cast(pa.large_binary()).to_numpy(False), object)
        kind, written = np.dtype(dtype).kind, values
        if "binary" in str(values.type):
            values = _cast(values, pa.string(), "a number")
        if kind == "b":
            if not (_is_text(values.type) and _can_cast(values, pa.bool_())):
                numbers = self._values(_truths(values), "float64")
                refuse(~np.isin(numbers, (0, 1)), "{:g} is not 0 or 1", numbers)
                return numbers.astype(bool)
            return np.asarray(values.cast(pa.bool_()).to_numpy(False))
        if _is_text(values.type):
            values = self._with_points(values)
            if kind in "iu":
                values = pc.replace_substring_regex(values, r"^\+?(-?\d+)(\.0*)?$", r"\1")
        if kind in "iu":
            whole = _cast(values, pa.from_numpy_dtype(dtype), f"an integer ({dtype})", written)
            return np.array(whole.to_numpy(False))
        wide = _cast(values, pa.float64(), "a number", written, exact=False).to_numpy(False)
        with np.errstate(over="ignore"):
            narrow: NDArray[Any] = wide.astype(dtype)
        refuse(np.isfinite(wide) & ~np.isfinite(narrow), f"{{:g}} is too large for {dtype}", wide)
        return narrow

    def _with_points(self, values: Any) -> Any:
        """A file that is not separated by commas may have them as its decimal mark."""
        if self._delimiter in (",", None):
            return values
        having = {mark: _matches(values, rf"^[-+]?\d*[{mark}]\d+([eE].*)?$") for mark in ".,"}
        if not any(rows.any() for rows in having.values()):
            return values
        texts, doubtful = values.to_numpy(False), _matches(values, _GROUPED)
        for mark, rows in having.items():
            if not self._decimal_mark and (rows & ~doubtful).any():
                self._decimal_mark = mark
        for mark, rows in having.items():
            if self._decimal_mark not in (None, mark):
                problem = f"has {mark!r} in a file whose decimal mark is {self._decimal_mark!r}"
                refuse(rows, f"{{!r:.60}} {problem}; write no thousands separators", texts)
            # Thousands would leave the smaller numbers without a mark, as decimals seldom do.
            elif not self._decimal_mark and not rows.all():
                advice = "save the file with commas between cells and no thousands separators"
                if (mark == ",") != (self._delimiter == ";"):
                    refuse(rows, f"{{!r:.60}} may be a fraction or thousands; {advice}", texts)
        return pc.replace_substring(values, ",", ".")


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _matches(values: Any, pattern: str) -> NDArray[Any]:
    return np.asarray(pc.match_substring_regex(values, pattern).to_numpy(False))


def _truths(values: Any) -> Any:
    if not _is_text(values.type):
        return values
    values = pc.replace_substring_regex(values, "(?i)^true$", "1")
    return pc.replace_substring_regex(values, "(?i)^false$", "0")


def _strings(at: int, text: str) -> list[str]:
    """A list as JSON, Python, NumPy or Spark prints it."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text, parse_int=str, parse_float=str)
        if all(isinstance(item, str) for item in items):
            return [item.encode().decode() for item in items]
    if not _QUOTED.sub("", text).strip("[], \n"):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item).encode().decode() for item in _QUOTED.findall(text)]
    elif not re.search(r"""['"\[]""", text[1:]):
        return [item.strip() for item in text[1:-1].split(",")]
    raise CellError(at, f'{text!r:.60} is not a list such as ["a", "b"]')


def _flatten(column: Any) -> tuple[Any, NDArray[Any], tuple[int, ...] | None]:
    """The values, their number in each row, and the shape that all rows have, if they do."""
    if not hasattr(column, "value_lengths"):
        present = column.is_valid().to_numpy(False).astype(np.int64)
        return column.drop_null(), present, None if column.null_count else ()
    ends, is_regular = np.arange(len(column) + 1), True
    shape: list[int] = []
    while hasattr(column, "value_lengths"):
        sizes = column.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        is_even = bool(sizes.size and (sizes == sizes[0]).all())
        if shape and sizes.size and not is_even:
            at = np.searchsorted(ends[1:], (sizes != sizes[0]).argmax(), "right")
            raise CellError(int(at), "its inner lists differ in length from the others")
        is_regular &= is_even
        shape.append(int(sizes.max(initial=0)))
        ends, column = np.concatenate([[0], sizes.cumsum()])[ends], column.flatten()
    return column, np.diff(ends), tuple(shape) if is_regular and all(shape) else None


def _can_cast(values: Any, kind: Any, exact: bool = True) -> bool:
    try:
        values.cast(kind, safe=exact)
    except pa.ArrowException:
        return False
    return True


def _cast(values: Any, kind: Any, what: str, written: Any = None, exact: bool = True) -> Any:
    with suppress(pa.ArrowException):
        return values.cast(kind, safe=exact)
    # Arrow does not say where it failed.
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if _can_cast(values[good:middle], kind, exact) else (good, middle)
    shown = (values if written is None else written)[good:bad].to_pylist() or [values.type]
    raise CellError(good, f"{shown[0]!r:.60} is not {what}")
