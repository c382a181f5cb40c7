"""The exact AUC and log loss of any number of scores, in a fixed amount of memory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.replay.schema import Quality

RUN_SCORES = 2**19
_LEAST_PROBABILITY = 1e-15


class Scores:
    """Each class's scores go to a file, and are ranked against the other's run by run."""

    def __init__(self, stem: Path) -> None:
        self._files = [stem.with_suffix(suffix) for suffix in (".negative", ".positive")]
        self.counts = [0, 0]
        self.are_probabilities = True
        self._loss = self._logit_loss = 0.0

    def add(self, scores: NDArray[Any], labels: NDArray[Any]) -> None:
        scores = scores.astype(np.float64)
        # A sigmoid may round to just past its range.
        self.are_probabilities &= bool((np.abs(scores - 0.5) <= 0.5 + 1e-6).all())
        right = np.where(labels, scores, 1 - scores)
        self._loss -= float(np.log(right.clip(_LEAST_PROBABILITY, 1)).sum())
        self._logit_loss += float(np.logaddexp(0, np.where(labels, -scores, scores)).sum())
        for label, path in enumerate(self._files):
            with path.open("ab") as file:
                self.counts[label] += file.write(scores[labels == label].tobytes()) // 8

    def quality(self, as_probabilities: bool) -> Quality:
        loss = self._loss if as_probabilities else self._logit_loss
        return Quality(auc=self._auc(), log_loss=loss / sum(self.counts))

    def _auc(self) -> float | None:
        """The share of pairs of a positive and a negative in the right order. A tie is half."""
        if not all(self.counts):
            return None
        halves = 0
        for negatives in self._runs(0):
            for positives in self._runs(1):
                halves += int(negatives.searchsorted(positives, "left").sum())
                halves += int(negatives.searchsorted(positives, "right").sum())
        return halves / (2 * self.counts[0] * self.counts[1])

    def _runs(self, label: int) -> Iterator[NDArray[Any]]:
        for start in range(0, self.counts[label], RUN_SCORES):
            run = np.fromfile(self._files[label], np.float64, RUN_SCORES, offset=8 * start)
            run.sort()
            yield run
