"""`opweld extract`, `opweld match`, `opweld recipe` and `opweld inspect --repeats`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from opweld.cli import options
from opweld.cli.terminal import command, say
from opweld.config import Config
from opweld.config_files import parse_document
from opweld.pipeline.output import protect_inputs
from opweld.recipes.drawing import drawing_path
from opweld.recipes.files import blaming, parse_graph, read_bytes
from opweld.recipes.schema import Extraction, Matches, PatternFile, Port, Selection

_Model = Annotated[Path, typer.Argument(help="A SavedModel or frozen graph, or an archive of one.")]
_Pattern = Annotated[Path, typer.Argument(help="A pattern or recipe: ours, or model_modifier's.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_LISTS = ("--seed", "--barrier", "--barrier-op", "--input", "--attr", "--range")


class WithLists(TyperCommand):
    """Reads `--seed a b` as `--seed a --seed b`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spelled: list[str] = []
        flag = ""
        for word in args:
            if word.startswith("-"):
                flag = word.partition("=")[0]
            elif flag in _LISTS and spelled[-1] != flag:
                spelled.append(flag)
            spelled.append(word)
        return super().parse_args(ctx, spelled)


def extract(
    model: _Model,
    seed: Annotated[list[str], typer.Option(metavar="NODE...", help="The block's results.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The pattern file to write.")],
    barrier: Annotated[
        list[str] | None, typer.Option(metavar="NODE...", help="Nodes that become its inputs.")
    ] = None,
    barrier_op: Annotated[
        list[str] | None, typer.Option(metavar="OP...", help="Op types that are all barriers.")
    ] = None,
    function: Annotated[str | None, typer.Option(help="The function that has the nodes.")] = None,
    outputs: options.OutputNames = None,
    config: options.ConfigFile = None,
    op_library: options.OpLibraries = None,
    as_json: _Json = False,
    force: Annotated[bool, typer.Option("--force", help="Replace even a recipe.")] = False,
) -> None:
    """Cut a block out of a model, as a pattern file and a drawing."""
    with command():
        settings = options.build_config(config, outputs=outputs)
        for path in (out, drawing_path(out)):
            _protect(path, model, config, *(op_library or ()))
        with blaming("cannot extract"):
            selection = Selection(
                seeds=seed, barriers=barrier or [], barrier_ops=barrier_op or [], function=function
            )
        # Imported here so that --help needs no TensorFlow.
        from opweld.tf.recipes.commands import extract_pattern

        summary = extract_pattern(model, selection, out, settings, op_library or (), force=force)
    if as_json:
        typer.echo(summary.model_dump_json(indent=2))
        return
    _show_extraction(summary)
    say(f"Pattern: {out}")
    say(f"Drawing: {drawing_path(out)}")


def match(
    model: _Model,
    pattern: _Pattern,
    outputs: options.OutputNames = None,
    config: options.ConfigFile = None,
    op_library: options.OpLibraries = None,
    as_json: _Json = False,
) -> None:
    """List the copies of a pattern in a model, or else the closest miss."""
    with command():
        settings = options.build_config(config, outputs=outputs)
        from opweld.tf.recipes.commands import match_pattern

        found = match_pattern(model, pattern, settings, op_library or ())
    if as_json:
        typer.echo(found.model_dump_json(indent=2))
    else:
        _show_matches(found)


def recipe(
    pattern: _Pattern,
    out: Annotated[Path, typer.Option("--out", "-o", help="The recipe file to write.")],
    op: Annotated[str | None, typer.Option(help="Replace each copy with this op.")] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="NAME...", help="The op's inputs. By default, all in order."
        ),
    ] = None,
    attr: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE...",
            help="The op's attributes. KEY=@NAME takes each copy's value of the constant NAME.",
        ),
    ] = None,
    graph: Annotated[
        Path | None, typer.Option(help="Replace each copy with the nodes of this file.")
    ] = None,
    xla: Annotated[bool, typer.Option("--xla", help="Compile each copy with XLA.")] = False,
    op_library: options.OpLibraries = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option(
            "--range", metavar="NAME=LOW,HIGH...", help="The values for which the recipe holds."
        ),
    ] = None,
) -> None:
    """Give a pattern a replacement: one op, a small graph, or itself compiled with XLA."""
    if sum(map(bool, [op, graph, xla])) != 1:
        raise typer.BadParameter("choose one replacement: --op, --graph or --xla")
    if (inputs or attr) and not op:
        raise typer.BadParameter("--input and --attr go with --op")
    attrs = {key: _attribute(key, value) for key, value in _settings(attr or ()).items()}
    bounds = {key: _range(value) for key, value in _settings(ranges or ()).items()}
    with command():
        _protect(out, graph, *(op_library or ()))
        from opweld.tf.recipes.commands import read_pattern, write_recipe

        file = read_pattern(pattern, op_library or ())
        replacement: dict[str, Any] = {"xla": xla, "range": bounds}
        if op:
            replacement["op"] = {
                "op": op,
                "inputs": _input_names(file, inputs, attrs),
                "attrs": attrs,
            }
        if graph:
            replacement["graph"] = parse_graph(read_bytes(graph), graph.name, file)
        write_recipe(file, replacement, out, op_library or ())
    say(f"Recipe: {out}")


def show_repeats(model: Path, config: Config, op_libraries: Sequence[Path], as_json: bool) -> None:
    from opweld.tf.recipes.commands import propose_blocks

    found = propose_blocks(model, config, op_libraries)
    if as_json:
        typer.echo(found.model_dump_json(indent=2))
        return
    for repeat in found.repeats:
        say(f"{repeat.count} copies of {_ops(repeat.ops)}", "bold")
        say(f"  {repeat.command}")
        say()
    if not found.repeats:
        say("No block of three or more ops is repeated.")


def _protect(out: Path, *inputs: Path | None) -> None:
    protect_inputs(out, [path for path in inputs if path and path.exists()])


def _settings(words: Sequence[str]) -> dict[str, str]:
    settings = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key in settings:
            raise typer.BadParameter(f"expected each key once, as KEY=VALUE: {word!r}")
        settings[key] = value
    return settings


def _attribute(key: str, value: str) -> Any:
    if value.startswith("@"):
        return {"from": value[1:]}
    try:
        return parse_document(value.encode()) if value else ""
    except ValueError as error:
        raise typer.BadParameter(f"the value of {key}: {error}") from None


def _range(value: str) -> list[str | None]:
    bounds = [bound.strip() or None for bound in value.split(",")]
    if len(bounds) != 2:
        raise typer.BadParameter(f"expected a range as LOW,HIGH: {value!r}")
    return bounds


def _input_names(
    pattern: PatternFile, given: Sequence[str] | None, attrs: Mapping[str, Any]
) -> list[str]:
    """An input may also go by its position, or by the node that it was cut at."""
    names = [entry.name for entry in pattern.inputs]
    aliases = {entry.source: entry.name for entry in pattern.inputs}
    aliases |= {alias: name for at, name in enumerate(names) for alias in (str(at), name)}
    given = given or [name for name in names if {"from": name} not in attrs.values()]
    words = [word.strip() for value in given for word in value.split(",")]
    return [aliases.get(word, word) for word in words]


def _ops(counts: Mapping[str, int]) -> str:
    listed = ", ".join(f"{count} {op}" if count > 1 else op for op, count in counts.items())
    return f"{_counted(sum(counts.values()), 'op', 'ops')}: {listed}"


def _counted(count: int, one: str, many: str) -> str:
    return f"{count} {one if count == 1 else many}"


def _show_extraction(summary: Extraction) -> None:
    say(f"{_ops(summary.ops)}; {_counted(summary.constants, 'constant', 'constants')}", "bold")
    for title, ports in (("Inputs, in order", summary.inputs), ("Results", summary.results)):
        say(title, "bold")
        for port in ports:
            say(f"  {port.name:<10} {_type(port):<22} {port.source}")
    for note in summary.notes:
        say(f"Note: {note}", "yellow")


def _type(port: Port) -> str:
    sizes = ["..."] if port.shape is None else ["?" if n is None else str(n) for n in port.shape]
    return f"{port.dtype}[{', '.join(sizes)}]"


def _show_matches(found: Matches) -> None:
    say(_counted(len(found.copies), "copy", "copies"), "bold")
    for copy in found.copies:
        where = f" in {copy.function}" if copy.function else ""
        say(", ".join(copy.results) + where + (" (overlaps another)" if copy.overlaps else ""))
        for name, source in copy.inputs.items():
            say(f"  {name:<10} {source}", "dim")
    if found.closest_miss:
        say(found.closest_miss)
