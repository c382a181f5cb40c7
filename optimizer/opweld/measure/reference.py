"""Records what the original answers."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from opweld.backend import Sample, Source
from opweld.errors import LimitError, ModelError
from opweld.measure.runner import Outcome, OutOfTimeError, RunError, Runner
from opweld.report.text import brief

_NO_KERNEL = re.compile(
    "No OpKernel was registered|No registered '.*' OpKernel|Op type not registered|NOT_IMPLEMENTED"
)
# ONNX Runtime's memory planner takes two axes of one name for equal, whatever the ops accept.
_BY_ACCIDENT = "Shape mismatch attempting to re-use buffer"
_MOST_CRASHES = 3
# How long a generated request may take: these seconds, and a multiple of the slowest so far.
_PATIENCE = 90.0, 1000
_PATIENCE_WITH_PROBES = 10.0, 20


@dataclass(frozen=True)
class Answer:
    sample: Sample
    outcome: Outcome


class Reference:
    """Order matters, since a request may change a model's state."""

    def __init__(self, runner: Runner, source: Source) -> None:
        self.runner, self.source = runner, source
        self.answers: list[Answer] = []
        self.crashes: list[str] = []
        self.seconds = 0.0
        # Whether a generated sample lies outside the range that a recipe states.
        self.excuses: Callable[[Sample], bool] = lambda sample: False
        self._slowest = 0.0
        self._crashes_on_probes = 0

    def record(self, samples: Iterable[Sample]) -> list[Sample]:
        """Runs more samples on the original, and returns those that it accepts."""
        start, known = time.monotonic(), len(self.answers)
        try:
            with _blaming_a_hang("loaded"):
                self.runner.load(self.source)
            for sample in samples:
                if not sample.probe or self._crashes_on_probes < _MOST_CRASHES:
                    self._record(sample)
        except RunError as error:
            raise ModelError(f"The original does not run: {error}") from None
        self.seconds += time.monotonic() - start
        return [a.sample for a in self.answers[known:] if not isinstance(a.outcome, str)]

    def _record(self, sample: Sample) -> None:
        least, multiple = _PATIENCE_WITH_PROBES if sample.probe else _PATIENCE
        patience = least + multiple * self._slowest if sample.origin == "generated" else math.inf
        start = time.monotonic()
        try:
            with _blaming_a_hang("answered a request"), self.runner.time_limit(patience):
                [outcome] = self.runner.run(self.source, [sample])
        except RunError as error:
            if isinstance(error, OutOfTimeError) and not self.answers:
                raise LimitError(_hanging("answered a request", patience)) from None
            self._recover(sample, error)
        else:
            self._slowest = max(self._slowest, time.monotonic() - start)
            if not (sample.probe and isinstance(outcome, str) and _BY_ACCIDENT in outcome):
                self.answers.append(Answer(sample, outcome))

    def _recover(self, sample: Sample, error: RunError) -> None:
        """Some kernels abort on input that no real client sends, which is no fault of the model."""
        if sample.probe:
            self._crashes_on_probes += 1
        else:
            self.crashes.append(brief(str(error)))
        if sample.origin != "generated" or len(self.crashes) > _MOST_CRASHES:
            raise error
        self.runner.run_fresh(self.source, [answer.sample for answer in self.answers])

    def require_running(self) -> None:
        """Some runtimes report an op with no kernel only when a request reaches it."""
        refusals = [a.outcome for a in self.answers if isinstance(a.outcome, str)]
        causes = [*self.crashes, *filter(_NO_KERNEL.search, refusals)]
        if causes and len(refusals) == len(self.answers):
            raise ModelError(f"The original does not run: {brief(causes[0])}")

    def refused_requests(self) -> dict[int, str]:
        """The user's own requests that the original refused, by their number in the file."""
        own = [answer.outcome for answer in self.answers if answer.sample.origin == "requests"]
        return {n: brief(outcome) for n, outcome in enumerate(own, 1) if isinstance(outcome, str)}


@contextmanager
def _blaming_a_hang(awaited: str) -> Iterator[None]:
    """Says what the job was waiting for when it reached its time limit."""
    start = time.monotonic()
    try:
        yield
    except LimitError as error:
        raise LimitError(f"{error}; {_hanging(awaited, time.monotonic() - start)}") from None


def _hanging(awaited: str, seconds: float) -> str:
    return f"the original model had not {awaited} after {seconds:.0f} s, so it may hang"
