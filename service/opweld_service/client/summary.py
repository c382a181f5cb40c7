"""A job in a few lines of Markdown, for a pull request."""

import re

from opweld.report import Report, text
from opweld_service.schemas import Job


def shortfall(job: Job, min_speedup: float) -> str | None:
    """How a job misses a speed-up, which it must reach at every batch size."""
    speedups = job.summary.speedups if job.summary else {}
    if not speedups:
        return f"nothing was timed, so a speed-up of {min_speedup:g}x is not shown"
    lowest = min(speedups.values())
    if lowest >= min_speedup:
        return None
    return f"the lowest speed-up is {lowest:.3f}x, below the required {min_speedup:g}x"


def markdown_summary(
    job: Job, report: Report | None = None, min_speedup: float | None = None
) -> str:
    """Names, labels and messages come out as code, so they cannot link, mention or inject."""
    label = f", {_code(job.label)}" if job.label else ""
    blocks = [f"### opweld: {_code(job.filename)} {job.state}", f"Job {_code(job.id)}{label}"]
    if job.error:
        blocks.append(f"**Error** {_code(job.error.code)}: {_code(job.error.message)}")
    if job.waiting_for:
        blocks.append(f"Waiting for {_code(job.waiting_for)}")
    if min_speedup is not None and job.state == "succeeded":
        missed = shortfall(job, min_speedup)
        blocks.append(
            f"**Missed:** {missed}." if missed else f"Reaches the required {min_speedup:g}x."
        )
    if report:
        blocks += _findings(report)
    elif job.summary and job.summary.passed is not None:
        blocks.append(f"**{'Passed' if job.summary.passed else 'Failed'}:** {job.summary.text}")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _findings(report: Report) -> list[str]:
    before, after = sum(report.ops_before.values()), sum(report.ops_after.values())
    passes = (p for p in report.passes if p.rewrites or p.status == "left_out")
    return [
        f"{text.verdict(report)}. {before:,} nodes became {after:,}.",
        _timings(report),
        "\n".join(f"- {_code(p.name)}: {_code(text.pass_outcome(p))}" for p in passes),
        *(f"**Warning:** {_code(warning)}" for warning in report.warnings),
    ]


def _timings(report: Report) -> str:
    if report.benchmark is None:
        return ""
    rows = (
        f"| {label} | {text.duration(timing.original.p50_us)} "
        f"| {text.duration(timing.optimized.p50_us)} | **{text.speedup(timing)}** |"
        for label, timing in text.labelled_timings(report.benchmark)
    )
    cpu, arch = _code(report.environment.cpu), _code(report.environment.arch)
    machine = f"{_code(text.conditions(report.benchmark))}, on {cpu} ({arch})."
    header = ["| p50 | Original | Result | Speed-up |", "| --- | ---: | ---: | ---: |"]
    return "\n".join([*header, *rows, "", machine])


def _code(value: str) -> str:
    line = "".join(c if c.isprintable() else " " for c in value[:1000]).strip() or "?"
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{line}{padding}{fence}"
