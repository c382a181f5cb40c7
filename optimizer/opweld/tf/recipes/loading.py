"""A pattern or recipe file, ready for use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opweld.errors import RecipeError
from opweld.passes import Target
from opweld.recipes.files import AnyFile, blaming, parse_recipe, read_bytes
from opweld.recipes.schema import NodeSpec, PatternFile
from opweld.tf.graph.nodes import Node
from opweld.tf.recipes.attributes import dtype_named
from opweld.tf.recipes.intel import translate
from opweld.tf.recipes.policy import check_harmless, is_stock
from opweld.tf.recipes.templates import (
    Template,
    build_template,
    pattern_template,
    with_captured_as_inputs,
)

_ONE_OP = "opweld/replacement"
# For a captured input, whose value only a copy can tell. Numbers stand in as 1.
_STAND_INS: dict[str, Any] = {"bool": True, "string": ""}


@dataclass(frozen=True)
class Recipe:
    file: PatternFile
    pattern: Template
    library_ops: Collection[str]
    _replacements: dict[str, Template] = field(default_factory=dict)

    def replacement(self, captured: Mapping[str, Any]) -> Template:
        """For these values of the captured constants. It has the pattern's inputs, in order."""
        if (key := repr(captured)) not in self._replacements:
            self._replacements[key] = self._checked(self._build(captured))
        return self._replacements[key]

    def new_nodes(self) -> list[Node]:
        """Those of the replacement for the copy that the pattern was cut from. XLA has none."""
        if self.file.xla:
            return []
        values = {e.name: _STAND_INS.get(e.dtype, 1) for e in self.file.inputs}
        values |= {node.name: node.attrs.get("value") for node in self.file.constants}
        return _ops_of(self.replacement(values))

    def _build(self, captured: Mapping[str, Any]) -> Template:
        if self.file.op:
            nodes = [NodeSpec(name=_ONE_OP, **self.file.op.model_dump())]
            results = [f"{_ONE_OP}:{index}" for index in range(len(self.file.results))]
        else:
            assert self.file.graph
            nodes, results = self.file.graph.nodes, self.file.graph.results
        inputs, own = with_captured_as_inputs(self.file)
        specs = [node for node in own if node.op == "Const"]
        for node in nodes:
            values = {key: captured[name] for key, name in node.captures.items()}
            specs.append(node.model_copy(update={"attrs": node.attrs | values}))
        return build_template(inputs, specs, results)

    def _checked(self, replacement: Template) -> Template:
        for node in _ops_of(replacement):
            check_harmless(node, self.library_ops)
        pairs = zip(self.pattern.results, replacement.results, strict=True)
        for name, (old, new) in zip(self.file.results, pairs, strict=True):
            if old.dtype != new.dtype:
                raise RecipeError(
                    f"the result {name!r} is {old.dtype.name}, but its replacement {new.dtype.name}"
                )
        return replacement


def _ops_of(template: Template) -> list[Node]:
    return [node for node in template.graph.ordered() if node.dtypes and node.op != "Placeholder"]


def as_ours(file: AnyFile, library_ops: Collection[str]) -> PatternFile:
    return file if isinstance(file, PatternFile) else translate(file, library_ops)


def load_recipe(
    file: PatternFile, library_ops: Collection[str], target: Target = "native"
) -> Recipe:
    """Refuses all that is wrong with a recipe whatever the model."""
    recipe = Recipe(file, pattern_template(file), library_ops)
    for entry in file.inputs:
        dtype = dtype_named(entry.dtype)
        if entry.name in file.range and not (dtype.is_floating or dtype.is_integer):
            raise RecipeError(f"range: {entry.name} is {dtype.name}, which has no range")
    if target == "portable" and file.xla:
        raise RecipeError("XLA is refused for the portable target: a stock server has it off")
    for node in recipe.new_nodes():
        if target == "portable" and not is_stock(node.op):
            raise RecipeError(f"{node.op} is refused for the portable target: it is not a stock op")
    return recipe


def read_recipe(path: Path, library_ops: Collection[str], target: Target) -> Recipe:
    file = parse_recipe(read_bytes(path), path.name)
    with blaming(path.name):
        return load_recipe(as_ours(file, library_ops), library_ops, target)
