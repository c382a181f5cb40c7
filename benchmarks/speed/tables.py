"""The measured part of the performance page."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.speed.cases import (
    BATCHES,
    CONCURRENT_BATCH,
    PEERS,
    RUNS,
    TARGETS,
    THREADED_BATCH,
    Result,
)
from opweld.report.schema import Environment
from opweld.report.text import brief, counted, duration, factor

_RUNTIMES = {"tensorflow": "TensorFlow", "onnx": "ONNX Runtime"}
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
        f"![Speed-up over the stock runtime, by model]({chart})",
    ]
    for kind, runtime in _RUNTIMES.items():
        if own := {name: result for name, result in results.items() if result.format == kind}:
            parts += [f"### Over stock {runtime}", *_format_tables(own, kind)]
    failures = [
        [_escape(name), contender, _escape(brief(reason, 160))]
        for name, result in results.items()
        for contender, reason in result.failures.items()
    ]
    if failures:
        parts += ["### What failed", _table(["Model", "Contender", "Why"], failures, "---")]
    return "\n\n".join(parts)


def _format_tables(results: Mapping[str, Result], kind: str) -> list[str]:
    targets = TARGETS[kind]
    contenders = (*PEERS[kind], *targets)
    headers = ["Model", "Stock", *contenders, f"Range, {targets[0]}"]
    rows = [[_escape(name), *_cells(r, contenders, targets[0])] for name, r in results.items()]
    loads = [f"{how}, {target}" for how in ("Two clients", "Default threads") for target in targets]
    load_rows = [
        [_escape(name)]
        + [
            factor(figures[target]) if target in figures else "fails"
            for figures in (result.two_clients, result.default_threads)
            for target in targets
        ]
        for name, result in results.items()
    ]
    return [
        f"At batch {_pair(map(str, BATCHES))}, on one thread: the median of {RUNS} runs.",
        _table(headers, rows),
        f"Two clients at once at batch {CONCURRENT_BATCH}, and one client with the runtime's "
        f"default threads at batch {THREADED_BATCH}.",
        _table(["Model", *loads], load_rows),
    ]


def _cells(result: Result, contenders: Sequence[str], ours: str) -> list[str]:
    speedups = result.speedups
    best = [max(column) for column in zip(*speedups.values(), strict=True)]

    def figures(name: str) -> Iterable[str]:
        pairs = zip(speedups.get(name, ()), best, strict=False)
        return (f"**{factor(own)}**" if own == most else factor(own) for own, most in pairs)

    runs = result.runs[ours] if ours in speedups else []
    return [
        _pair(map(duration, result.stock_us)),
        *(_pair(figures(name)) for name in contenders),
        _pair(f"{factor(min(run))[:-1]}-{factor(max(run))}" for run in runs),
    ]


def _pair(figures: Iterable[str]) -> str:
    return " / ".join(figures) or "fails"


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], align: str = "---:") -> str:
    lines = [headers, ["---", *[align] * (len(headers) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape(text: str) -> str:
    return re.sub(r"([|*`\[\]\\])", r"\\\1", html.escape(text, quote=False))
