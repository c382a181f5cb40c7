"""Compares one output of the original with the result's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Difference:
    """The largest finite errors, and what is wrong if the outputs do not count as equal."""

    absolute: float = 0.0
    relative: float = 0.0
    problem: str | None = None


def dtype_name(array: NDArray[Any]) -> str:
    return "string" if array.dtype.kind in "OSU" else array.dtype.name


def is_float(array: NDArray[Any]) -> bool:
    # By name, since bfloat16 and the 8-bit floats are not of NumPy's float kind.
    return "float" in array.dtype.name or array.dtype.kind == "c"


def compare_layout(want: NDArray[Any], got: NDArray[Any]) -> Difference:
    wanted, found = (f"{dtype_name(array)}{list(array.shape)}" for array in (want, got))
    return Difference(problem=None if wanted == found else f"is {found} instead of {wanted}")


def compare(want: NDArray[Any], got: NDArray[Any], rtol: float, atol: float) -> Difference:
    """Floats within the tolerances, with NaN and infinities in the same places; else exactly."""
    if (layout := compare_layout(want, got)).problem:
        return layout
    if is_float(want):
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            return _compare_floats(want.astype(wide).ravel(), got.astype(wide).ravel(), rtol, atol)
    want, got = want.ravel(), got.ravel()
    return Difference(problem=_describe(want, got, want != got, "differs"))


def _compare_floats(want: NDArray[Any], got: NDArray[Any], rtol: float, atol: float) -> Difference:
    errors = np.abs(got - want)
    absolute = _largest_finite(errors)
    # Near zero a relative error means nothing, and the absolute tolerance decides.
    relative = _largest_finite((errors / np.abs(want))[np.abs(want) > atol])
    wrong = ~np.isclose(got, want, rtol, atol, equal_nan=True)
    how = f"is off by up to {errors[wrong].max(initial=0):.3g}"
    return Difference(absolute, relative, _describe(want, got, wrong, how))


def _largest_finite(values: NDArray[Any]) -> float:
    return float(values[np.isfinite(values)].max(initial=0))


def _describe(want: NDArray[Any], got: NDArray[Any], wrong: NDArray[Any], how: str) -> str | None:
    if not wrong.any():
        return None
    first = int(wrong.argmax())
    example = f"{got.item(first)!r:.60} instead of {want.item(first)!r:.60}"
    return f"{how} in {wrong.sum()} of {wrong.size} values, such as {example}"
