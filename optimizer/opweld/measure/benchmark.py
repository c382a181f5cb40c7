"""Races two saved models on a workload, and describes the machine."""

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from opweld.backend import OpProfile, Sample, Source
from opweld.measure.runner import RunError, Runner
from opweld.measure.timing import Race, latency
from opweld.measure.workload import Workload
from opweld.report.schema import Environment, Footprint, OpTime, Timing

_UNDISTURBED_SHARE = 0.8


def race(
    runner: Runner, workload: Workload, baseline: Source, contender: Source, seconds: float
) -> list[Race]:
    """One race for each batch size, of about `seconds`."""
    pair = [baseline, contender]
    bursts = (runner.time(pair, sample, seconds) for sample in workload.samples.values())
    return [Race(first, second, runner.config.clients) for first, second in bursts]


def was_disturbed(runner: Runner) -> bool:
    """Long calls are interrupted more often than short ones, which inflates a speed-up."""
    return bool(runner.cpu_shares) and statistics.mean(runner.cpu_shares) < _UNDISTURBED_SHARE


def timings(workload: Workload, races: Sequence[Race]) -> list[Timing]:
    return [
        Timing(
            batch=batch,
            original=latency(result.baseline, result.clients),
            optimized=latency(result.contender, result.clients),
            speedup=result.speedup,
            speedup_low=min(result.quartiles[0], result.speedup),
            speedup_high=max(result.quartiles[1], result.speedup),
        )
        for batch, result in zip(workload.samples, races, strict=True)
    ]


def profile(runner: Runner, source: Source, sample: Sample) -> list[OpProfile]:
    try:
        return sorted(runner.profile(source, sample), key=lambda op: -op.microseconds)
    except RunError:
        # A verified result is worth more than its profile.
        return []


def op_times(ops: Sequence[OpProfile]) -> list[OpTime]:
    return [OpTime(op=op.op, count=op.count, microseconds=op.microseconds) for op in ops]


def footprint(runner: Runner, source: Source, sample: Sample) -> Footprint:
    memory, loading, first = runner.footprint(source, sample)
    return Footprint(memory_bytes=memory, load_seconds=loading, first_request_seconds=first)


def environment(versions: Mapping[str, str]) -> Environment:
    own = {"python": platform.python_version()}
    with suppress(metadata.PackageNotFoundError):
        own["opweld"] = metadata.version("opweld")
    return Environment(
        cpu=_cpu_name(),
        arch=platform.machine(),
        cores=os.cpu_count() or 1,
        versions={**versions, **own},
    )


def _cpu_name() -> str:
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if name := re.search(r"^model name\s*: (.+)", text, re.MULTILINE):
            return name[1]
        # ARM kernels give only the maker's and the core's numbers.
        if arm := re.search(r"CPU implementer\s*: (\S+).*?CPU part\s*: (\S+)", text, re.DOTALL):
            return f"ARM implementer {arm[1]}, part {arm[2]}"
    return platform.processor() or platform.machine()
