"""Extracts patterns, lists their copies, makes recipes and proposes blocks. No model is run."""

import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opweld.config import Config
from opweld.errors import ConfigError, OutputError
from opweld.recipes.drawing import draw, drawing_path
from opweld.recipes.files import blaming, holds_recipe, parse_pattern, read_bytes, render
from opweld.recipes.schema import Copy, Extraction, Matches, PatternFile, Repeats, Selection
from opweld.sources import Limits, locate
from opweld.tf import backend
from opweld.tf.graph.nodes import skip_identities
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.canonicalize import as_written
from opweld.tf.recipes.cutting import cut, label
from opweld.tf.recipes.history import History
from opweld.tf.recipes.loading import as_ours, load_recipe
from opweld.tf.recipes.matching import Finder
from opweld.tf.recipes.repeats import find_repeats
from opweld.tf.recipes.selecting import select
from opweld.tf.recipes.templates import pattern_template


def extract_pattern(
    model: Path,
    selection: Selection,
    out: Path,
    config: Config | None = None,
    op_libraries: Sequence[Path] = (),
    limits: Limits | None = None,
    force: bool = False,
) -> Extraction:
    """Writes the pattern to the file `out`, and its drawing to `drawing_path(out)`."""
    for path in (out, drawing_path(out)):
        if not force and holds_recipe(path):
            raise OutputError(f"{path} is a recipe; pass --force to replace it with a pattern")
    with _loaded(model, config, op_libraries, limits) as loaded:
        block = cut(select(loaded, selection))
    text, drawing = render(block.pattern), draw(block.pattern)
    _write(out, text)
    _write(drawing_path(out), drawing)
    return block.summary


def match_pattern(
    model: Path,
    pattern: Path,
    config: Config | None = None,
    op_libraries: Sequence[Path] = (),
    limits: Limits | None = None,
) -> Matches:
    file = parse_pattern(read_bytes(pattern), pattern.name)
    with _loaded(model, config, op_libraries, limits) as loaded:
        with blaming(pattern.name):
            template = pattern_template(as_ours(file, loaded.library_ops))
        as_written(loaded)
        finder = Finder(template, loaded)
        functions = {graph: name for name, graph in loaded.graph.functions.items()}
        copies = [
            Copy(
                results=list(map(label, found.results)),
                inputs={
                    key.node.name: label(skip_identities(t)) for key, t in found.inputs.items()
                },
                function=functions.get(graph),
                overlaps=found.overlaps,
            )
            for graph in loaded.graphs()
            for found in finder.copies(graph)
        ]
    return Matches(copies=copies, closest_miss=None if copies else finder.closest_miss)


def read_pattern(path: Path, op_libraries: Sequence[Path] = ()) -> PatternFile:
    """Any pattern or recipe file, in our format."""
    file = parse_pattern(read_bytes(path), path.name)
    with blaming(path.name):
        return as_ours(file, backend.load_libraries(op_libraries))


def write_recipe(
    pattern: PatternFile,
    replacement: Mapping[str, Any],
    out: Path,
    op_libraries: Sequence[Path] = (),
) -> None:
    """`replacement` has one of the keys `op`, `graph` and `xla`, and may have `range`."""
    with blaming("the recipe"):
        fields = pattern.model_dump(exclude={"op", "graph", "xla", "range"})
        recipe = PatternFile.model_validate(fields | dict(replacement))
        load_recipe(recipe, backend.load_libraries(op_libraries))
    _write(out, render(recipe))


def propose_blocks(
    model: Path, config: Config | None = None, op_libraries: Sequence[Path] = ()
) -> Repeats:
    with _loaded(model, config, op_libraries, None) as loaded:
        repeats = find_repeats(History(loaded))
    shared = [word for path in op_libraries for word in ("--op-library", str(path))]
    if config and config.outputs:
        shared += ["--outputs", ",".join(config.outputs)]
    for number, repeat in enumerate(repeats, 1):
        words = ["opweld", "extract", str(model), *_arguments(repeat.selection), *shared]
        repeat.command = shlex.join([*words, "-o", f"block_{number}.yaml"])
    return Repeats(repeats=repeats)


def _arguments(selection: Selection) -> list[str]:
    words = ["--function", selection.function] if selection.function else []
    words += ["--seed", *selection.seeds]
    return words + (["--barrier", *selection.barriers] if selection.barriers else [])


@contextmanager
def _loaded(
    path: Path, config: Config | None, op_libraries: Sequence[Path], limits: Limits | None
) -> Iterator[Model]:
    with tempfile.TemporaryDirectory(prefix="opweld-") as folder:
        source = locate(path, Path(folder), limits)
        if source.format != "tensorflow":
            raise ConfigError("patterns and recipes apply to TensorFlow models, and this is ONNX")
        yield backend.load(source, config or Config(), Path(folder), op_libraries, limits)


def _write(path: Path, text: str) -> None:
    """Whole or not at all."""
    if path.is_dir():
        raise OutputError(f"{path} is a folder; the output is a file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".opweld-", dir=path.parent) as folder:
            (unfinished := Path(folder, "file")).write_text(text, "utf-8")
            unfinished.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
