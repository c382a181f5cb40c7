"""The figures behind the page's bar charts. The template draws them."""

from dataclasses import dataclass

from opweld.report.schema import Benchmark, Report
from opweld.report.text import duration, factor

_MOST_OP_TYPES = 8


@dataclass(frozen=True)
class Bar:
    # Of the chart's width, from 0 to 1.
    share: float
    label: str


@dataclass(frozen=True)
class Pair:
    name: str
    before: Bar
    after: Bar


def latency_pairs(benchmark: Benchmark) -> list[Pair]:
    """Each batch size has its own scale, since they lie orders of magnitude apart."""
    pairs = []
    for timing in benchmark.timings:
        before, after = timing.original.p50_us, timing.optimized.p50_us
        scale = max(before, after)
        gain = "≈ 1x" if timing.is_within_noise else factor(timing.speedup)
        label = f"{duration(after)} ({gain})"
        pairs.append(
            Pair(timing.label, Bar(before / scale, duration(before)), Bar(after / scale, label))
        )
    return pairs


def op_pairs(report: Report) -> list[Pair]:
    """The commonest op types before and after, then all others together."""
    before, after = report.ops_before, report.ops_after
    new = [op for op in after if op not in before]
    shown = list(dict.fromkeys([*list(before)[:_MOST_OP_TYPES], *list(after)[:3], *new[:4]]))
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in shown]
    rest = [sum(n for op, n in counts.items() if op not in shown) for counts in (before, after)]
    if any(rest):
        rows.append(("all others", rest[0], rest[1]))
    scale = max((max(a, b) for _, a, b in rows), default=1)
    return [Pair(op, Bar(a / scale, f"{a:,}"), Bar(b / scale, f"{b:,}")) for op, a, b in rows]
