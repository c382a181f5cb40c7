"""Sums up how two models' answers differ, row by row, in a fixed amount of memory."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays
from opweld.measure import leeway
from opweld.measure.compare import compare_layout, dtype_name, is_float
from opweld.replay.schema import Metrics, OutputErrors, WorstRow
from opweld.replay.scores import Scores
from opweld.report.text import brief
from opweld.traffic.batches import Batch

WORST_ROWS = 10
PLOTTED_ROWS = 1500


@dataclass(eq=False)
class Output:
    errors: OutputErrors
    values: int = 0
    total: float = 0.0
    # Rows by the power of ten of their largest error. None is no error at all.
    decades: Counter[int | None] = field(default_factory=Counter)
    # A sample of rows: a random rank, the original's value and the result's.
    points: NDArray[Any] = field(default_factory=lambda: np.empty((0, 3)))
    scores: tuple[Scores, Scores] | None = None


class Tally:
    def __init__(
        self, rtol: float, atol: float, budget: float | None, has_top_k: bool, scratch: Path
    ) -> None:
        self._rtol, self._atol = (rtol, atol) if budget is None else (0.0, budget)
        self._has_budget, self._has_top_k, self._scratch = budget is not None, has_top_k, scratch
        self._draw = np.random.default_rng(0)
        self.outputs: dict[tuple[str, str], Output] = {}
        self.worst: list[WorstRow] = []
        self.rows = self.failing = self.refused = 0
        self.first_refusal = ""

    def refuse(self, batch: Batch, want: Arrays | str, got: Arrays | str) -> None:
        """At least one model gave a reason instead of outputs."""
        self.rows += len(batch.rows)
        if isinstance(want, str) and isinstance(got, str):
            self.refused += len(batch.rows)
            where = f"Request {batch.request}" if batch.request else f"Row {batch.rows[0]}"
            self.first_refusal = self.first_refusal or f"{where}: {brief(want)}"
            return
        self.failing += len(batch.rows)
        said = [f"fails: {brief(a, 200)}" if isinstance(a, str) else "answers" for a in (want, got)]
        self._note(batch, 0, None, None, said[0], said[1], True)

    def add(
        self, batch: Batch, want: Arrays, got: Arrays, random_op: Callable[[str], str | None]
    ) -> None:
        """`random_op` is asked about an output that differs."""
        failing = np.zeros(len(batch.rows), bool)
        # Within a budget, a class or a rank may change with the scores behind it.
        may_change = self._has_budget and any(map(is_float, want.values()))
        for key, wanted in want.items():
            name = batch.sample.signature, key
            if name not in self.outputs:
                errors = OutputErrors(signature=name[0], name=key, dtype=dtype_name(wanted))
                self.outputs[name] = Output(errors)
            output, found = self.outputs[name], got.get(key)
            fits = found is not None and not compare_layout(wanted, found).problem
            wrong = self._wrong(key, want, got[key]) if fits else np.ones((), bool)
            if wrong.any() and found is not None and (op := random_op(key)):
                output.errors.random_op = op
                output.errors.random_rows += len(batch.rows)
            elif found is None or not fits:
                layouts = [_layout(wanted), "missing" if found is None else _layout(found)]
                self._note(batch, 0, key, None, layouts[0], layouts[1], True)
                output.errors.differing_rows += len(batch.rows)
                failing[:] = True
            elif wanted.size:
                fails = is_float(wanted) or not may_change
                arrays = (_by_rows(array, batch) for array in (wanted, found, wrong))
                differing = self._add_values(batch, output, *arrays, fails=fails)
                failing[: len(differing)] |= differing & fails
        self.rows += len(batch.rows)
        self.failing += int(failing.sum())

    def _wrong(self, key: str, outputs: Arrays, got: NDArray[Any]) -> NDArray[Any]:
        want, tolerances = outputs[key], (self._rtol, self._atol)
        if is_float(want):
            with np.errstate(all="ignore"):
                wrong = np.asarray(~np.isclose(_wide(got), _wide(want), *tolerances, True))
        else:
            wrong = np.asarray(want != got)
        if self._has_top_k and not self._has_budget and wrong.any():
            rankings = [name for name, array in outputs.items() if leeway.is_ranking([array])]
            for scores in () if key in rankings else rankings:
                wrong &= ~leeway.swapped_ties(want, got, outputs[scores], *tolerances)
        return wrong

    def _add_values(
        self, batch: Batch, output: Output, *arrays: NDArray[Any], fails: bool
    ) -> NDArray[Any]:
        """The arrays have a line for each row. Returns which rows differ."""
        want, got, wrong = arrays
        differing = np.asarray(wrong.any(1))
        output.errors.differing_rows += int(differing.sum())
        errors = np.zeros(want.shape)
        if is_float(want):
            with np.errstate(all="ignore"):
                errors = np.abs(_wide(got) - _wide(want))
        finite = np.isfinite(errors)
        errors[~finite] = 0
        # A difference that has no size counts as the worst.
        weights = np.where(wrong & (errors == 0), np.inf, errors)
        columns = np.where(wrong | ~differing[:, None], weights, 0).argmax(1)
        rows = np.arange(len(want))
        largest = weights[rows, columns]
        for row in np.lexsort((-largest, ~differing))[:WORST_ROWS]:
            if error := float(largest[row]):
                before, after = (repr(a.item(row, columns[row]))[:60] for a in (want, got))
                size, key = error if math.isfinite(error) else None, output.errors.name
                self._note(batch, row, key, size, before, after, bool(differing[row]) and fails)
        if is_float(want) and want.dtype.kind != "c":
            self._add_plots(output, errors, want, got)
            self._add_scores(batch, output, _wide(want), _wide(got))
        output.values += int(finite.sum())
        output.total += float(errors.sum())
        output.errors.max_abs_error = max(output.errors.max_abs_error, float(errors.max()))
        output.errors.mean_abs_error = output.total / max(output.values, 1)
        return differing

    def _add_plots(
        self, output: Output, errors: NDArray[Any], want: NDArray[Any], got: NDArray[Any]
    ) -> None:
        largest, rows = errors.max(1), np.arange(len(want))
        output.decades.update(np.floor(np.log10(largest[largest > 0])).astype(int).tolist())
        output.decades[None] += int((largest == 0).sum())
        columns = errors.argmax(1) if want.shape[1] > 2 else np.full(len(rows), -1)
        ranks = self._draw.random(len(rows))
        # The row with the largest error so far is always shown.
        if largest.max() > output.errors.max_abs_error:
            ranks[largest.argmax()] = -largest.max()
        new = np.column_stack([ranks, _wide(want[rows, columns]), _wide(got[rows, columns])])
        points = np.concatenate([output.points, new[np.isfinite(new).all(1)]])
        output.points = points[points[:, 0].argsort()[:PLOTTED_ROWS]]

    def _add_scores(
        self, batch: Batch, output: Output, want: NDArray[Any], got: NDArray[Any]
    ) -> None:
        """A score is one number a row, or the second of two probabilities."""
        if batch.labels is None or len(want) != len(batch.labels) or want.shape[1] > 2:
            return
        if want.shape[1] == 2 and (np.abs(want.sum(1) - 1) > 1e-2).any():
            with np.errstate(all="ignore"):
                want, got = np.diff(want), np.diff(got)
        if (known := np.isfinite(want[:, -1]) & np.isfinite(got[:, -1])).any():
            if output.scores is None:
                stem = f"scores-{list(self.outputs.values()).index(output)}"
                output.scores = Scores(self._scratch / stem), Scores(self._scratch / f"{stem}b")
            for scores, values in zip(output.scores, (want, got), strict=True):
                scores.add(values[known, -1], batch.labels[known])

    def _note(
        self,
        batch: Batch,
        at: int,
        output: str | None,
        error: float | None,
        original: str,
        optimized: str,
        fails: bool,
    ) -> None:
        entry = WorstRow(
            row=int(batch.rows[at]),
            request=batch.request,
            output=output,
            error=error,
            original=original,
            optimized=optimized,
            fails=fails,
        )
        by_row: dict[int, WorstRow] = {}
        for one in sorted([*self.worst, entry], key=_badness, reverse=True):
            by_row.setdefault(one.row, one)
        self.worst = list(by_row.values())[:WORST_ROWS]

    def metrics(self) -> list[Metrics]:
        found = []
        for (signature, name), output in self.outputs.items():
            if output.scores:
                original, optimized = output.scores
                bounded = original.are_probabilities
                found.append(
                    Metrics(
                        signature=signature,
                        output=name,
                        rows=sum(original.counts),
                        positives=original.counts[1],
                        scale="probabilities" if bounded else "logits",
                        original=original.quality(bounded),
                        optimized=optimized.quality(bounded),
                    )
                )
        return sorted(found, key=lambda metrics: metrics.scale == "logits")


def _badness(row: WorstRow) -> tuple[bool, float]:
    return row.fails, row.error or (math.inf if row.fails else 0)


def _layout(array: NDArray[Any]) -> str:
    return f"{dtype_name(array)}{list(array.shape)}"


def _wide(array: NDArray[Any]) -> NDArray[Any]:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _by_rows(array: NDArray[Any], batch: Batch) -> NDArray[Any]:
    """An output with no axis of rows counts for the request's first."""
    if batch.fed not in array.shape:
        return array.reshape(1, -1)
    lines = np.moveaxis(array, array.shape.index(batch.fed), 0).reshape(batch.fed, -1)
    return lines[: len(batch.rows)]
