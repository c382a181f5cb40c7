"""Tells whether a request takes a copy outside the range that its recipe states."""

import numpy as np

from opweld.recipes.schema import Range
from opweld.tf.graph.nodes import Tensor
from opweld.tf.recipes.history import is_static
from opweld.tf.recipes.loading import Recipe
from opweld.tf.recipes.matching import Found
from opweld.tf.recipes.trials import bounds

OUTSIDE = "outside the range of a recipe"


def describe(recipe: Recipe) -> str:
    sources = {entry.name: entry.source for entry in recipe.file.inputs}
    return " and ".join(
        f"{name}{f' ({sources[name]})' if sources[name] else ''} {_words(stated)}"
        for name, stated in recipe.file.range.items()
    )


def _words(stated: Range) -> str:
    low, high = stated
    if low is None:
        return "of any size" if high is None else f"up to {high:.9g}"
    return f"from {low:.9g} " + ("up" if high is None else f"to {high:.9g}")


def guard(recipe: Recipe, copy: Found) -> None:
    """Makes the model refuse, with `OUTSIDE`, such a request. That works inside a loop too."""
    result = copy.results[0].node
    graph = result.graph

    def op(name: str, *operands: object) -> Tensor:
        return graph.add(name, *operands)[0]

    for given, actual in copy.inputs.items():
        if (stated := recipe.file.range.get(given.node.name)) and not is_static(actual, {}):
            low, high = bounds(np.dtype(actual.dtype.as_numpy_dtype), stated)
            inside = op(
                "LogicalAnd", op("GreaterEqual", actual, low), op("LessEqual", actual, high)
            )
            all_inside = op("All", op("Reshape", inside, [-1]), 0)
            check = graph.add("Assert", all_inside, [OUTSIDE.encode()])
            graph.connect(result, controls=[*result.controls, check])
