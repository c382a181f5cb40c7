"""Holds a result to the original: each sample gives equal outputs, or both models refuse it."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Model, Sample, Source
from opweld.config import Config
from opweld.measure import leeway
from opweld.measure.compare import Difference, compare, compare_layout, dtype_name
from opweld.measure.reference import Answer, Reference
from opweld.measure.runner import Outcome, RunError
from opweld.report.schema import OutputCheck, SignatureCheck, Verification
from opweld.report.text import brief, counted

FEWEST_SAMPLES = 4
# Chance can make the original repeat itself this often, or the result miss it, but not both.
_REPEATS = 24
_UNINITIALIZED = re.compile("not initialized|uninitialized", re.IGNORECASE)
_ORIGINS = {
    "requests": "one of your requests",
    "warmup": "a warm-up request",
    "generated": "a generated request",
}

_Compared = Literal["values", "shape", "rank"]


class MismatchError(Exception):
    """A result does not behave as the original does."""


@dataclass
class _Tally:
    """What one signature's samples showed."""

    ran: Counter[str] = field(default_factory=Counter)
    refusals: list[str] = field(default_factory=list)
    probes: int = 0
    stricter_on: list[str] = field(default_factory=list)
    outputs: dict[str, OutputCheck] = field(default_factory=dict)


class Verifier:
    def __init__(self, reference: Reference, model: Model, config: Config) -> None:
        self._reference, self._runner = reference, reference.runner
        self._tolerances = config.rtol, config.atol
        self._signatures, self._target = model.signatures, config.target
        self._random = {name: model.random_outputs(name) for name in model.signatures}
        self._has_top_k = any("TopK" in op for op in model.op_counts())
        self._rankings = cache(self._find_rankings)

    def verify(self, result: Source) -> Verification:
        """Raises `MismatchError` at the first difference."""
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        # Generous, since a first call may compile; it only has to end an endless loop.
        with self._runner.time_limit(300 + 50 * self._reference.seconds):
            for answer, got in self._replay(result):
                sample = answer.sample
                problem = self._judge(answer, got, result, tallies[sample.signature])
                if problem and not self._is_excused(sample):
                    raise MismatchError(f"on {_describe(sample)}, {problem}")
        checks = [_conclude(name, tallies[name]) for name in self._random]
        rtol, atol = self._tolerances
        status = _overall({check.status for check in checks})
        return Verification(status=status, rtol=rtol, atol=atol, signatures=checks)

    def _is_excused(self, sample: Sample) -> bool:
        return sample.origin == "generated" and self._reference.excuses(sample)

    def _replay(self, result: Source) -> list[tuple[Answer, Outcome]]:
        """All at once, since judging repeats requests, which may change the result's state."""
        pairs, where = [], ""
        try:
            self._runner.run_fresh(result, [])
            for answer in self._reference.answers:
                where = f"on {_describe(answer.sample)}, "
                pairs.append((answer, self._runner.run(result, [answer.sample])[0]))
        except RunError as error:
            raise MismatchError(f"{where}the result does not run: {brief(str(error))}") from None
        return pairs

    def _judge(self, answer: Answer, got: Outcome, result: Source, tally: _Tally) -> str | None:
        sample, want = answer.sample, answer.outcome
        checks: list[OutputCheck] = []
        if isinstance(want, str):
            # Some kernels refuse a request of no rows, to which no rows are no wrong answer.
            if not isinstance(got, str) and not (sample.probe and _is_empty(sample.feeds, got)):
                return f"the result accepts what the original refuses ({brief(want)})"
        elif isinstance(got, str):
            if not (sample.probe and (broken := self._broken_shapes(sample, want))):
                return f"the result refuses what the original accepts ({brief(got)})"
            tally.stricter_on += [key for key in broken if key not in tally.stricter_on]
        elif want.keys() != got.keys():
            return f"the outputs are {sorted(got)} instead of {sorted(want)}"
        else:
            for key in want:
                difference = self._compare(sample, key, want, got[key])
                check = OutputCheck(name=key, dtype=dtype_name(want[key]))
                random_op = self._random[sample.signature].get(key)
                if difference.problem and random_op:
                    check.compared = self._comparable(sample, key, want[key], got[key], result)
                if check.compared != "values":
                    check.random_op, check.random_samples = random_op, 1
                elif difference.problem:
                    return f"output {key!r} {difference.problem}"
                else:
                    check.max_abs_error = difference.absolute
                    check.max_rel_error = difference.relative
                checks.append(check)
        _count(tally, answer, checks)
        return None

    def _broken_shapes(self, sample: Sample, want: Arrays) -> list[str]:
        """The inputs that contradict the signature, which a result need not answer.

        Clients do send [B] for [B, 1] and the reverse. Where the original takes that for the same
        request, so must a native result. Other targets have only ops that cannot always do so.
        """
        specs, mended = self._signatures[sample.signature].inputs, {}
        broken = [key for key, array in sample.feeds.items() if not specs[key].fits(array.shape)]
        if self._target != "native":
            return broken
        for key in broken:
            shape = sample.feeds[key].shape
            spellings = [(*shape, 1), shape[:-1] if shape[-1:] == (1,) else shape]
            if not (shape and (meant := next(filter(specs[key].fits, spellings), None))):
                return broken
            mended[key] = sample.feeds[key].reshape(meant)
        ask = partial(self._ask, self._reference.source, sample, feeds=sample.feeds | mended)
        for key, wanted in want.items():
            got = ask(key)
            if got is None or compare(wanted.ravel(), got.ravel(), *self._tolerances).problem:
                return broken
        return []

    def _compare(self, sample: Sample, key: str, outputs: Arrays, got: NDArray[Any]) -> Difference:
        want = outputs[key]
        difference = compare(want, got, *self._tolerances)
        if not difference.problem or compare_layout(want, got).problem:
            return difference
        for allowed in self._leeway(sample, key, outputs, got):
            got = np.where(allowed, want, got)
            difference = compare(want, got, *self._tolerances)
            if not difference.problem:
                break
        return difference

    def _leeway(
        self, sample: Sample, key: str, outputs: Arrays, got: NDArray[Any]
    ) -> Iterator[NDArray[Any]]:
        want, (rtol, atol) = outputs[key], self._tolerances
        rankings = self._rankings(sample.signature)
        for scores in () if key in rankings else rankings:
            yield leeway.swapped_ties(want, got, outputs[scores], rtol, atol)
        if not (probe := sample.probe):
            return
        if probe.may_overflow:
            yield leeway.overflowed(want, got)
        # A malformed request can make a kernel read stray memory, so it is repeated as well.
        groups = [[sample.feeds] * 2, probe.nearby()]
        ask = partial(self._ask, self._reference.source, sample, key)
        answers = [[a for feeds in group if (a := ask(feeds)) is not None] for group in groups]
        yield leeway.within_noise(want, got, [[want, *answers[0]], answers[1]])

    def _ask(self, source: Source, sample: Sample, key: str, feeds: Arrays) -> NDArray[Any] | None:
        try:
            [outcome] = self._runner.run(source, [replace(sample, feeds=feeds)])
        except RunError:
            return None
        return None if isinstance(outcome, str) else outcome[key]

    def _comparable(
        self, sample: Sample, key: str, want: NDArray[Any], got: NDArray[Any], result: Source
    ) -> _Compared:
        """How much of an output a random op leaves fixed. Dropout that is off leaves all of it."""
        if (dtype_name(want), want.ndim) != (dtype_name(got), got.ndim):
            return "values"
        differs: Callable[[NDArray[Any]], Difference] = partial(compare_layout, want)
        if want.shape == got.shape:
            differs = partial(compare, want, rtol=self._tolerances[0], atol=self._tolerances[1])
        for _ in range(_REPEATS):
            for source, expected in ((self._reference.source, False), (result, True)):
                again = self._ask(source, sample, key, sample.feeds)
                if again is not None and bool(differs(again).problem) != expected:
                    return "shape" if want.shape == got.shape else "rank"
        return "values"

    def _find_rankings(self, signature: str) -> list[str]:
        answers = [
            answer.outcome
            for answer in self._reference.answers
            if answer.sample.signature == signature
            and not answer.sample.probe
            and not isinstance(answer.outcome, str)
        ]
        keys = answers[0] if answers and self._has_top_k else ()
        return [key for key in keys if leeway.is_ranking([a[key] for a in answers if key in a])]


def _is_empty(feeds: Arrays, outputs: Arrays) -> bool:
    return not all(a.size for a in feeds.values()) and not any(a.size for a in outputs.values())


def _describe(sample: Sample) -> str:
    oddity = f" with {sample.probe.description}" if sample.probe else ""
    return f"{_ORIGINS[sample.origin]} to {sample.signature!r}{oddity}"


def _count(tally: _Tally, answer: Answer, checks: Sequence[OutputCheck]) -> None:
    if answer.sample.probe or answer.sample.is_resized:
        tally.probes += 1
    elif isinstance(answer.outcome, str):
        tally.refusals.append(answer.outcome)
    else:
        tally.ran[answer.sample.origin] += 1
        for check in checks:
            total = tally.outputs.setdefault(check.name, check)
            if total is not check:
                total.max_abs_error = max(total.max_abs_error, check.max_abs_error)
                total.max_rel_error = max(total.max_rel_error, check.max_rel_error)
                total.random_op = total.random_op or check.random_op
                total.random_samples += check.random_samples
                if total.compared != "rank" and check.random_op:
                    total.compared = check.compared


def _conclude(name: str, tally: _Tally) -> SignatureCheck:
    ran = tally.ran.total()
    reasons = [*_lack_of_evidence(tally), *_randomness(list(tally.outputs.values()), ran)]
    return SignatureCheck(
        name=name,
        status="unverified" if not ran else "partial" if reasons else "equal",
        reason="; ".join(reasons) or None,
        samples=tally.ran,
        rejected=len(tally.refusals),
        probes=tally.probes,
        stricter_on=tally.stricter_on,
        outputs=list(tally.outputs.values()),
    )


def _lack_of_evidence(tally: _Tally) -> Iterator[str]:
    ran = tally.ran.total()
    if ran >= FEWEST_SAMPLES:
        return
    if not ran and (causes := list(filter(_UNINITIALIZED.search, tally.refusals))):
        yield (
            f"no sample could run, as a server refuses the original too ({brief(causes[0])}). "
            "Export it with an op that initializes its tables and variables, such as "
            "main_op=tf.compat.v1.tables_initializer()"
        )
        return
    state = f"only {counted(ran, 'sample')} ran" if ran else "no sample could run"
    if tally.refusals:
        state += (
            f". Samples are generated from the graph, and the original refused "
            f"{len(tally.refusals)} ({brief(tally.refusals[-1], 200)})"
        )
    missing = counted(FEWEST_SAMPLES - ran, "more real request" if ran else "real request")
    yield f"{state}. Supply at least {missing} for this signature, with --requests"


def _randomness(outputs: Sequence[OutputCheck], ran: int) -> Iterator[str]:
    for compared in ("shape", "rank"):
        random = [
            f"{output.name} ({output.random_op})"
            + f" on {output.random_samples} of {ran} samples" * (output.random_samples < ran)
            for output in outputs
            if output.compared == compared
        ]
        if random:
            yield f"only dtype and {compared} were compared for random {', '.join(random)}"


def _overall(statuses: set[str]) -> Literal["equal", "partial", "unverified"]:
    if statuses <= {"unverified"}:
        return "unverified"
    return "equal" if statuses == {"equal"} else "partial"
