"""Walks back from a block's results to its barriers, and writes down what lies between.

The file's names and order follow the block's structure alone, so one block gives one file.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.errors import RecipeError
from opweld.recipes.schema import MAX_NODES, Extraction, InputSpec, NodeSpec, PatternFile, Port
from opweld.tf.graph.nodes import (
    ARGUMENT,
    FED,
    FLOW_OPS,
    PLACEHOLDERS,
    Node,
    Tensor,
    post_order,
    skip_identities,
)
from opweld.tf.graph.weights import weight_of
from opweld.tf.recipes.attributes import to_plain
from opweld.tf.recipes.history import History
from opweld.tf.recipes.names import is_plumbing

_PATH_ENDS = 6
_Edge = tuple[Node, int]  # A node, and the position among its inputs.


@dataclass(frozen=True)
class Bounds:
    """Results are canonical tensors; barriers and arguments are original ones."""

    history: History
    # Both with the names that the user gave.
    results: Mapping[Tensor, str]
    barriers: Mapping[str, Sequence[Tensor]]
    # Barriers that the block need not reach.
    arguments: Sequence[Tensor] = ()
    barrier_ops: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Input:
    tensor: Tensor
    origin: Tensor
    weight: bool


@dataclass
class Cut:
    pattern: PatternFile
    summary: Extraction
    # The pattern's name for each canonical tensor that is in it, and for each weight's origin.
    references: dict[Tensor, str]


def cut(bounds: Bounds) -> Cut:
    walk = _Walk(bounds)
    entering = walk.inputs()
    inputs = _name_inputs(entering.values())
    writer = _Writer({edge: inputs[entry] for edge, entry in entering.items()})
    for node in walk.nodes:
        writer.add(node)
    gathers = {e: user for (user, at), e in entering.items() if at == 0 and is_plain_gather(user)}
    ports = [_input_port(name, entry, gathers.get(entry)) for entry, name in inputs.items()]
    results = [_port(writer.references[t], label(t), t) for t in bounds.results]
    pattern = PatternFile(
        version=1,
        inputs=[InputSpec(**port.model_dump(exclude={"shape"})) for port in ports],
        nodes=writer.nodes,
        results=[port.name for port in results],
    )
    summary = Extraction(
        inputs=ports,
        results=results,
        ops=dict(Counter(n.op for n in writer.nodes if n.op != "Const").most_common()),
        constants=len(pattern.constants),
        notes=[f"The block does not reach the barrier {name!r}." for name in walk.unreached()],
    )
    by_tensor = {t: name for entry, name in inputs.items() for t in (entry.tensor, entry.origin)}
    return Cut(pattern, summary, writer.references | by_tensor)


def label(tensor: Tensor) -> str:
    """A tensor's name, as `extract` takes it."""
    if len(tensor.node.dtypes) > 1:
        return tensor.name
    if tensor.op == "ReadVariableOp":
        return label(skip_identities(tensor.node.inputs[0]))
    return tensor.node.name.removesuffix("/folded")


class _Walk:
    """Finds the block's ops, operands first, and the edges that enter it."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds, self._history = bounds, bounds.history
        originals = [*(t for ts in bounds.barriers.values() for t in ts), *bounds.arguments]
        self._barred_originals = {tensor.node for tensor in originals}
        self._barred = set(filter(None, map(self._history.current, originals)))
        self._reached_from: dict[Node, Node | None] = {t.node: None for t in bounds.results}
        self._static_edges: list[_Edge] = []
        self._ingredients: set[Node] = set()
        self._inputs: dict[_Edge, _Input] = {}
        for tensor, name in bounds.results.items():
            self._check_seed(tensor, name)
        self.nodes = list(post_order((t.node for t in bounds.results), self._operands))
        self._sort_static_edges()

    def inputs(self) -> dict[_Edge, _Input]:
        edges = ((node, at) for node in self.nodes for at in range(len(node.inputs)))
        return {edge: self._inputs[edge] for edge in edges if edge in self._inputs}

    def unreached(self) -> list[str]:
        reached = {entry.tensor for entry in self._inputs.values()}
        return [
            name
            for name, tensors in self._bounds.barriers.items()
            if not any(
                t.node in self._ingredients or self._history.current(t) in reached for t in tensors
            )
        ]

    def _check_seed(self, tensor: Tensor, name: str) -> None:
        if tensor.op in ("Const", "ReadVariableOp") or weight_of(tensor):
            raise RecipeError(f"the seed {name!r} is a weight or a constant, or folds into one")
        if tensor in self._barred or tensor.op in (ARGUMENT, FED, *PLACEHOLDERS):
            raise RecipeError(
                f"the seed {name!r} computes nothing: it is the input {label(tensor)!r} unchanged"
            )

    def _operands(self, node: Node) -> Iterator[Node]:
        self._check_inner(node)
        for position, operand in enumerate(map(skip_identities, node.inputs)):
            if self._history.is_static(operand):
                self._static_edges.append((node, position))
            elif self._stops(operand, node, position):
                self._inputs[node, position] = _Input(operand, operand, weight=False)
            else:
                self._reached_from.setdefault(operand.node, node)
                yield operand.node

    def _stops(self, operand: Tensor, user: Node, position: int) -> bool:
        if operand in self._bounds.results:
            return False
        by_op = self._has_barrier_op(self._history.passed_through(user, position))
        return by_op or operand in self._barred or operand.op == ARGUMENT

    def _has_barrier_op(self, nodes: Sequence[Node]) -> bool:
        seen = (node for node in nodes if not is_plumbing(node.name))
        ops = {op for node in seen for op in (node.op, self._history.original_op(node))}
        return not ops.isdisjoint(self._bounds.barrier_ops)

    def _check_inner(self, node: Node) -> None:
        if node.op in PLACEHOLDERS or node.op == FED:
            problem = f"reaches the graph input {node.name!r} with no barrier"
        elif node.op in FLOW_OPS or node.function_names:
            problem = f"reaches the {node.op} {node.name!r}, and a pattern holds no control flow"
        elif len(self._reached_from) > MAX_NODES:
            problem = f"has more than {MAX_NODES:,} nodes"
        else:
            return
        path = [node.name]
        while user := self._reached_from[node]:
            path.append((node := user).name)
        if len(path) > 2 * _PATH_ENDS + 1:
            path[_PATH_ENDS:-_PATH_ENDS] = [f"({len(path) - 2 * _PATH_ENDS} more)"]
        shown = "\n  <- ".join(reversed(path))
        raise RecipeError(f"the block {problem}. Put a barrier on this path:\n  {shown}")

    def _sort_static_edges(self) -> None:
        """Each is a weight, a constant that a barrier makes an input, or the pattern's own."""
        history = self._history
        ingredients = {edge: history.ingredients(*edge) for edge in self._static_edges}
        self._ingredients.update(*ingredients.values())
        # The named constant may have fed a twin of the block, which was merged into this one.
        named = (t for tensors in self._bounds.barriers.values() for t in tensors)
        merged = {history.current(t) for t in named if t.node not in self._ingredients}
        for (user, position), nodes in ingredients.items():
            tensor, weight = (
                skip_identities(user.inputs[position]),
                history.is_weight(user, position),
            )
            barred = not self._barred_originals.isdisjoint(nodes) or self._has_barrier_op(nodes)
            if weight or barred or tensor in merged:
                self._inputs[user, position] = _Input(
                    tensor, history.origin(user, position), weight
                )


def _name_inputs(entries: Iterable[_Input]) -> dict[_Input, str]:
    """Barriers, then weights, each in the order of their first use."""
    counts: Counter[str] = Counter()
    ordered = sorted(dict.fromkeys(entries), key=lambda entry: entry.weight)
    return {entry: _numbered("weight" if entry.weight else "input", counts) for entry in ordered}


def _numbered(stem: str, counts: Counter[str]) -> str:
    counts[stem] += 1
    return f"{stem}_{counts[stem] - 1}"


def _port(name: str, source: str, tensor: Tensor) -> Port:
    shape = None if tensor.shape is None else list(tensor.shape)
    return Port(name=name, source=source, dtype=tensor.dtype.name, shape=shape)


def _input_port(name: str, entry: _Input, gather: Node | None) -> Port:
    port = _port(name, label(entry.origin), entry.tensor)
    port.weight = entry.weight
    if gather:
        table = weight_of(entry.tensor)
        port.dtype, port.shape = gather.dtypes[0].name, list(table.shape) if table else None
    return port


def is_plain_gather(node: Node) -> bool:
    """A gather from a large variable, which a smaller export spells as `GatherV2`."""
    return node.op == "ResourceGather" and not node.attr("batch_dims")


class _Writer:
    def __init__(self, inputs: Mapping[_Edge, str]) -> None:
        self.nodes: list[NodeSpec] = []
        self.references: dict[Tensor, str] = {}
        self._inputs = inputs
        self._constants: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, node: Node) -> None:
        inputs = [self._reference(node, position) for position in range(len(node.inputs))]
        if is_plain_gather(node):
            axis = self._constant({"dtype": "int32", "value": 0})
            name = self._append("GatherV2", [*inputs, axis], {})
        else:
            name = self._append(node.op, inputs, to_plain(node.op, node.attrs))
        for tensor in node.outputs:
            self.references[tensor] = f"{name}:{tensor.index}" if node.dtypes[1:] else name

    def _reference(self, user: Node, position: int) -> str:
        if (user, position) in self._inputs:
            return self._inputs[user, position]
        tensor = skip_identities(user.inputs[position])
        if tensor not in self.references:
            try:
                self.references[tensor] = self._constant(to_plain("Const", tensor.node.attrs))
            except RecipeError as error:
                raise RecipeError(f"{label(tensor)!r}: {error}") from None
        return self.references[tensor]

    def _constant(self, attrs: dict[str, Any]) -> str:
        if (key := repr(attrs)) not in self._constants:
            self._constants[key] = self._append("Const", [], attrs)
        return self._constants[key]

    def _append(self, op: str, inputs: list[str], attrs: dict[str, Any]) -> str:
        stem = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|\W", "_", re.sub(r"V\d$", "", op)).lower().strip("_")
        name = _numbered(stem, self._counts)
        self.nodes.append(NodeSpec(name=name, op=op, inputs=inputs, attrs=attrs))
        return name
