"""The values in which a right result may differ from the original. Each function marks them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.measure.compare import is_float

# A result's rounding errors over those that a few nearby requests show in the original.
_NOISE_FACTOR = 8
# A value that is small beside its neighbours is what is left of a sum of terms of their size.
_SHARE_OF_TYPICAL = 1e-5
_MOST_UNSEEN_TIES = 0.25


def within_noise(
    want: NDArray[Any], got: NDArray[Any], groups: Sequence[Sequence[NDArray[Any]]]
) -> NDArray[Any]:
    """Each group holds answers of the original that would be equal but for rounding."""
    groups = [group for group in groups if group]
    if any(answer.shape != want.shape for group in groups for answer in group):
        return np.ones(want.shape, bool)
    unstable = np.zeros(want.shape, bool)
    if not is_float(want):
        for group in groups:
            unstable |= (np.stack(group) != group[0]).any(0)
        return unstable
    want, got = want.astype(complex), got.astype(complex)
    finite = np.abs(want[np.isfinite(want)])
    slack = np.full(want.shape, _SHARE_OF_TYPICAL * np.median(finite) if finite.size else 0.0)
    with np.errstate(all="ignore"):
        for group in groups:
            answers = np.stack(group).astype(complex)
            unstable |= (np.isfinite(answers) != np.isfinite(answers[0])).any(0)
            slack += _NOISE_FACTOR * np.nan_to_num(np.abs(answers - answers[0]).max(0))
        return np.asarray(unstable | (np.abs(got - want) <= slack))


def overflowed(want: NDArray[Any], got: NDArray[Any]) -> NDArray[Any]:
    if not is_float(want):
        return np.zeros(want.shape, bool)
    return np.asarray(~np.isfinite(want.astype(complex)) | np.isnan(got.astype(complex)))


def is_ranking(answers: Sequence[NDArray[Any]]) -> bool:
    """Whether an output has always been sorted along its last axis, as a top-k's scores are."""
    if not all(answer.dtype.kind == "f" and answer.ndim for answer in answers):
        return False
    with np.errstate(all="ignore"):
        steps = np.concatenate([np.diff(answer).ravel() for answer in answers])
    return bool((steps < 0).any() != (steps > 0).any())


def swapped_ties(
    want: NDArray[Any], got: NDArray[Any], scores: NDArray[Any], rtol: float, atol: float
) -> NDArray[Any]:
    """Entries that only changed places with others of nearly the same score.

    The last of a row may also have changed places with one that just missed the cut.
    """
    marks = np.zeros(want.shape, bool)
    if want.shape[: scores.ndim] != scores.shape:
        return marks
    rows = list(np.ndindex(scores.shape[:-1]))
    alone_at_end = []
    for row in rows:
        breaks = ~np.isclose(scores[row][1:], scores[row][:-1], rtol, atol)
        *runs, last = np.split(np.arange(scores.shape[-1]), np.flatnonzero(breaks) + 1)
        for run in (run for run in runs if len(run) > 1):
            marks[row][run] = sorted(want[row][run].tolist()) == sorted(got[row][run].tolist())
        if len(last) > 1:
            marks[row][last] = True
        elif not np.array_equal(want[row][last], got[row][last]):
            alone_at_end.append(row)
    # A tie that cannot be seen is a coincidence, so it cannot explain many rows.
    if len({scores[row].tobytes() for row in alone_at_end}) <= 1 + _MOST_UNSEEN_TIES * len(rows):
        for row in alone_at_end:
            marks[row][-1] = True
    return marks
