"""Wording and number formats that the page and the terminal share."""

import re

from opweld.report.schema import (
    Benchmark,
    Hotspot,
    PassReport,
    RecipeTiming,
    Report,
    Timing,
    batch_label,
)

TABLE_HEADERS = ("Table", "Shape", "Stored as", "Size", "Why not narrower")
BUSY = "The machine was busy with other work, so the timings may be far off."
KINDS = {"saved_model": "SavedModel", "frozen_graph": "frozen graph", "onnx": "ONNX model"}
ORIGINS = {
    "requests": "of your requests",
    "warmup": "from the warm-up file",
    "generated": "generated",
}


def duration(microseconds: float) -> str:
    if microseconds < 999.5:
        return f"{microseconds:.3g} µs"
    if microseconds < 999_500:
        return f"{microseconds / 1e3:.3g} ms"
    return f"{microseconds / 1e6:.2f} s"


def factor(speedup: float) -> str:
    return f"{speedup:.1f}x" if speedup >= 10 else f"{speedup:.2f}x"


def speedup(timing: Timing) -> str:
    return "about the same" if timing.is_within_noise else factor(timing.speedup)


def size(count: int) -> str:
    unit = min(max(count.bit_length() - 1, 10) // 10, 3)
    value = count / 1024**unit
    return f"{value:.{1 if value < 100 else 0}f} {' KMG'[unit]}iB"


def brief(message: str, width: int = 400) -> str:
    """A runtime's message on one line. They can run to pages."""
    line = " ".join(message.split())
    return line if len(line) <= width else f"{line[:width]}..."


def conditions(benchmark: Benchmark) -> str:
    request = (
        "your own request" if benchmark.request_origin == "requests" else "a generated request"
    )
    threads = counted(benchmark.threads, "thread") if benchmark.threads else "default threads"
    clients = f" and {benchmark.clients} concurrent clients" * (benchmark.clients > 1)
    return f"Timed on {request} to {benchmark.signature!r}, with {threads}{clients}"


def labelled_timings(benchmark: Benchmark) -> list[tuple[str, Timing]]:
    rows = [(timing.label, timing) for timing in benchmark.timings]
    rows += [(f"{t.label}, all users different", t) for t in benchmark.all_different]
    if threaded := benchmark.default_threads:
        rows.append((f"{threaded.label}, default threads", threaded))
    return rows


def recipe_effect(recipe: RecipeTiming) -> str:
    effects = ", ".join(f"{speedup(timing)} at {timing.label}" for timing in recipe.timings)
    return f"With {recipe.recipe} against without it: {effects}"


def hotspot_title(spot: Hotspot) -> str:
    where = f"{spot.share:.0%} of the time at {batch_label(spot.batch)}"
    return f"{spot.work} ({', '.join(spot.ops)}): {where}"


def costs(report: Report) -> list[tuple[str, ...]]:
    """Rows of a label, the original's figure and the result's."""
    rows = [("Size on disk", *map(size, report.disk_bytes.values()))] if report.disk_bytes else []
    if report.benchmark and (both := report.benchmark.footprints.values()):
        rows += [
            ("Memory when served", *(size(one.memory_bytes) for one in both)),
            ("Load time", *(duration(one.load_seconds * 1e6) for one in both)),
            ("First request", *(duration(one.first_request_seconds * 1e6) for one in both)),
        ]
    for profile in report.benchmark.profiles[:1] if report.benchmark else ():
        counts = (sum(op.count for op in ops) for ops in (profile.original, profile.optimized))
        rows.append((f"Ops run at {batch_label(profile.batch)}", *(f"{n:,}" for n in counts)))
    return rows


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _singular(phrase: str) -> str:
    """Passes count in the plural, as in "dense regions fused". The first plural is the subject."""

    def one(match: re.Match[str]) -> str:
        word = re.sub("(?<=ch|sh|ss)es$|(?<=x)es$|s$", "", re.sub("ies$", "y", match[1]))
        word = {"maxima": "maximum", "axe": "axis", "ax": "axis", "biase": "bias"}.get(word, word)
        return word + (f" or {_singular(match[2])}" if match[2] else "")

    return re.sub(r"\b(\w*[^\Wsu]s|maxima)\b(?: and (\w+s)\b)?", one, phrase, count=1)


def pass_outcome(entry: PassReport) -> str:
    if entry.rewrites:
        return ", ".join(
            f"{count} {_singular(what) if count == 1 else what}"
            for what, count in entry.rewrites.items()
        )
    return entry.reason or ("done while loading" if entry.status == "applied" else "no match")


def table_choices(report: Report) -> list[tuple[str, ...]]:
    """Rows of a name, a shape, a storage, both sizes, and why the table is no narrower."""
    return [
        (
            choice.name,
            str(choice.shape),
            choice.storage,
            f"{size(choice.bytes_before)} to {size(choice.bytes_after)}",
            choice.reason or "",
        )
        for choice in (report.tables.choices if report.tables else ())
    ]


def verdict(report: Report) -> str:
    if report.error_budget and (tables := report.tables):
        rows, checked = tables.chosen_on.rows + tables.checked_on.rows, tables.checked_on.rows
        apart = f", {checked:,} of them kept apart for the check" * tables.is_held_out
        return (
            f"Outputs differ by up to {tables.error:.2g}, within the budget of "
            f"{tables.max_error:g}, on {counted(rows, 'row')} of your requests{apart}"
        )
    checks = report.verification.signatures
    if report.verification.status == "unverified":
        return "Outputs are unverified: no sample could run"
    samples = counted(sum(sum(check.samples.values()) for check in checks), "sample")
    error = max((o.max_abs_error for check in checks for o in check.outputs), default=0)
    state = "equal" if report.verification.status == "equal" else "verified only in part,"
    return f"Outputs are {state} on {samples} (largest error {error:.2g})"
