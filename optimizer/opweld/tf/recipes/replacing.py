"""The pass that applies users' recipes, in the order given. `verifying` checks them first."""

import numpy as np

from opweld.errors import RecipeError
from opweld.passes import PassContext
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor, post_order, skip_identities
from opweld.tf.graph.outline import copy_nodes, outline
from opweld.tf.graph.patterns import equals
from opweld.tf.graph.rewriting import MissError, Replacement, Rule, need, rewrite
from opweld.tf.graph.weights import weight_of
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.as_served import settle
from opweld.tf.passes.cleanup.canonicalize import simplify
from opweld.tf.recipes.loading import Recipe, read_recipe
from opweld.tf.recipes.matching import Finder, Found


def run(model: Model, context: PassContext) -> None:
    known = {node for graph in model.graphs() for node in graph.nodes.values()}
    for path in context.recipes:
        apply(read_recipe(path, model.library_ops, context.target), path.name, model, context)
    if settle(model, PassContext(), leaves=lambda tensor: tensor.node not in known):
        simplify(model, PassContext())


def apply(recipe: Recipe, name: str, model: Model, context: PassContext) -> None:
    def replaced(copy: Found) -> Replacement:
        try:
            return Replacement(dict(zip(copy.results, build(recipe, copy), strict=True)))
        except (MissError, RecipeError) as obstacle:
            raise MissError(f"{name} left a copy alone: {obstacle}") from None

    finder = Finder(recipe.pattern, model)
    copies = copies_by_graph(finder, model)
    what = f"copies {'compiled with XLA' if recipe.file.xla else 'replaced'}"
    rule = Rule(what, copies.__getitem__, replaced)
    done = sum(rewrite(graph, context, rule) for graph in copies)
    context.note(f"{name}: {done} of {sum(map(len, copies.values()))} {what}.")
    if not any(copies.values()):
        miss = finder.closest_miss
        context.missed(miss.node or "the model", f"{name} has no copy: {miss.difference}")
    model.prune()


def copies_by_graph(finder: Finder, model: Model) -> dict[Graph, list[Found]]:
    return {
        graph: [copy for copy in finder.copies(graph) if not copy.overlaps]
        for graph in model.uncompiled_graphs()
    }


def build(recipe: Recipe, copy: Found) -> list[Tensor]:
    """Adds the replacement beside a copy, or raises why that copy must stay."""
    if stateful := next((node for node in copy.nodes if not is_pure(node)), None):
        raise MissError(f"its {stateful.op} is random, or touches state that can change")
    need(not _feeds_itself(copy), "an input depends on one of its results")
    named = f"{copy.results[0].node.name}/recipe"
    if recipe.file.xla:
        return outline(_boundary(copy), copy.results, named)
    return _instantiate(recipe, copy, named)


def _feeds_itself(copy: Found) -> bool:
    """Only an input that some result does without can come after a result."""
    if len(copy.results) == 1:
        return False
    inside = set(copy.nodes)
    suspects = set(_boundary(copy)) | set(copy.inputs.values())
    shared = set.intersection(*(_read_by(result, inside) for result in copy.results))
    upstream = post_order(tensor.node for tensor in suspects - shared)
    return not {result.node for result in copy.results}.isdisjoint(upstream)


def _read_by(result: Tensor, inside: set[Node]) -> set[Tensor]:
    nodes = post_order(
        [result.node], lambda node: [t.node for t in node.inputs if t.node in inside]
    )
    return {tensor for node in nodes for tensor in node.inputs if tensor.node not in inside}


def _boundary(copy: Found) -> list[Tensor]:
    """What its nodes read from outside, but for the pattern's constants."""
    inside, inputs = set(copy.nodes), set(copy.inputs.values())
    return [
        tensor
        for node in copy.nodes
        for tensor in node.inputs
        if (source := skip_identities(tensor)).node not in inside
        and (source.op != "Const" or tensor in inputs)
    ]


def _instantiate(recipe: Recipe, copy: Found, named: str) -> list[Tensor]:
    def bound(given: Tensor) -> Tensor:
        need(given in copy.inputs, f"its {given.node.name} has been folded away")
        return copy.inputs[given]

    graph, pattern = copy.results[0].node.graph, recipe.pattern
    values = {t.node.name: np.asarray(bound(t).value).tolist() for t in pattern.captured}
    replacement = recipe.replacement(values)
    twins = {
        needed: _as_value(graph, bound(given), needed, copy.results[0])
        for needed, given in zip(replacement.inputs, pattern.inputs, strict=True)
        if needed.users
    }
    results = copy_nodes(graph, twins, replacement.results, f"{named}/")
    given = set(copy.inputs.values())
    in_loop = next((t for t in _boundary(copy) if graph.guards.in_loop(t.node)), None)
    for node in dict.fromkeys(t.node for t in twins.values() if t not in given):
        if node.op == "GatherV2":
            _gather_in_place(graph, node)
        elif in_loop and not node.inputs:
            # A constant joins a TensorFlow 1 loop through a control edge.
            graph.connect(node, controls=[graph.add("Identity", in_loop)])
    return results


def _as_value(graph: Graph, actual: Tensor, wanted: Tensor, result: Tensor) -> Tensor:
    """An input may have matched a large variable's handle, or a constant outside the loop."""
    if actual.dtype != wanted.dtype:
        return graph.add("ReadVariableOp", actual, dtype=wanted.dtype)[0]
    if actual.op == "Const" and (
        actual.node.graph is not graph or graph.guards.in_loop(result.node)
    ):
        return graph.insert("Const", [], actual.node.attrs, actual.node.name)[0]
    return actual


def _gather_in_place(graph: Graph, node: Node) -> None:
    """Reading a whole table to gather from it may copy it on every request."""
    table, indices, axis = node.inputs
    by_rows = axis.op == "Const" and equals(axis.value, 0) and not node.attr("batch_dims")
    if by_rows and table.op == "ReadVariableOp" and weight_of(table):
        attrs = {"dtype": node.attrs["Tparams"], "Tindices": node.attrs["Tindices"]}
        graph.respell(node, "ResourceGather", attrs)
        graph.connect(node, [table.node.inputs[0], indices])
