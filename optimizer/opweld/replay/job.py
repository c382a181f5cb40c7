"""Sends every row of a file through an original and its result."""

import itertools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opweld.backend import Arrays, Model, Source
from opweld.errors import ConfigError, ModelError, OutputError, RequestsError
from opweld.measure import benchmark
from opweld.measure.compare import compare
from opweld.measure.runner import Outcome, RunError, Runner
from opweld.measure.workload import Workload
from opweld.pipeline import intake
from opweld.replay.page import render_page
from opweld.replay.results import Result, open_result
from opweld.replay.schema import Options, Replay
from opweld.replay.tally import Tally
from opweld.report.schema import Timing
from opweld.sources import Limits, locate
from opweld.traffic.batches import Batch
from opweld.traffic.files import open_requests
from opweld.traffic.reading import Traffic

_TIMED_SECONDS = 1.5
# A file is given up on once the original has refused its first rows, this many of them.
_HOPELESS_ROWS = 2048
_REPEATS = 24


@dataclass(frozen=True)
class Job:
    model: Path
    out: Path
    requests: Path
    options: Options
    op_libraries: Sequence[Path] = ()
    limits: Limits | None = None
    # A stranger's result is screened like any model, and runs on our kernels instead of its own.
    is_trusted: bool = True


def run(
    job: Job,
    progress: Callable[[int, float], object] = lambda rows, share: None,
    stage: Callable[[str], object] = lambda stage: None,
) -> tuple[Replay, str]:
    """The findings and their page. `progress` hears the rows done, and their share of the file."""
    stage("load")
    for path in (path for path in job.op_libraries if not path.is_file()):
        raise ConfigError(f"the op library {path} does not exist")
    try:
        with tempfile.TemporaryDirectory(prefix="opweld-") as scratch:
            return _run(job, Path(scratch), progress, stage)
    except OSError as error:
        raise OutputError(f"cannot use the temporary folder: {error}") from None


def _run(
    job: Job,
    scratch: Path,
    progress: Callable[[int, float], object],
    stage: Callable[[str], object],
) -> tuple[Replay, str]:
    start, options, limits = time.monotonic(), job.options, job.limits or Limits()
    file = open_requests(job.requests)
    original = locate(job.model, scratch, limits)
    result = open_result(job.out, scratch, limits, job.is_trusted)
    if original.format != result.source.format:
        raise ModelError(f"the model is {original.format}, and the result {result.source.format}")
    if original.kind == "frozen_graph":
        original = replace(original, outputs=result.source.outputs)
    given = {path.name: path.resolve() for path in job.op_libraries}
    libraries = list(({path.name: path for path in result.libraries} | given).values())
    # Only the runner loads the result's kernels, so that this process never holds two releases'.
    users = [path for path in libraries if not path.name.startswith("libopweld_")]
    config = result.config
    with closing(Runner(original.format, config, scratch, libraries)) as runner:
        model = intake.load(original, config, scratch, users, limits)
        _check_origin(model, result)
        if not job.is_trusted:
            intake.load(result.source, config, scratch, users, limits)
        rtol = config.rtol if options.rtol is None else options.rtol
        atol = config.atol if options.atol is None else options.atol
        # Tolerances that were asked for win over the result's budget.
        asked = options.rtol is not None or options.atol is not None
        budget = result.report.error_budget if result.report and not asked else None
        tally = Tally(rtol, atol, budget, any("TopK" in op for op in model.op_counts()), scratch)
        traffic = Traffic(file, model, options.label, options.signature)
        batches = traffic.batches(options.batch_size)
        first = next(batches)
        random = {name: model.random_outputs(name) for name in model.signatures}
        pair = _Pair(runner, original, result.source, tally, random)
        stage("replay")
        for batch in itertools.chain([first], batches):
            pair.replay(batch)
            progress(tally.rows, batch.done)
            if pair.has_crashed or tally.refused == tally.rows >= _HOPELESS_ROWS:
                break
        if tally.refused == tally.rows:
            raise RequestsError(f"the original refuses every row. {tally.first_refusal}")
        stage("benchmark")
        timing = pair.time() if options.benchmark else None
    stage("report")
    outputs, metrics = [output.errors for output in tally.outputs.values()], tally.metrics()
    warnings = traffic.warnings + _warnings(tally, pair)
    if options.label and not metrics:
        warnings.append("There is no AUC, as no output has one or two floats for each row.")
    if benchmark.was_disturbed(runner):
        warnings.append("Other work took the CPU while both were timed, so the speed-up is rough.")
    is_partial = any(output.random_rows for output in outputs)
    passing = "partial" if is_partial else "equal" if budget is None else "within_budget"
    replay = Replay(
        model=job.model.resolve().name,
        requests=file.name,
        status="differs" if tally.failing else passing,
        passed=not tally.failing,
        rows=tally.rows,
        failing_rows=tally.failing,
        refused_rows=tally.refused,
        rtol=rtol,
        atol=atol,
        error_budget=budget,
        outputs=outputs,
        worst_rows=tally.worst,
        label=options.label,
        metrics=metrics,
        speedup=timing.speedup if timing else None,
        timing=timing,
        ignored_columns=traffic.ignored,
        warnings=warnings,
        seconds=round(time.monotonic() - start, 1),
    )
    return replay, render_page(replay, list(tally.outputs.values()))


def _check_origin(model: Model, result: Result) -> None:
    for name, info in result.report.model.signatures.items() if result.report else ():
        if name not in model.signatures or model.signatures[name].inputs.keys() != set(info.inputs):
            raise ModelError(f"the result was made from another model: {name!r} has other inputs")


class _Pair:
    """Both get the same requests in the same order, since a request may change their state."""

    def __init__(
        self,
        runner: Runner,
        original: Source,
        result: Source,
        tally: Tally,
        random: Mapping[str, Mapping[str, str]],
    ) -> None:
        self._runner, self._original, self._result = runner, original, result
        self._tally, self._random = tally, random
        self._timed: Batch | None = None
        self.has_crashed = False
        for source, which in ((original, "original"), (result, "result")):
            try:
                runner.load(source)
            except RunError as error:
                raise ModelError(f"The {which} does not run: {error}") from None

    def replay(self, batch: Batch) -> None:
        want, got = self._ask(batch)
        if not (isinstance(want, str) or isinstance(got, str)):
            self._tally.add(batch, want, got, partial(self._random_op, batch, want))
            if self._timed is None or batch.fed > self._timed.fed:
                self._timed = batch
        elif not batch.part or len(batch.rows) == 1 or self.has_crashed:
            self._tally.refuse(batch, want, got)
        else:
            failing, middle = self._tally.failing, len(batch.rows) // 2
            self.replay(batch.part(slice(middle)))
            if not self.has_crashed:
                self.replay(batch.part(slice(middle, None)))
            # The result may refuse a batch for its size, and take each half.
            if not isinstance(want, str) and self._tally.failing == failing:
                self._tally.rows -= len(batch.rows)
                self._tally.refuse(batch, want, got)

    def _ask(self, batch: Batch) -> tuple[Outcome, Outcome]:
        try:
            [want] = self._runner.run(self._original, [batch.sample])
        except RunError as error:
            rows = f"rows {batch.rows[0]} to {batch.rows[-1]}"
            raise ModelError(f"The original does not run on {rows}: {error}") from None
        try:
            return want, self._runner.run(self._result, [batch.sample])[0]
        except RunError as error:
            self.has_crashed = True
            return {}, str(error)

    def _random_op(self, batch: Batch, want: Arrays, key: str) -> str | None:
        """Dropout that is off is no excuse, so the original must fail to repeat itself."""
        op = self._random[batch.sample.signature].get(key)
        for _ in range(_REPEATS if op else 0):
            again, _ = self._ask(batch)
            if isinstance(again, str) or key not in again:
                break
            if compare(want[key], again[key], 0, 0).problem:
                return op
        return None

    def time(self) -> Timing | None:
        if self._timed is None or self.has_crashed:
            return None
        sample = self._timed.sample
        workload = Workload(sample.signature, "requests", {self._timed.fed: sample})
        try:
            races = benchmark.race(
                self._runner, workload, self._original, self._result, _TIMED_SECONDS
            )
        except RunError as error:
            raise ModelError(f"the models could not be timed: {error}") from None
        return benchmark.timings(workload, races)[0]


def _warnings(tally: Tally, pair: _Pair) -> list[str]:
    warnings = []
    if pair.has_crashed:
        warnings.append("The result crashed, so the rows after that were not replayed.")
    if tally.refused:
        warnings.append(
            f"Both models refuse {tally.refused:,} of {tally.rows:,} rows. {tally.first_refusal}"
        )
    for errors in (output.errors for output in tally.outputs.values()):
        if errors.random_op:
            warnings.append(
                f"Output {errors.name!r} was not compared on {errors.random_rows:,} rows, "
                f"because {errors.random_op} makes it random."
            )
    return warnings
