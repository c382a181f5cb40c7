"""Optimization as a job."""

from collections.abc import Callable
from pathlib import Path

import opweld
from opweld.report import Report, text
from opweld_worker.records import Summary
from opweld_worker.workspace import Task


def optimize(task: Task, out: Path, progress: Callable[[str], None]) -> Summary:
    report = opweld.optimize(
        task.model,
        out,
        task.options,
        requests=next(iter(task.files.get("requests", [])), None),
        recipes=task.files.get("recipes", []),
        op_libraries=task.op_libraries,
        progress=progress,
        limits=task.limits,
    )
    return Summary(
        text=_headline(report),
        speedup=report.speedup,
        speedups={batch or 0: speedup for batch, speedup in report.speedups.items()},
        verified=report.verification.status == "equal",
        ops_before=sum(report.ops_before.values()),
        ops_after=sum(report.ops_after.values()),
    )


def _headline(report: Report) -> str:
    timings = report.benchmark.timings if report.benchmark else []
    speeds = ", ".join(f"{text.speedup(timing)} at {timing.label}" for timing in timings)
    return f"{speeds.capitalize() or 'Not timed'}. {text.verdict(report)}."
