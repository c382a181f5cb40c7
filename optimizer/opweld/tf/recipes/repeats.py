"""Proposes blocks that a graph has several copies of.

Nodes with one op type form a group, and all of them grow backwards in step for as long as they
agree. Where they differ, those that still agree form a new group. Each block is then trimmed to
where it has the fewest inputs, which is where people would draw its edge.
"""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from opweld.errors import LimitError, RecipeError
from opweld.recipes.schema import MAX_NODES, PatternFile, Repeat, Selection
from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.nodes import Node, Tensor, ancestors, post_order, skip_identities
from opweld.tf.model import Model
from opweld.tf.recipes.cutting import Bounds, Cut, cut, label
from opweld.tf.recipes.history import History
from opweld.tf.recipes.matching import Finder
from opweld.tf.recipes.templates import pattern_template

_FEWEST_OPS = 3
_MOST_PROPOSALS = 10
# In nodes compared. The largest groups go first, so what is cut off matters least.
_BUDGET = 1_000_000

_Slot = tuple[Node, ...]  # The same place in each copy.


@dataclass(frozen=True)
class _Block:
    slots: Sequence[_Slot]  # The first holds the results.
    depth: int

    @property
    def count(self) -> int:
        return len(self.slots[0])

    @property
    def nodes(self) -> set[Node]:
        return {node for slot in self.slots for node in slot}


def find_repeats(history: History) -> list[Repeat]:
    """Those that cover the most nodes come first."""
    blocks = [block for nodes in _regions(history.model) for block in _Miner(history, nodes).run()]
    repeats: dict[str, Repeat] = {}
    for block in _distinct(blocks):
        with suppress(RecipeError, LimitError):
            selection, found = _cut(history, block)
            if (key := repr(found.pattern.nodes)) not in repeats:
                count = _count(history.model, found.pattern)
                repeats[key] = Repeat(count=count, ops=found.summary.ops, selection=selection)
        if len(repeats) == _MOST_PROPOSALS:
            break
    return [repeat for repeat in repeats.values() if repeat.count > 1]


def _regions(model: Model) -> Iterator[list[Node]]:
    """Each signature by itself, since two often hold the same model. Then each function."""
    for signature in model.signatures.values():
        sinks = [model.graph.sinks[spec.name] for _, spec in sorted(signature.outputs.items())]
        yield list(post_order(ancestors(sinks)))
    yield from (graph.ordered() for graph in model.graphs()[1:])


def _distinct(blocks: list[_Block]) -> Iterator[_Block]:
    """Leaves out a block that is mostly part of a larger one, unless it has more copies."""
    chosen: list[tuple[int, set[Node]]] = []
    for block in sorted(blocks, key=lambda block: (-len(block.nodes), -block.depth)):
        nodes = block.nodes
        covered = set().union(*(nodes & other for count, other in chosen if count >= block.count))
        if 2 * len(covered) < len(nodes):
            chosen.append((block.count, nodes))
            yield block


def _cut(history: History, block: _Block) -> tuple[Selection, Cut]:
    inside = dict.fromkeys(slot[0] for slot in block.slots)
    operands = dict.fromkeys(skip_identities(t) for node in inside for t in node.inputs)
    barriers = {label(t): [t] for t in operands if not (t.node in inside or history.is_static(t))}
    result = next(tensor for tensor in block.slots[0][0].outputs if tensor.users)
    graph = result.node.graph
    function = next((name for name, body in graph.functions.items() if body is graph), None)
    selection = Selection(seeds=[label(result)], barriers=list(barriers), function=function)
    return selection, cut(Bounds(history, {result: label(result)}, barriers))


def _count(model: Model, pattern: PatternFile) -> int:
    finder = Finder(pattern_template(pattern), model)
    return sum(not copy.overlaps for graph in model.graphs() for copy in finder.copies(graph))


class _Miner:
    def __init__(self, history: History, nodes: Sequence[Node]) -> None:
        self._history = history
        self._depths: dict[Node, int] = {}
        self._kinds: dict[Node, int] = {}
        self._operands: dict[Node, list[Node]] = {}
        self._work = 0
        self._meaning = cache(_meaning)
        numbers: dict[Hashable, int] = {}
        for node in nodes:
            if node.dtypes and node.op != "Identity" and not history.is_static(node[0]):
                sources = list(map(skip_identities, node.inputs))
                operands = self._operands[node] = [
                    t.node for t in sources if t.node in self._depths
                ]
                self._depths[node] = 1 + max((self._depths[n] for n in operands), default=0)
                if is_pure(node) and not node.function_names:
                    kind = self._kind(node, sources)
                    self._kinds[node] = numbers.setdefault(kind, len(numbers))

    def run(self) -> Iterator[_Block]:
        groups: dict[int, list[Node]] = defaultdict(list)
        for node, kind in self._kinds.items():
            if any(tensor.users for tensor in node.outputs):
                groups[kind].append(node)
        # Last first: the first copy is the likeliest to sit in other surroundings.
        slots = (tuple(reversed(group)) for group in groups.values() if len(group) > 1)
        pending = deque(sorted(slots, key=len, reverse=True))
        seen = set(pending)
        while pending and self._work < _BUDGET:
            subgroups: list[_Slot] = []
            roots = pending.popleft()
            if grown := self._grow(roots, subgroups):
                yield _Block(grown, self._depths[roots[0]])
            pending += [group for group in dict.fromkeys(subgroups) if group not in seen]
            seen.update(subgroups)

    def _kind(self, node: Node, sources: list[Tensor]) -> Hashable:
        """All that a pattern would compare, short of what computes the operands."""
        operands: list[Hashable] = []
        for position, source in enumerate(sources):
            if not self._history.is_static(source):
                operands.append(source.index)
            elif self._history.is_weight(node, position):
                operands.append("weight")
            else:
                operands.append(self._meaning(source.node))
        return _meaning(node), tuple(operands)

    def _grow(self, roots: _Slot, subgroups: list[_Slot]) -> list[_Slot]:
        """Takes the deepest operand next, so that a node joins after all of its users."""
        slots, numbers = [roots], [{root: 0} for root in roots]
        frontier, stopped = [(0, 0)], 0
        taken: list[_Slot] = []
        owned: set[Node] = set()
        best = (len(self._depths), 0)  # The fewest inputs, and the longest block with that many.
        while frontier and len(taken) < MAX_NODES // 2:
            slot = slots[heapq.heappop(frontier)[1]]
            groups = self._agreeing(roots, slot, numbers, owned)
            if groups != [roots]:
                subgroups += [group for group in groups if len(group) > 1]
                stopped += 1
                continue
            taken.append(slot)
            owned.update(slot)
            for operands in zip(*(self._operands[node] for node in slot), strict=True):
                if operands[0] not in numbers[0]:
                    for known, operand in zip(numbers, operands, strict=True):
                        known[operand] = len(slots)
                    # What all copies share, such as a mask, is an input that costs nothing.
                    if len(set(operands)) > 1:
                        heapq.heappush(frontier, (-self._depths[operands[0]], len(slots)))
                    slots.append(operands)
            if len(taken) >= _FEWEST_OPS and (inputs := max(stopped + len(frontier), 1)) <= best[0]:
                best = (inputs, len(taken))
        return taken[: best[1]]

    def _agreeing(
        self, roots: _Slot, slot: _Slot, numbers: list[dict[Node, int]], owned: set[Node]
    ) -> list[_Slot]:
        """The copies, grouped by what they have in this slot. No node goes to two of them."""
        self._work += len(slot)
        uses = Counter(slot)
        groups: dict[Hashable, list[Node]] = defaultdict(list)
        for root, node, known in zip(roots, slot, numbers, strict=True):
            if node in self._kinds and node not in owned and uses[node] == 1:
                operands = self._operands[node]
                wiring = tuple(known.get(n, -1 - operands.index(n)) for n in operands)
                groups[self._kinds[node], wiring].append(root)
        return list(map(tuple, groups.values()))


def _meaning(node: Node) -> Hashable:
    attrs = sorted(node.attrs.items())
    return node.op, tuple(value.SerializeToString(deterministic=True) for _, value in attrs)
