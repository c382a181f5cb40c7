"""Puts a group together from few, wide pieces."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import cast

import numpy as np
import tensorflow as tf

from opweld.plans.columns.column import Column, Group, Numeric, Part, Table
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.passes.columns.portable import singles
from opweld.tf.passes.columns.portable.lanes import Lanes
from opweld.tf.passes.columns.portable.stores import Stores
from opweld.tf.passes.columns.stock import checked, shaped
from opweld.tf.passes.columns.views import unviewed

# Some parts of a group, by position, and a tensor that has them side by side.
_Piece = tuple[list[int], Tensor]


class Joiner:
    def __init__(self, graph: Graph, stores: Stores, stacked: Collection[Column]) -> None:
        self._graph, self._stores, self._stacked = graph, stores, stacked
        # Inputs in the order of their first use. Sums follow it, and so repeat earlier stacks.
        self._ranks: dict[Hashable, int] = {}

    def join(self, group: Group) -> Tensor:
        joined = self._add(group) if group.summed else self._concatenate(group)
        return _in_shape(joined, group.batch_rank, group.result.shape[group.batch_rank :])

    def _concatenate(self, group: Group) -> Tensor:
        rank, lanes = group.batch_rank, Lanes(group)
        pieces = [run for piece in self._blocks(group, lanes) for run in self._runs(group, *piece)]
        others = [at for at, part in enumerate(group.parts) if not self._is_stacked(part)]
        for positions in _consecutive(others):
            pieces += [([positions[0]], t) for t in self._as_given(group, positions, lanes)]
        tensors = [tensor for _, tensor in sorted(pieces, key=lambda piece: piece[0][0])]
        return tensors[0] if len(tensors) == 1 else self._graph.add("ConcatV2", tensors, rank)[0]

    def _runs(self, group: Group, positions: list[int], block: Tensor) -> Iterator[_Piece]:
        """Cuts a block wherever other parts come between its columns."""
        runs, width = _consecutive(positions), group.parts[positions[0]].width
        block = shaped(block, group.batch_rank, (len(positions) * width,))
        if len(runs) == 1:
            return iter([(positions, block)])
        sizes = [len(run) * width for run in runs]
        cut = self._graph.add("SplitV", block, sizes, -1, num_split=len(runs))
        return zip(runs, cut.outputs, strict=True)

    def _as_given(self, group: Group, positions: Iterable[int], lanes: Lanes) -> Iterator[Tensor]:
        """Parts that are not computed here. A run of plain vectors takes a single `Pack`."""
        rank = group.batch_rank
        parts = [group.parts[at] for at in positions]
        for part in parts:
            self._rank(_tensor_of(part))

        def is_vector(part: Part) -> bool:
            tensor = _tensor_of(part)
            return part.width == 1 and (tensor.rank == rank or tensor in lanes.inputs.flattened)

        for are_vectors, members in groupby(parts, is_vector):
            if len(run := list(members)) > 1 and are_vectors:
                yield lanes.stack([_tensor_of(part) for part in run])
            else:
                yield from (_in_shape(part.operand, rank, (part.width,)) for part in run)

    def _add(self, group: Group) -> Tensor:
        add, rank, width = self._graph.add, group.batch_rank, group.parts[0].width
        lanes = Lanes(group)
        terms = [
            add("Sum", block, rank)[0] if len(positions) > 1 else block
            for positions, block in self._blocks(group, lanes)
        ]
        others = [part for part in group.parts if not self._is_stacked(part)]
        products = [p for p in others if isinstance(p.value, Numeric) and p.value.matrix]
        terms = [shaped(term, rank, (width,)) for term in terms]
        terms += [_in_shape(p.operand, rank, (width,)) for p in others if p not in products]
        if products:
            terms.append(self._product(products, width, lanes))
        total = terms[0] if len(terms) == 1 else add("AddN", terms)[0]
        return add("BiasAdd", total, list(group.bias))[0] if group.bias else total

    def _product(self, products: Sequence[Part], width: int, lanes: Lanes) -> Tensor:
        """The sum of each input's product, as one product."""
        products = sorted(products, key=lambda part: self._rank(_tensor_of(part)))
        matrices = [part.value.matrix for part in products if isinstance(part.value, Numeric)]
        if len(products) > 1 and all(len(matrix) == width for matrix in matrices):
            inputs = lanes.stack([_tensor_of(part) for part in products])
        else:
            factors = [unviewed(part.operand).node.inputs[0] for part in products]
            inputs = factors[0] if len(factors) == 1 else self._graph.add("ConcatV2", factors, 1)[0]
        matrix = np.concatenate(matrices).reshape(-1, width)
        return self._graph.add("MatMul", inputs, self._graph.const(matrix, tf.float32))[0]

    def _blocks(self, group: Group, lanes: Lanes) -> Iterator[_Piece]:
        kinds: dict[Hashable, list[tuple[int, Column]]] = defaultdict(list)
        for at, part in enumerate(group.parts):
            if isinstance(part.value, Column) and self._is_stacked(part):
                kinds[singles.kind_of(part.value)].append((at, part.value))
        for members in kinds.values():
            if group.summed:
                members.sort(key=lambda member: self._rank(member[1].entries.ids))
            stores = list(dict.fromkeys(self._store_of(column) for _, column in members))
            members.sort(key=lambda member: stores.index(self._store_of(member[1])))
            for _, column in members:
                self._rank(column.entries.ids)
            positions = iter(at for at, _ in members)
            for block in singles.look_up([column for _, column in members], lanes, self._stores):
                yield [next(positions) for _ in block.columns], block.tensor

    def _is_stacked(self, part: Part) -> bool:
        value = part.value
        return (
            value in self._stacked and isinstance(value, Column) and part.width == value.table.width
        )

    def _store_of(self, column: Column) -> Hashable:
        table = column.table
        return self._stores.place_of(table).store if isinstance(table, Table) else table

    def _rank(self, source: Hashable) -> int:
        return self._ranks.setdefault(source, len(self._ranks))


def _tensor_of(part: Part) -> Tensor:
    return cast(Tensor, part.value.tensor if isinstance(part.value, Numeric) else part.value.result)


def _in_shape(tensor: Tensor, batch_rank: int, tail: tuple[int, ...]) -> Tensor:
    """A reshape would hide that a request gave `tensor` another shape than the declared one."""
    fits = (tensor.shape or ())[batch_rank:] == tail
    return tensor if fits else shaped(checked(tensor), batch_rank, tail)


def _consecutive(numbers: Sequence[int]) -> list[list[int]]:
    runs = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [[number for _, number in run] for _, run in runs]
