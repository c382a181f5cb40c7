"""Stores embedding tables in fewer bits. See `opweld.plans.tables`.

Gather(table, ids)   =   Cast(Gather(values, ids)) * Gather(scales, ids)
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import tensorflow as tf

from opweld.passes import PassContext
from opweld.plans import tables
from opweld.plans.columns.script import Columns
from opweld.plans.tables import Found, Load, Mark, Marked, Place, Shape, Storage
from opweld.tf.graph.checkpoint import CheckpointWriter
from opweld.tf.graph.fused import add_plan, plan_of
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.marks import mark_of, set_mark
from opweld.tf.graph.nodes import Node, Tensor, ancestors
from opweld.tf.graph.rewriting import Replacement, nodes, rewrite, rule
from opweld.tf.graph.weights import LARGEST_CONSTANT_BYTES, Weight, add_variable, weight_of
from opweld.tf.io.variables import VARIABLE_OPS, final_uses
from opweld.tf.model import Model

_GATHERS = ("Gather", "GatherV2", "ResourceGather")
_BAGS = tuple(
    f"SparseSegment{combiner}{counted}"
    for combiner in ("Sum", "Mean", "SqrtN")
    for counted in ("", "WithNumSegments")
)
_RELAYS = ("Identity", "ReadVariableOp", "DisableCopyOnRead")
_STITCHES = ("DynamicStitch", "ParallelDynamicStitch")


def find(model: Model) -> list[Found]:
    needs = {
        (name, key): set(ancestors([model.graph.sinks[spec.name]]))
        for name, signature in model.signatures.items()
        for key, spec in signature.outputs.items()
    }
    found = []
    for name, shards in _tables(model).items():
        first = shards[0].source.node
        in_body = first.graph is not model.graph
        outputs = frozenset(output for output, used in needs.items() if in_body or first in used)
        shape = sum(shard.shape[0] for shard in shards), *shards[0].shape[1:]
        obstacle = next(filter(None, map(_obstacle, shards)), None)
        found.append(Found(name, shape, [shard.load for shard in shards], outputs, obstacle))
    return found


def mark(model: Model, storages: Mapping[str, Storage]) -> None:
    for name, shards in _tables(model).items():
        for shard in shards if name in storages else ():
            set_mark(shard.source, Mark(storages[name], (name,)))


def store(model: Model, scratch: Path) -> set[str]:
    """Returns the tables that are now narrow. `scratch` must last until the model is saved."""
    model.checkpoints = CheckpointWriter(scratch)
    narrowed = {name for graph in model.graphs() for name in _store(model, graph)}
    model.prune()
    return narrowed


def _weights(graph: Graph) -> list[Weight]:
    weights = (weight_of(node[0]) for node in graph.find("Const", *VARIABLE_OPS))
    return [w for w in weights if w and w.dtype == tf.float32 and tables.is_table(w.shape)]


def _tables(model: Model) -> dict[str, list[Weight]]:
    found: dict[str, list[Weight]] = {}
    for number, graph in enumerate(model.graphs()):
        shards: dict[Node, list[Weight]] = defaultdict(list)
        for weight in _weights(graph):
            ends = [user for user, _ in (*_readers(weight.source), *final_uses(weight.source))]
            if lookups := [user for user in ends if user.op in (*_GATHERS, *_BAGS)]:
                users = (user for lookup in lookups for user, _ in _readers(lookup[0]))
                stitch = next((user for user in users if user.op in _STITCHES), None)
                shards[stitch or weight.source.node].append(weight)
        where = f" in function {number}" if number else ""
        found |= {min(w.source.node.name for w in run) + where: run for run in shards.values()}
    return found


def _relays(tensor: Tensor) -> Iterator[Node]:
    """The node, and those that only hand its value on."""
    yield tensor.node
    for user in tensor.users:
        if user.op in _RELAYS:
            yield from _relays(user[0]) if user.dtypes else [user]


def _readers(tensor: Tensor) -> list[tuple[Node, int]]:
    return [
        (user, position)
        for relay in _relays(tensor)
        for user, positions in relay.readers.get(0, {}).items()
        if user.op not in _RELAYS
        for position in positions
    ]


def _takes_rows(node: Node, position: int) -> bool:
    if position or node.op not in (*_GATHERS, *_BAGS):
        return False
    if "batch_dims" in node.attrs and node.attr("batch_dims"):
        return False
    return node.op != "GatherV2" or node.inputs[2].items == (0,)


def _obstacle(weight: Weight) -> str | None:
    node = weight.source.node
    if node.graph.guards.is_gated(node):
        return "it is inside a loop or a branch"
    others = (user for user, at in _readers(weight.source) if not _takes_rows(user, at))
    return next((f"{user.op} reads it whole" for user in others), None)


def _weight_mark(tensor: Tensor) -> Mark | None:
    return mark_of(weight.source) if (weight := weight_of(tensor)) else None


def _store(model: Model, graph: Graph) -> set[str]:
    marks = {weight: mark for weight in _weights(graph) if (mark := mark_of(weight.source))}
    plans = {node: plan_of(node, Columns) for node in graph.find(Columns.op)}
    wide = {n: tables.float_inputs(p, [*map(_weight_mark, n.inputs)]) for n, p in plans.items()}
    staying: set[str] = set()
    for weight, mark in marks.items():
        set_mark(weight.source, None)
        for user, at in _readers(weight.source):
            if at in wide[user] if user in wide else not _takes_rows(user, at):
                staying.update(mark.tables)
    marked = [
        Marked(w.source, mark, w.shape, w.load, any(u not in plans for u, _ in _readers(w.source)))
        for w, mark in marks.items()
        if staying.isdisjoint(mark.tables)
    ]
    # The driver prunes before it begins, so the new tensors are added at the first place.
    places: dict[Tensor, Place] = {}
    sources = {table.tensor for table in marked}

    @rule(None, nodes(*_GATHERS, *_BAGS, Columns.op))
    def widen(node: Node) -> Replacement | None:
        read = [weight.source if (weight := weight_of(t)) else None for t in node.inputs]
        if sources.isdisjoint(read):
            return None
        if not places:
            places.update(tables.lay_out(marked, partial(_add_tensor, model, graph)))
        own = [places.get(source) if source else None for source in read]
        if node in plans:
            plan, inputs = tables.with_narrow_tables(plans[node], node.inputs, own)
            new = add_plan(graph, plan, inputs, node.outputs)
        else:
            assert own[0]
            new = _look_up(node, own[0]).node
        return Replacement(dict(zip(node.outputs, new.outputs, strict=True)), heir=new)

    rewrite(graph, PassContext(), widen)
    for source in places:
        _release(source)
    return {name for table in marked for name in table.mark.tables}


def _add_tensor(model: Model, graph: Graph, dtype: str, shape: Shape, read: Load) -> Tensor:
    is_large = tables.stored_bytes(shape, dtype) > LARGEST_CONSTANT_BYTES
    named = f"opweld/{'scales' if dtype == 'float32' else f'{dtype}_tables'}"
    if is_large and model.has_checkpoint and graph is model.graph:
        return add_variable(graph, named, tf.as_dtype(dtype), shape, read).source
    return graph.const(read(), tf.as_dtype(dtype), named)


def _look_up(node: Node, place: Place) -> Tensor:
    graph, ids = node.graph, node.inputs[1]

    def gather(source: Tensor) -> Tensor:
        if source.dtype == tf.resource:
            return graph.add("ResourceGather", source, ids, dtype=source.node.attr("dtype"))[0]
        return graph.add("GatherV2", source, ids, 0)[0]

    rows = graph.add("Cast", gather(place.values), DstT=tf.float32)[0]
    if place.scales is not None:
        rows = graph.add("Mul", rows, gather(place.scales))[0]
    if node.op in _GATHERS:
        return rows
    in_order = graph.add("Range", 0, graph.add("Size", ids)[0], 1)[0]
    return graph.add(node.op, rows, in_order, *node.inputs[2:])[0]


def _release(source: Tensor) -> None:
    """An op that only waits for a read of the float32 table would keep all of it."""
    for relay in reversed(list(_relays(source))):
        for user in [user for user in relay.users if relay in user.controls]:
            others = [control for control in user.controls if control is not relay]
            relay.graph.connect(user, controls=others + relay.controls)
