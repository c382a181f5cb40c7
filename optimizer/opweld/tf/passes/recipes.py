"""Applies users' recipes, in the order given. Verification decides whether they were right."""

from opweld.errors import RecipeError
from opweld.passes import PassContext, Target
from opweld.recipes.files import blaming, parse_recipe, read_bytes
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor, post_order
from opweld.tf.graph.outline import copy_nodes, outline
from opweld.tf.graph.patterns import equals, skip_identities
from opweld.tf.graph.weights import weight_of
from opweld.tf.model import Model
from opweld.tf.passes.compiled import uncompiled_graphs
from opweld.tf.recipes.cutting import label
from opweld.tf.recipes.loading import Recipe, as_ours, load_recipe
from opweld.tf.recipes.matching import Finder, Found
from opweld.tf.recipes.policy import is_stock
from opweld.tf.recipes.templates import Template


def run(model: Model, context: PassContext) -> None:
    for path in context.recipes:
        file = parse_recipe(read_bytes(path), path.name)
        with blaming(path.name):
            recipe = load_recipe(as_ours(file, model.library_ops), model.library_ops)
            _check_target(recipe, context.target)
        _apply(recipe, path.name, model, context)
        model.prune()


def _check_target(recipe: Recipe, target: Target) -> None:
    if target != "portable":
        return
    if recipe.replacement is None:
        raise RecipeError("XLA is refused for the portable target: a stock server has it off")
    for node in recipe.new_nodes:
        if not is_stock(node.op):
            raise RecipeError(f"{node.op} is refused for the portable target: it is not a stock op")


def _apply(recipe: Recipe, name: str, model: Model, context: PassContext) -> None:
    finder = Finder(recipe.pattern)
    graphs = uncompiled_graphs(model)
    copies = [copy for graph in graphs for copy in finder.copies(graph) if not copy.overlaps]
    successors: dict[Tensor, Tensor] = {}
    replaced = 0
    for copy in copies:
        copy.inputs = {key: successors.get(tensor, tensor) for key, tensor in copy.inputs.items()}
        if obstacle := _obstacle(recipe, copy):
            context.missed(label(copy.results[0]), f"{name} left a copy alone: {obstacle}")
            continue
        for old, new in zip(copy.results, _build(recipe, copy), strict=True):
            old.node.graph.replace(old, new)
            successors[old] = new
        replaced += 1
    what = "compiled with XLA" if recipe.replacement is None else "replaced"
    context.rewrote(f"copies {what}", replaced)
    context.note(f"{name}: {replaced} of {len(copies)} copies {what}.")
    if not copies:
        miss = finder.closest_miss
        context.missed(miss.node or "the model", f"{name} has no copy: {miss.difference}")


def _obstacle(recipe: Recipe, copy: Found) -> str | None:
    if stateful := next((node for node in copy.nodes if not is_pure(node)), None):
        return f"its {stateful.op} is random, or touches state that can change"
    if recipe.replacement:
        for needed, given in zip(recipe.replacement.inputs, recipe.pattern.inputs, strict=True):
            if needed.users and given not in copy.inputs:
                return f"its {given.node.name} has been folded away"
    if _feeds_itself(copy):
        return "an input depends on one of its results"
    return None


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


def _build(recipe: Recipe, copy: Found) -> list[Tensor]:
    named = f"{copy.results[0].node.name}/recipe"
    if recipe.replacement is None:
        return outline(_boundary(copy), copy.results, named)
    return _instantiate(recipe.replacement, recipe.pattern, copy, named)


def _instantiate(replacement: Template, pattern: Template, copy: Found, named: str) -> list[Tensor]:
    graph = copy.results[0].node.graph
    twins = {
        needed: _as_value(graph, copy.inputs[given], needed)
        for needed, given in zip(replacement.inputs, pattern.inputs, strict=True)
        if needed.users
    }
    results = copy_nodes(graph, twins, replacement.results, f"{named}/")
    added = dict.fromkeys(t.node for old, t in twins.items() if old.op != "Placeholder")
    in_loop = next((t for t in copy.inputs.values() if graph.guards.in_loop(t.node)), None)
    for node in added:
        if node.op == "GatherV2":
            _gather_in_place(graph, node)
        elif in_loop and not node.inputs:
            # A constant joins a TensorFlow 1 loop through a control edge.
            graph.connect(node, controls=[graph.add("Identity", in_loop)])
    return results


def _as_value(graph: Graph, actual: Tensor, wanted: Tensor) -> Tensor:
    """A table may have matched a large variable's handle."""
    if actual.dtype == wanted.dtype:
        return actual
    return graph.add("ReadVariableOp", actual, dtype=wanted.dtype)[0]


def _gather_in_place(graph: Graph, node: Node) -> None:
    """Reading a whole table to gather from it may copy it on every request."""
    table, indices, axis = node.inputs
    by_rows = axis.op == "Const" and equals(axis.value, 0) and not node.attr("batch_dims")
    if by_rows and table.op == "ReadVariableOp" and weight_of(table):
        attrs = {"dtype": node.attrs["Tparams"], "Tindices": node.attrs["Tindices"]}
        graph.respell(node, "ResourceGather", attrs)
        graph.connect(node, [table.node.inputs[0], indices])
