"""Gets to a result that verifies, by finding each site or pass at fault and leaving it out."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from opweld.errors import VerificationError
from opweld.measure.memory import release_freed_memory
from opweld.measure.reference import Reference
from opweld.measure.runner import Runner
from opweld.measure.verify import MismatchError, Verifier
from opweld.pipeline.candidates import NOT_A_BUG, Builder, Candidate, Rewritten
from opweld.pipeline.plan import RECIPES, Steps, without
from opweld.report.schema import LeftOutSite

_log = logging.getLogger(__name__)
# Each takes a bisection, and a pass that is wrong more often is not to be trusted.
_MOST_SITES_LEFT_OUT = 4


@dataclass
class Workshop:
    """Makes, checks and discards candidates."""

    builder: Builder
    reference: Reference
    verifier: Verifier
    runner: Runner
    # A pass may need as much memory as a large model does, so none stays loaded meanwhile.
    large: bool = False

    def rewrite(self, steps: Steps) -> Rewritten:
        if self.large:
            self.runner.restart()
        return self.builder.rewrite(steps)

    def save(self, rewritten: Rewritten) -> Candidate:
        try:
            return self.builder.save(rewritten)
        except VerificationError as error:
            raise MismatchError(str(error)) from None
        except NOT_A_BUG:
            raise
        except Exception as error:
            _log.info("A candidate could not be saved", exc_info=True)
            raise MismatchError(f"the result cannot be saved: {error!r}") from None
        finally:
            release_freed_memory()

    def verify(self, candidate: Candidate) -> None:
        try:
            candidate.verification = self.verifier.verify(candidate.source)
        except MismatchError:
            self.discard(candidate)
            raise

    def discard(self, candidate: Candidate) -> None:
        self.runner.unload(candidate.source)
        shutil.rmtree(candidate.folder, ignore_errors=True)

    def verified(self, steps: Steps, on_saved: Callable[[], object] = lambda: None) -> Candidate:
        """The result of those of `steps` that keep the outputs."""
        while True:
            try:
                candidate = self.save(self.rewrite(steps))
                on_saved()
                self.verify(candidate)
            except MismatchError as mismatch:
                self._blame(without(steps, self.builder.left_out), str(mismatch))
            else:
                return candidate

    def _blame(self, steps: Steps, problem: str) -> None:
        count, problem = _fewest(len(steps), problem, lambda n: self._problem_after(steps[:n]))
        if count == 0:
            raise VerificationError(self._explain_without_passes(problem))
        name = steps[count - 1]
        if name == RECIPES:
            files = ", ".join(path.name for path in self.builder.recipes)
            raise VerificationError(f"a recipe changes the outputs: {problem} (recipes: {files})")
        if not self._mend(steps[:count], problem):
            self.builder.left_out[name] = problem

    def _mend(self, steps: Steps, problem: str) -> bool:
        """Leaves out sites of the last pass, and returns whether that made the outputs right."""
        builder, name = self.builder, steps[-1]
        left_out = builder.left_out_sites.setdefault(name, [])

        def problem_with(sites: list[str], count: int) -> str | None:
            builder.restrict(name, set(sites[:count]))
            return self._problem_after(steps)

        while len(left_out) < _MOST_SITES_LEFT_OUT and (sites := builder.sites.get(name)):
            count, reason = _fewest(len(sites), problem, partial(problem_with, sites))
            if count == 0:
                break
            left_out.append(LeftOutSite(node=sites[count - 1], reason=reason))
            builder.restrict(name, None)
            if not (problem := self._problem_after(steps) or ""):
                return True
        return False

    def _problem_after(self, steps: Steps) -> str | None:
        try:
            candidate = self.save(self.rewrite(steps))
            self.verify(candidate)
        except MismatchError as mismatch:
            return str(mismatch)
        self.discard(candidate)
        return None

    def _explain_without_passes(self, problem: str) -> str:
        try:
            self.verifier.verify(self.reference.source)
        except MismatchError as mismatch:
            return (
                f"the original does not repeat its own outputs, so none can be verified: {mismatch}"
            )
        return f"the model changes when it is only loaded and saved again: {problem}"


def _fewest(total: int, problem: str, problem_with: Callable[[int], str | None]) -> tuple[int, str]:
    """Bisects for how many of `total` changes make the outputs wrong, given that all do."""
    good, bad = -1, total
    while bad - good > 1:
        middle = (good + bad) // 2
        if found := problem_with(middle):
            bad, problem = middle, found
        else:
            good = middle
    return bad, problem
