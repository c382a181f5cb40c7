"""Shows a TensorFlow graph to `sharing.sides`."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import cached_property

from opweld.sharing.sides import Operation, Sides, Work
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.loops import WHILES, Loop, loops_of
from opweld.tf.graph.nodes import FED, PLACEHOLDERS, SIZE_OPS, Node, Tensor, ancestors, post_order
from opweld.tf.graph.rewriting import MissError
from opweld.tf.model import Model
from opweld.tf.passes.ranking.meanings import meaning_of, recurrent_inputs
from opweld.tf.passes.ranking.spreads import Kind, Spread, spread_at
from opweld.tf.passes.recurrent.recurrence import read_layers


@dataclass(frozen=True)
class Group:
    """Spreads that share an index, which is made from all their sources."""

    kind: Kind
    key: Hashable
    # So that no signature comes to need another's inputs, and no source the index itself.
    signatures: frozenset[str]
    upstream: frozenset["Group"] = frozenset()


class Survey:
    """The user's side of the main graph. It does not follow later edits."""

    def __init__(self, model: Model, repeated: Collection[Tensor] = ()) -> None:
        """`repeated` are inputs whose rows the client repeats."""
        self.sides = Sides(lambda tensor: tensor.dims)
        self.spreads: dict[Tensor, Spread] = {}
        # Ops that read the user's side, and nothing else, but work across its rows.
        self.across: list[Node] = []
        self._model, self._graph = model, model.graph
        # Nodes that depend on the request at all, and on more than its shapes.
        self._requested: set[Node] = set()
        self._valued: set[Node] = set()
        self._upstream: dict[Node, frozenset[Group]] = {}
        for tensor in repeated:
            self._start(Spread(Kind.IN_REQUEST, None, tensor, tensor))
        for node in self._graph.ordered():
            self._visit(node)

    @cached_property
    def groups(self) -> dict[Group, list[Spread]]:
        found = defaultdict(list)
        for tensor, spread in self.spreads.items():
            found[self.sides.of[tensor].group].append(spread)
        return found

    def spreads_batch(self, group: Group) -> bool:
        """False for copies within each example, such as those of a query along its history."""
        return any(map(leads, self.groups[group]))

    def _visit(self, node: Node) -> None:
        is_input = node.op in PLACEHOLDERS or node.op == FED
        if is_input or not self._requested.isdisjoint(t.node for t in node.inputs):
            self._requested.add(node)
        reads_values = node.op not in SIZE_OPS and any(t.node in self._valued for t in node.inputs)
        if is_input or reads_values:
            self._valued.add(node)
        if node in self._requested and not is_input and not self._graph.guards.is_gated(node):
            self._place(node)
        own = {self.sides.of[t].group for t in node.outputs if t in self.spreads}
        inherited = (self._upstream.get(operand, ()) for operand in node.operands)
        self._upstream[node] = frozenset(own.union(*inherited))

    def _place(self, node: Node) -> None:
        reads_side = any(tensor in self.sides.of for tensor in node.inputs)
        if node.op in WHILES:
            return self._follow_loop(node)
        if reads_side and is_pure(node) and self._follow(node):
            return None
        spread = spread_at(node) if node.inputs[0].node in self._valued else None
        # Such a concat is for `dense` to see through, except in a ranking model.
        if spread and (node.op != "ConcatV2" or any(map(leads, self.spreads.values()))):
            self._start(spread)
        elif self.spreads and node.op in ("BroadcastTo", "Fill", "Tile"):
            self._follow_broadcast(node)
        return None

    def _follow(self, node: Node) -> bool:
        if node.op == "Reshape":
            return self.sides.reshape(node, node.inputs[0], node[0])
        if node.op == "BroadcastTo":
            return self._follow_broadcast(node)
        if not (operation := meaning_of(node)):
            return False
        if self.sides.follow(operation):
            return True
        spreads = [
            self.spreads[s]
            for t in node.inputs
            if t in self.sides.of
            for s in self.sides.of[t].starts
        ]
        is_users = all(t in self.sides.of or t.node not in self._valued for t in node.inputs)
        if (
            is_users
            and len({self.sides.of[s.result].group for s in spreads}) == 1
            and leads(spreads[0])
        ):
            self.across.append(node)
        return False

    def _follow_broadcast(self, node: Node) -> bool:
        x = node.inputs[node.op == "Fill"]
        if x.dims is None or node[0].dims is None or len(x.dims) > len(node[0].dims):
            return False
        pairs = zip(x.dims, node[0].dims, strict=False)
        if node.op == "Tile" and any(given not in (1, wanted) for given, wanted in pairs):
            return False
        return self.sides.broadcast(node, x, node[0])

    def _follow_loop(self, node: Node) -> None:
        """A loop treats rows alone if it is a recurrent layer. It moves with all that it reads."""
        if not self.spreads or not (loop := self._loops.get(node)):
            return
        feeding = list(post_order([node], self._operands_beside_side))
        read = {t for each in feeding for t in each.inputs if t in self.sides.of}
        if len({self.sides.of[tensor].group for tensor in read}) != 1:
            return
        if not all(is_pure(each) for each in feeding[:-1]):
            return
        try:
            layers, outputs = read_layers(loop)
        except (MissError, RecursionError):
            return
        inputs = [pair for layer in layers for pair in recurrent_inputs(layer.plan)]
        finals = [t for layer in layers for state in layer.states for t in state.finals]
        results = [(final, "bf") for final in finals]
        results += [(stack[0], "tbf") for stack in (outputs.stacks if outputs else ())]
        if all(tensor.rank == len(labels) for tensor, labels in [*inputs, *results]):
            self.sides.follow(Operation(node, inputs, results, Work.PRODUCT, may_fail=True))

    def _operands_beside_side(self, node: Node) -> list[Node]:
        operands = (tensor for tensor in node.inputs if tensor not in self.sides.of)
        return [tensor.node for tensor in operands if tensor.node in self._requested]

    def _start(self, spread: Spread) -> None:
        upstream = self._upstream.get(spread.source.node, frozenset())
        group = Group(spread.kind, spread.key, self._signatures[spread.result.node], upstream)
        self.spreads[spread.result] = spread
        self.sides.start(spread.result, group, spread.axis, spread.factor)

    @cached_property
    def _loops(self) -> dict[Node, Loop]:
        return {loop.nodes[0]: loop for loop in loops_of(self._graph)}

    @cached_property
    def _signatures(self) -> dict[Node, frozenset[str]]:
        wanted: dict[Node, frozenset[str]] = defaultdict(frozenset)
        for name, signature in self._model.signatures.items():
            for node in ancestors(self._graph.sinks[s.name] for s in signature.outputs.values()):
                wanted[node] |= {name}
        return wanted


def leads(spread: Spread) -> bool:
    """Whether it spreads along the batch, rather than within each example."""
    return all(isinstance(size, int) for size in (spread.result.dims or ())[: spread.axis])
