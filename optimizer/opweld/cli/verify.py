"""`opweld verify`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from rich import progress as bars

import opweld.replay
from opweld.cli import options
from opweld.cli.terminal import command, progress_bar, say, table
from opweld.replay import text
from opweld.replay.schema import Replay

EXIT_CODES = (
    "Exit codes: 0 passed, 1 the models could not be compared, 2 usage, 3 the outputs differ, "
    "4 the speed-up was missed."
)


def verify(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    out: Annotated[
        Path, typer.Argument(metavar="OUT", help="The result's folder, or an archive of it.")
    ],
    requests: Annotated[Path, typer.Option(metavar="FILE", help=options.REQUESTS_HELP)],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Labels of 0 and 1, for AUC and log loss.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page. By default OUT/verify.html.")
    ] = None,
    signature: Annotated[str | None, typer.Option(help="Replay only this signature.")] = None,
    rtol: Annotated[float | None, typer.Option(help="Instead of the result's own.")] = None,
    atol: Annotated[float | None, typer.Option(help="Instead of the result's own.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Rows in a request: 512.")] = None,
    benchmark: Annotated[bool, typer.Option(help="Time both models.")] = True,
    min_speedup: Annotated[
        float | None, typer.Option(min=0, help="Exit with 4 if the result gains less than this.")
    ] = None,
    op_library: options.OpLibraries = None,
) -> None:
    """Replay every row of your traffic through a model and its result, and compare them."""
    if min_speedup is not None and not benchmark:
        raise typer.BadParameter("--min-speedup needs the benchmark")
    if html is None and out.is_dir() and os.access(out, os.W_OK):
        html = out / "verify.html"
    columns = bars.BarColumn(), bars.TaskProgressColumn(), "{task.fields[rows]:,} rows"
    with command(), progress_bar("Replaying", *columns, bars.TimeRemainingColumn()) as update:
        replay = opweld.replay.verify(
            model,
            out,
            requests,
            label=label,
            signature=signature,
            rtol=rtol,
            atol=atol,
            batch_size=batch_size,
            benchmark=benchmark,
            op_libraries=op_library or (),
            html=html,
            progress=lambda rows, share: update(completed=100 * share, rows=rows),
        )
    if as_json:
        typer.echo(replay.model_dump_json(indent=2))
    else:
        show(replay)
    if html:
        say(f"Page: {html}", stderr=as_json)
    if not replay.passed:
        raise typer.Exit(3)
    if min_speedup is not None and (replay.speedup or 0) < min_speedup:
        say(f"The speed-up is below the required {min_speedup:g}x", "red", stderr=True)
        raise typer.Exit(4)


def show(replay: Replay) -> None:
    say(f"Replayed {replay.rows:,} rows of {replay.requests}", "bold")
    for title, (headers, *rows) in text.tables(replay).items():
        say(title, "bold")
        table(headers, rows)
    if not replay.worst_rows:
        say("There is no worst row: no value differs at all")
    say(text.speed(replay))
    if replay.ignored_columns:
        say(f"Columns that were ignored: {', '.join(replay.ignored_columns)}")
    for warning in replay.warnings:
        say(f"Warning: {warning}", "yellow")
    say(replay.verdict, "green" if replay.passed else "red")
