"""A pattern or recipe file, ready for use."""

from collections.abc import Collection
from dataclasses import dataclass

from opweld.errors import RecipeError
from opweld.recipes.files import AnyFile
from opweld.recipes.schema import NodeSpec, PatternFile
from opweld.tf.graph.nodes import Node
from opweld.tf.recipes.intel import translate
from opweld.tf.recipes.policy import check_harmless
from opweld.tf.recipes.templates import Template, build_template, pattern_template

_ONE_OP = "opweld/replacement"


@dataclass(frozen=True)
class Recipe:
    """The replacement has the pattern's inputs, in the same order. None stands for XLA."""

    pattern: Template
    replacement: Template | None

    @property
    def new_nodes(self) -> list[Node]:
        nodes = self.replacement.graph.ordered() if self.replacement else []
        return [node for node in nodes if node.dtypes and node.op != "Placeholder"]


def as_ours(file: AnyFile, library_ops: Collection[str]) -> PatternFile:
    return file if isinstance(file, PatternFile) else translate(file, library_ops)


def load_recipe(file: PatternFile, library_ops: Collection[str]) -> Recipe:
    recipe = Recipe(pattern_template(file), _replacement(file))
    for node in recipe.new_nodes:
        check_harmless(node, library_ops)
    if recipe.replacement:
        pairs = zip(recipe.pattern.results, recipe.replacement.results, strict=True)
        for name, (old, new) in zip(file.results, pairs, strict=True):
            if old.dtype != new.dtype:
                raise RecipeError(
                    f"the result {name!r} is {old.dtype.name}, but its replacement {new.dtype.name}"
                )
    return recipe


def _replacement(file: PatternFile) -> Template | None:
    if file.graph:
        nodes, results = file.graph.nodes, file.graph.results
    elif file.op:
        nodes = [NodeSpec(name=_ONE_OP, **file.op.model_dump())]
        results = [f"{_ONE_OP}:{index}" for index in range(len(file.results))]
    else:
        return None
    return build_template(file.inputs, [*file.constants, *nodes], results)
