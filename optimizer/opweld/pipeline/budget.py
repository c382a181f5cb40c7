"""Narrows the tables of a verified result, as far as the user's error budget allows."""

import importlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opweld.backend import Model
from opweld.config import Config
from opweld.errors import VerificationError
from opweld.measure.budget import Errors, LayoutVerifier, Output, Rows, evened, held
from opweld.measure.runner import RunError
from opweld.measure.verify import MismatchError
from opweld.pipeline.candidates import Candidate
from opweld.pipeline.plan import families
from opweld.pipeline.storages import Choice, Storages, choose, options_of
from opweld.pipeline.workshop import Workshop
from opweld.plans.tables import Found, Storage, stored_bytes
from opweld.report.schema import MeasuredRows, TableBudget, TableChoice, Verification
from opweld.report.text import counted
from opweld.traffic.reading import Traffic

_MODULES = {"tensorflow": "opweld.tf.passes.tables", "onnx": "opweld.onnx.passes.tables"}
# Rows that have not been seen will hold larger errors than those that were chosen on.
_SHARE_OF_BUDGET = 0.8
# Each trial builds, saves and loads the model.
_MOST_TRIALS, _MOST_TRIALS_IF_LARGE = 64, 16
_BATCH = 512
_FEW_ROWS = 1000


@dataclass(frozen=True)
class _Trial:
    storages: Storages
    candidate: Candidate
    # Those of the tables that the fusions left to be narrowed.
    narrowed: set[str]


class Narrower:
    """Takes the result that equals the original. `report` and `warnings` tell what became of it."""

    def __init__(self, workshop: Workshop, traffic: Traffic, config: Config) -> None:
        assert config.tables
        assert config.max_error
        self._workshop, self._config = workshop, config
        self._asked: Storage = config.tables
        self._budget = config.max_error
        self._original = original = workshop.builder.original
        self._format = importlib.import_module(_MODULES[original.format])
        halves = [
            held((batch.sample, len(batch.rows)) for batch in traffic.batches(_BATCH, half))
            for half in (0, 1)
        ]
        self._requests = evened(halves, original.signatures)
        self._trial: _Trial | None = None
        self._errors: dict[tuple[Rows, frozenset[tuple[str, Storage]]], Errors] = {}
        self.report = TableBudget(asked=self._asked, max_error=self._budget)
        self.warnings: list[str] = []

    def narrow(self, exact: Candidate) -> Candidate:
        try:
            result = self._narrow(exact)
        except (MismatchError, RunError) as error:
            raise VerificationError(f"the tables could not be narrowed: {error}") from None
        if result is exact:
            reasons = (f"{c.name}: {c.reason}" for c in self.report.choices)
            cause = next(reasons, "the model has no float32 table whose rows are looked up")
            self.warnings.append(f"No table was narrowed ({cause}).")
        else:
            self._workshop.discard(exact)
        return result

    def _narrow(self, exact: Candidate) -> Candidate:
        workshop, steps = self._workshop, exact.steps
        start = next((n for n in range(len(steps)) if families(steps[: n + 1])), len(steps))
        self._cleaned, self._fusions = workshop.rewrite(steps[:start]).model, steps[start:]
        found: list[Found] = self._format.find(self._cleaned)
        found.sort(key=lambda table: (-math.prod(table.shape), table.name))
        if not found:
            return exact
        assert exact.verification
        signatures, random = self._original.signatures, _random(exact.verification)
        choosing, checking = (
            Rows(workshop.runner, workshop.reference.source, half, signatures, random)
            for half in self._requests
        )
        if workshop.large:
            workshop.runner.restart()
        choice = self._choose(found, choosing, checking)
        trial = self._built(choice.storages) if choice.storages else None
        storages = {n: s for n, s in choice.storages.items() if trial and n in trial.narrowed}
        reasons = dict.fromkeys(choice.storages.keys() - storages, "a fusion reads it as float32")
        self.report.choices = [_account(t, storages, choice.reasons | reasons) for t in found]
        if not (trial and storages):
            return exact
        errors = [self._measure(rows, choice.storages) for rows in (choosing, checking)]
        self.report.status = "within_budget"
        self.report.chosen_on = MeasuredRows(rows=choosing.count, error=errors[0].largest)
        self.report.checked_on = MeasuredRows(rows=checking.count, error=errors[1].largest)
        both = errors[0] | errors[1]
        self.report.error = both.largest
        # Generated requests and probes have no budget, but must be refused or answered as before.
        verifier = LayoutVerifier(workshop.reference, self._original, self._config)
        verifier.verify(trial.candidate.source)
        affected = {output for t in found if t.name in storages for output in t.outputs}
        measured = choosing.outputs | checking.outputs
        verification = _restated(exact.verification, both, affected, measured)
        self.warnings += self._cautions(both, checking.count)
        return replace(trial.candidate, reports=exact.reports, verification=verification)

    def _choose(self, found: Sequence[Found], choosing: Rows, checking: Rows) -> Choice:
        options: dict[str, list[Storage]] = {}
        reasons, measured = {}, choosing.outputs | checking.outputs
        for table in found:
            if table.outputs.isdisjoint(measured):
                reasons[table.name] = "no output that your requests measure depends on it"
            else:
                options[table.name], reason = options_of(table, self._asked)
                reasons |= {table.name: reason} if reason else {}
        trials = _MOST_TRIALS_IF_LARGE if self._workshop.large else _MOST_TRIALS
        limit = self._budget * _SHARE_OF_BUDGET
        choice = choose(options, partial(self._objection, [choosing], limit), trials)
        if choice.storages and self._objection([checking], self._budget, choice.storages):
            self.report.is_held_out = False
            choice = choose(options, partial(self._objection, [checking, choosing], limit), trials)
        return replace(choice, reasons=reasons | choice.reasons)

    def _objection(self, halves: Sequence[Rows], limit: float, storages: Storages) -> str | None:
        for rows in halves:
            if (errors := self._measure(rows, storages)).largest > limit:
                return errors.fault or f"the error was {errors.largest:.2g}, over {limit:.2g}"
        return None

    def _measure(self, rows: Rows, storages: Storages) -> Errors:
        key = rows, frozenset(storages.items())
        if key not in self._errors:
            self._errors[key] = rows.errors(self._built(storages).candidate.source)
        return self._errors[key]

    def _built(self, storages: Storages) -> _Trial:
        """Only the latest is kept."""
        workshop = self._workshop
        if self._trial and self._trial.storages == storages:
            return self._trial
        if self._trial:
            workshop.discard(self._trial.candidate)
        marked: Model = self._cleaned.copy()
        self._format.mark(marked, storages)
        builder = replace(workshop.builder, original=marked, reuse_prefixes=False, left_out={})
        rewritten = replace(workshop, builder=builder).rewrite(self._fusions)
        for name, problem in builder.left_out.items():
            raise MismatchError(f"the pass {name} was left out, as {problem}")
        with tempfile.TemporaryDirectory(dir=builder.scratch) as scratch:
            narrowed = self._format.store(rewritten.model, Path(scratch))
            self._trial = _Trial(dict(storages), workshop.save(rewritten), narrowed)
        return self._trial

    def _cautions(self, errors: Errors, checked: int) -> Iterator[str]:
        if not self.report.is_held_out:
            yield (
                "The first choice of tables broke the budget on the rows kept for checking, so "
                "they were chosen again on all rows. Run `opweld verify` on other traffic."
            )
        if checked < _FEW_ROWS:
            yield (
                f"The narrow tables were checked on only {counted(checked, 'row')}, and others "
                "may break the budget. Run `opweld verify` on more traffic."
            )
        for (signature, key), count in errors.changed.items():
            yield (
                f"Narrow tables changed {counted(count, 'value')} of the output {key!r} of "
                f"{signature!r}, which is no float and so has no budget."
            )


def _random(verification: Verification) -> frozenset[Output]:
    checks = verification.signatures
    return frozenset((c.name, o.name) for c in checks for o in c.outputs if o.random_op)


def _account(table: Found, storages: Storages, reasons: Mapping[str, str]) -> TableChoice:
    storage = storages.get(table.name) or "float32"
    return TableChoice(
        name=table.name,
        shape=list(table.shape),
        storage=storage,
        bytes_before=stored_bytes(table.shape, "float32"),
        bytes_after=stored_bytes(table.shape, storage),
        reason=reasons.get(table.name),
    )


def _restated(
    exact: Verification, errors: Errors, affected: set[Output], measured: set[Output]
) -> Verification:
    """The float32 result's verification, with what narrowing has made of each signature."""
    verification = exact.model_copy(deep=True, update={"status": "within_budget"})
    for check in verification.signatures:
        for output in check.outputs:
            if difference := errors.floats.get((check.name, output.name)):
                output.max_abs_error = difference.absolute
                output.max_rel_error = difference.relative
        if not any(name == check.name for name, _ in affected):
            continue
        if any(name == check.name for name, _ in measured):
            check.status = "within_budget" if check.status == "equal" else check.status
        elif check.status != "unverified":
            check.status, check.outputs = "partial", []
            check.reason = "it reads narrow tables, and none of your requests measures its error"
    return verification
