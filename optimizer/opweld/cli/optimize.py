"""`opweld optimize`."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from opweld.cli import options
from opweld.cli.terminal import command, say, table, time_limit
from opweld.pipeline.output import protect_inputs
from opweld.report import Report, text
from opweld.report.schema import Benchmark

_STAGES = {
    "load": "Loading the model",
    "sample": "Running the original",
    "rewrite": "Rewriting",
    "verify": "Verifying",
    "benchmark": "Timing",
    "search": "Trying other sets of passes",
    "report": "Writing the report",
}
_ANNC = "As annc-opt"


def optimize(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL", help=f"{options.MODEL_HELP} With -I, names of passes."),
    ] = None,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="The folder to write.")] = None,
    requests: Annotated[
        Path | None, typer.Option(help=f"{options.REQUESTS_HELP} To verify and time with.")
    ] = None,
    target: options.TargetName = None,
    outputs: options.OutputNames = None,
    shared_inputs: options.SharedInputs = None,
    passes: options.PassNames = None,
    config: options.ConfigFile = None,
    recipe: options.Recipes = None,
    op_library: options.OpLibraries = None,
    benchmark: Annotated[
        bool | None, typer.Option(help="Time the result, and let the timings choose the passes.")
    ] = None,
    clients: Annotated[
        int | None, typer.Option(help="Time and search with this many concurrent requests.")
    ] = None,
    tables: options.Tables = None,
    max_error: options.MaxError = None,
    seconds: Annotated[
        int,
        typer.Option(
            "--time-limit",
            envvar="OPWELD_JOB_SECONDS",
            min=0,
            max=10**6,
            help="Fail after this many seconds; 0 for never.",
        ),
    ] = 3600,
    force: Annotated[bool, typer.Option("--force", help="Replace a folder in use.")] = False,
    annc_in: Annotated[
        Path | None,
        typer.Option("-I", help="The model. Implies --target kunpeng.", rich_help_panel=_ANNC),
    ] = None,
    annc_out: Annotated[
        Path | None,
        typer.Option("-O", help="The folder that becomes the SavedModel.", rich_help_panel=_ANNC),
    ] = None,
) -> None:
    """Make a model faster, verify that its outputs are unchanged, and time it."""
    arguments = arguments or []
    if annc_in or annc_out:
        if not (annc_in and annc_out) or out or target not in (None, "kunpeng"):
            raise typer.BadParameter("-I and -O go together, without -o or another --target")
        model, out, target, passes = annc_in, annc_out, "kunpeng", [*arguments, *(passes or [])]
    elif len(arguments) == 1 and out:
        model = Path(arguments[0])
    else:
        raise typer.BadParameter("expected one model and a folder: opweld optimize MODEL -o OUT")
    with command():
        settings = options.build_config(
            config, target, passes, outputs, benchmark, clients, shared_inputs, tables, max_error
        )
        protect_inputs(out, [config] if config else [])
        # Imported here so that --help needs no NumPy.
        from opweld.pipeline.job import Job, run

        extras = requests, recipe or (), op_library or ()
        job = Job(model, out, settings, *extras, force=force, bare=annc_out is not None)
        with time_limit(seconds):
            report = run(job, _progress())
        _summarize(report, out)


def _progress() -> Callable[[str], None]:
    start = time.monotonic()
    return lambda stage: say(f"{time.monotonic() - start:5.1f} s  {_STAGES[stage]}", "dim", True)


def _summarize(report: Report, out: Path) -> None:
    say()
    before, after = sum(report.ops_before.values()), sum(report.ops_after.values())
    say(f"{before:,} nodes became {after:,}", "bold")
    for entry in report.passes:
        if entry.rewrites or (entry.status == "not_applicable" and report.config["passes"]):
            say(f"  {entry.name}: {text.pass_outcome(entry)}")
    if choices := text.table_choices(report):
        table(text.TABLE_HEADERS, choices)
    say(text.verdict(report), "green" if report.verification.status == "equal" else "yellow")
    if report.benchmark:
        _show_timings(report.benchmark)
    table(["", "Original", "Result"], text.costs(report))
    for spot in report.benchmark.hotspots if report.benchmark else ():
        say(f"{text.hotspot_title(spot)}. {spot.reason} {spot.advice}")
    for note in report.notes:
        say(f"Note: {note}")
    for warning in report.warnings:
        say(f"Warning: {warning}", "yellow")
    say(f"Model:  {out / report.model_path}")
    for library in report.libraries:
        if Path(library).parent.name == report.environment.arch:
            say(f"Needs:  {out / library}")
    if report.search:
        say(f"Passes: {','.join(report.chosen_passes)}")
    say(f"Report: {out / 'report.html'}")


def _show_timings(benchmark: Benchmark) -> None:
    headers = ["p50", "Original", "Result", "Speed-up", "Spread"]
    rows = []
    for label, timing in text.labelled_timings(benchmark):
        both = timing.original, timing.optimized
        spread = f"{text.factor(timing.speedup_low)} to {text.factor(timing.speedup_high)}"
        row = [label, *(text.duration(one.p50_us) for one in both), text.speedup(timing), spread]
        if benchmark.clients > 1:
            row.append(" to ".join(text.duration(one.p99_us) for one in both))
            row.append(" to ".join(f"{one.per_second:,.0f}" for one in both))
        rows.append(row)
    table(headers + ["p99", "Requests/s"] * (benchmark.clients > 1), rows)
    say(text.conditions(benchmark), "dim")
    for recipe in benchmark.recipes:
        say(text.recipe_effect(recipe))
