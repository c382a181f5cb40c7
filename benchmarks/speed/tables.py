"""The measured part of the performance page."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.speed.cases import (
    BATCHES,
    CONCURRENT_BATCH,
    CONTENDERS,
    TARGETS,
    THREADED_BATCH,
    Result,
)
from opweld.report.schema import Environment
from opweld.report.text import brief, counted, duration, factor

START, END = "<!-- make bench: start -->", "<!-- make bench: end -->"


def replace_section(page: str, section: str) -> str:
    """Keeps whatever was written by hand around it."""
    before, _, rest = page.partition(START)
    return f"{before}{START}\n{section}\n{END}{rest.partition(END)[2] or chr(10)}"


def section(results: Mapping[str, Result], machine: Environment, chart: str) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    parts = [
        f"Measured on {machine.cpu} ({machine.arch}, {counted(machine.cores, 'core')}), "
        f"with {versions}.",
        f"![Speed-up over stock TensorFlow, by model]({chart})",
    ]
    for index, batch in enumerate(BATCHES):
        rows = ([_escape(name), *_batch_cells(result, index)] for name, result in results.items())
        parts += [f"### Batch {batch}", _table(["Model", "Stock TensorFlow", *CONTENDERS], rows)]
    parts += [
        "### Under load",
        f"Two clients at once at batch {CONCURRENT_BATCH}, and one client with TensorFlow's "
        f"default threads at batch {THREADED_BATCH}.",
        _load_table(results),
    ]
    failures = [
        [_escape(name), contender, _escape(brief(reason, 160))]
        for name, result in results.items()
        for contender, reason in result.failures.items()
    ]
    if failures:
        parts += ["### What failed", _table(["Model", "Contender", "Why"], failures, "---")]
    return "\n\n".join(parts)


def _batch_cells(result: Result, index: int) -> list[str]:
    speedups = {
        n: values[index] for n, values in result.speedups.items() if n not in result.failures
    }
    cells = {name: factor(speedup) for name, speedup in speedups.items()}
    if speedups:
        best = max(speedups, key=speedups.__getitem__)
        cells[best] = f"**{cells[best]}**"
    stock = duration(result.stock_us[index]) if result.stock_us else "fails"
    return [stock, *(cells.get(name, "fails") for name in CONTENDERS)]


def _load_table(results: Mapping[str, Result]) -> str:
    headers = [
        f"{how}, {target}" for how in ("Two clients", "Default threads") for target in TARGETS
    ]
    rows = [
        [_escape(name), *_target_cells(result.two_clients), *_target_cells(result.default_threads)]
        for name, result in results.items()
    ]
    return _table(["Model", *headers], rows)


def _target_cells(speedups: Mapping[str, float]) -> list[str]:
    return [factor(speedups[target]) if target in speedups else "fails" for target in TARGETS]


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], align: str = "---:") -> str:
    lines = [headers, ["---", *[align] * (len(headers) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape(text: str) -> str:
    return re.sub(r"([|*`\[\]\\])", r"\\\1", html.escape(text, quote=False))
