"""Reads and writes pattern and recipe files: YAML with one node a line."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from opweld.config_files import parse_document
from opweld.errors import RecipeError
from opweld.recipes.intel import IntelFile, parse_intel
from opweld.recipes.schema import MAX_NODES, GraphSpec, PatternFile
from opweld.strict import explain

MAX_FILE_BYTES = 1 << 20
_MAX_VALUES = 300_000
_LONGEST_MESSAGE = 1000
_HEADER = "# An opweld {}. Matching compares ops, attributes and constants, never names.\n"
_REPLACEMENT_KEY = re.compile(rb'^[ \t"]*(op|graph|xla)"? *:', re.MULTILINE)

AnyFile = PatternFile | IntelFile


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turns what is wrong with a file's content into an error that names the file."""
    try:
        yield
    except (ValueError, RecipeError) as error:
        problem = explain(error) if isinstance(error, ValidationError) else str(error)
        raise RecipeError(f"{name}: {problem[:_LONGEST_MESSAGE]}") from None


def read_bytes(path: Path) -> bytes:
    """Enough of the file to tell whether it is past the limit."""
    try:
        with path.open("rb") as stream:
            return stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"cannot read {path}: {error.strerror}") from None


def parse_pattern(data: bytes, name: str = "the pattern") -> AnyFile:
    """A pattern or a recipe, ours or Intel's. Ops are checked only once TensorFlow is loaded."""
    with blaming(name):
        _check_size(data)
        if (intel := parse_intel(data)) is None:
            return PatternFile.model_validate(_parse_mapping(data))
        if len(intel.seeds) + len(intel.internal_nodes) > MAX_NODES:
            raise RecipeError(f"it has more than {MAX_NODES:,} nodes")
        return intel


def parse_recipe(data: bytes, name: str = "the recipe") -> AnyFile:
    file = parse_pattern(data, name)
    if not file.is_recipe:
        raise RecipeError(f"{name} is a pattern with no replacement; add one with `opweld recipe`")
    return file


def holds_recipe(path: Path) -> bool:
    """Also true of a recipe with a mistake in it, which is still somebody's work."""
    data = read_bytes(path) if path.is_file() else b""
    try:
        return parse_pattern(data).is_recipe
    except RecipeError:
        return bool(_REPLACEMENT_KEY.search(data))


def parse_graph(data: bytes, name: str, pattern: PatternFile) -> GraphSpec:
    """A replacement: `nodes` and `results`, or another pattern with as many inputs."""
    with blaming(name):
        fields = _parse_mapping(data)
        if "inputs" not in fields:
            return GraphSpec.model_validate(fields)
        other = PatternFile.model_validate(fields)
        if (given := len(other.inputs)) != (wanted := len(pattern.inputs)):
            raise RecipeError(f"it has {given} inputs, and the pattern {wanted}")
        names = {a.name: b.name for a, b in zip(other.inputs, pattern.inputs, strict=True)}
        nodes = [
            node.model_copy(update={"inputs": [names.get(n, n) for n in node.inputs]})
            for node in other.nodes
        ]
        return GraphSpec(nodes=nodes, results=other.results)


def _parse_mapping(data: bytes) -> dict[Any, Any]:
    _check_size(data)
    try:
        document = parse_document(data, _MAX_VALUES)
    except ValueError as error:
        raise RecipeError(f"it is neither valid YAML nor a model_modifier file: {error}") from None
    if not isinstance(document, dict):
        raise RecipeError("expected keys with values, such as `nodes:` and `results:`")
    return document


def render(file: PatternFile) -> str:
    fields = file.model_dump(exclude_defaults=True)
    text = _HEADER.format("recipe" if file.is_recipe else "pattern") + "".join(_lines(fields))
    # Never write what could not be read back.
    parse_pattern(text.encode(), "the recipe" if file.is_recipe else "the pattern")
    return text


def _check_size(data: bytes) -> None:
    if len(data) > MAX_FILE_BYTES:
        raise RecipeError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")


def _lines(fields: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in fields.items():
        if key == "graph":
            yield "graph:\n"
            yield from _lines(value, "  ")
        elif key in ("inputs", "nodes") and value:
            yield f"{indent}{key}:\n"
            yield from (f"{indent}- {_inline({'name': e['name']} | e)}\n" for e in value)
        else:
            yield f"{indent}{key}: {_inline(value)}\n"


def _inline(value: Any) -> str:
    text = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, width=math.inf, sort_keys=False
    )
    return text.strip()[1:-1]


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Quoted unless it is a plain word, so that "1e-4" or a line break comes back as it was.
        plain = text.isidentifier() and text.isascii()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)
