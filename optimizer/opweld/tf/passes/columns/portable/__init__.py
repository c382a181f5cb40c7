"""Lowers columns to stock ops that TensorFlow 2.15 has.

singles, lanes   columns with one value a row: stack the inputs, hash once, gather once
bags             safe lookups of several values a row, without `SparseFillEmptyRows`
stores           the merged tables
joins            a group's concatenation or sum, without the reshaping of each part
"""

from collections import Counter
from collections.abc import Collection, Iterator
from functools import partial

from opweld.plans.columns.column import Column, Group, Numeric
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.rewriting import Replacement
from opweld.tf.passes.columns import lowering, stock
from opweld.tf.passes.columns.portable import bags, singles, stores
from opweld.tf.passes.columns.portable.joins import Joiner
from opweld.tf.passes.columns.survey import Survey

_VIEWS = ("ExpandDims", "Reshape")
# Stacking and checking the ids takes about as many ops as this many gathers do.
_FEWEST_PLAIN = 4


def sites(graph: Graph, survey: Survey) -> Iterator[lowering.Site]:
    stacked = dict.fromkeys(column for group in survey.found for column in _stackable(group))
    columns = dict.fromkeys(column for group in survey.found for column in group.columns)
    bagged = [column for column in columns if column not in stacked and bags.fits(column)]
    left = lowering.tables_left(survey, {*stacked, *bagged})
    stacked = dict.fromkeys(c for c in stacked if stores.can_hold(c.table, left))
    bagged = [column for column in bagged if stores.can_hold(column.table, left)]
    lowered = {*stacked, *bagged}
    joined = [group for group in survey.found if _gains_by_joining(group, stacked)]
    if not lowered and not joined:
        return

    changed = [g for g in survey.found if any(column in lowered for column in g.columns)]
    tables = stores.Stores(graph, lowering.Tables(graph, survey, changed), survey.has_checkpoint)
    # Concatenations come first: they fix an order, which sums can follow to share the hashing.
    joined.sort(key=lambda group: group.summed)
    in_order = [column for group in joined for column in group.columns if column in stacked]
    tables.merge(in_order, lowering.tables_left(survey, stacked))
    joiner = Joiner(graph, tables, stacked)
    rejecting = stock.first_rejecting(changed, lowered)

    def join(group: Group) -> Replacement:
        result = joiner.join(group)
        if any(column in rejecting and column in stacked for column in group.columns):
            result = stock.rejecting_empty(result)
        return Replacement({group.result: result}, counts={"groups joined from fewer pieces": 1})

    def combine(column: Column) -> Replacement:
        result = bags.combine(column, tables)
        result = stock.rejecting_empty(result) if column in rejecting else result
        return Replacement({stock.matrix_result(column): result})

    for group in joined:
        own = [column for column in group.columns if column in stacked]
        yield lowering.Site(group.result.node.name, own, partial(join, group))
    for column in bagged:
        yield lowering.Site(column.result.node.name, [column], partial(combine, column))


def _stackable(group: Group) -> Iterator[Column]:
    """A plain gather gains only in company, and any other column also on its own."""
    fitting = [
        part.value
        for part in group.parts
        if isinstance(part.value, Column)
        and singles.fits(part.value, group.batch_rank)
        and part.width == part.value.table.width
    ]
    kinds = Counter(map(singles.kind_of, fitting))
    for column in fitting:
        is_plain = not (column.fill or column.entries.conditions or stores.is_derived(column.table))
        if not is_plain or kinds[singles.kind_of(column)] >= _FEWEST_PLAIN:
            yield column


def _gains_by_joining(group: Group, stacked: Collection[Column]) -> bool:
    if any(column in stacked for column in group.columns):
        return True
    numbers = {part.value.tensor for part in group.parts if isinstance(part.value, Numeric)}
    return sum(_is_view_of(tensor, numbers) for tensor in group.result.node.inputs) > 1


def _is_view_of(tensor: Tensor, sources: Collection[Tensor]) -> bool:
    while tensor.op in _VIEWS:
        tensor = tensor.node.inputs[0]
        if tensor in sources:
            return True
    return False
