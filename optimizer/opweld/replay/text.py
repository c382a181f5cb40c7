"""A replay's tables, as the terminal and the page both show them. The first row is the header."""

from opweld.replay.schema import Replay
from opweld.report import text

Table = list[list[str]]


def tables(replay: Replay) -> dict[str, Table]:
    """By title. Empty ones are left out."""
    found = {
        "Errors": _errors(replay),
        "Worst rows": _worst(replay),
        f"Against the label {replay.label}": _metrics(replay),
    }
    return {title: table for title, table in found.items() if len(table) > 1}


def speed(replay: Replay) -> str:
    if (timing := replay.timing) is None:
        return "Not timed"
    before, after = (text.duration(one.p50_us) for one in (timing.original, timing.optimized))
    return f"Speed-up at {timing.label}: {text.speedup(timing)} ({before} to {after})"


def output_name(replay: Replay, signature: str, name: str) -> str:
    return f"{signature}/{name}" if len({o.signature for o in replay.outputs}) > 1 else name


def _errors(replay: Replay) -> Table:
    table = [["Output", "Largest error", "Mean error", "Rows that differ"]]
    for output in replay.outputs:
        is_float = "float" in output.dtype or "complex" in output.dtype
        errors = [f"{e:.3g}" * is_float for e in (output.max_abs_error, output.mean_abs_error)]
        name = output_name(replay, output.signature, output.name)
        table.append([name, *errors, f"{output.differing_rows:,}"])
    return table


def _worst(replay: Replay) -> Table:
    table = [["Row", "Output", "Original", "Result", "Error"]]
    for row in replay.worst_rows:
        where = f"{row.row}" + (f" (request {row.request})" if row.request else "")
        error = ("" if row.error is None else f"{row.error:.3g}") + " (fails)" * row.fails
        table.append([where, row.output or "", row.original, row.optimized, error.strip()])
    return table


def _metrics(replay: Replay) -> Table:
    table = [["Output", "Metric", "Original", "Result", "Change"]]
    for metrics in replay.metrics:
        name = output_name(replay, metrics.signature, metrics.output)
        first, second = metrics.original, metrics.optimized
        loss = "Log loss" + " (as logits)" * (metrics.scale == "logits")
        pairs = {"AUC": (first.auc, second.auc), loss: (first.log_loss, second.log_loss)}
        for title, (before, after) in pairs.items():
            if before is None or after is None:
                table.append([name, title, "needs both labels", "", ""])
            else:
                table.append(
                    [name, title, f"{before:.6f}", f"{after:.6f}", f"{after - before:+.2g}"]
                )
    return table
