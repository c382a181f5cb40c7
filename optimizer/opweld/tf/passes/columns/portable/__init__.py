"""Lowers columns to stock ops that TensorFlow 2.15 has.

singles, lanes   columns with one value a row: stack the inputs, hash once, gather once
bags             safe lookups of several values a row, without `SparseFillEmptyRows`
stores           the merged tables
joins            a group's concatenation or sum, without the reshaping of each part
"""

from collections import Counter
from collections.abc import Collection, Iterator

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.duplicates import merge_duplicates
from opweld.tf.passes.cleanup.identities import remove_identities
from opweld.tf.passes.columns import lowering
from opweld.tf.passes.columns.column import Column
from opweld.tf.passes.columns.groups import Group, Numeric
from opweld.tf.passes.columns.native import Tables
from opweld.tf.passes.columns.portable import bags, singles, stores
from opweld.tf.passes.columns.portable.joins import Joiner
from opweld.tf.passes.columns.survey import Survey, find_groups
from opweld.tf.passes.compiled import uncompiled_graphs

_VIEWS = ("ExpandDims", "Reshape")
# Stacking and checking the ids takes about as many ops as this many gathers do.
_FEWEST_PLAIN = 4


def run(model: Model, context: PassContext) -> None:
    for graph in uncompiled_graphs(model):
        survey = find_groups(model, graph)
        context.misses += survey.misses
        columns, groups = _lower(graph, survey, model.has_checkpoint and graph is model.graph)
        context.rewrote("columns fused", columns)
        context.rewrote("groups joined from fewer pieces", groups)


def _lower(graph: Graph, survey: Survey, has_checkpoint: bool) -> tuple[int, int]:
    """Returns how many columns were lowered, and how many groups were joined anew."""
    stacked = dict.fromkeys(column for group in survey.found for column in _stackable(group))
    columns = dict.fromkeys(column for group in survey.found for column in group.columns)
    bagged = [column for column in columns if column not in stacked and bags.fits(column)]
    left = lowering.tables_left(survey, {*stacked, *bagged})
    stacked = dict.fromkeys(c for c in stacked if stores.can_hold(c.table, left))
    bagged = [column for column in bagged if stores.can_hold(column.table, left)]
    lowered = {*stacked, *bagged}
    joined = [group for group in survey.found if _gains_by_joining(group, stacked)]
    if not lowered and not joined:
        return 0, 0

    changed = [g for g in survey.found if any(column in lowered for column in g.columns)]
    tables = stores.Stores(graph, Tables(graph, survey, changed), has_checkpoint)
    # Concatenations come first: they fix an order, which sums can follow to share the hashing.
    joined.sort(key=lambda group: group.summed)
    in_order = [column for group in joined for column in group.columns if column in stacked]
    tables.merge(in_order, lowering.tables_left(survey, stacked))
    joiner = Joiner(graph, tables, stacked)
    replacements = [(group.result, joiner.join(group)) for group in joined]
    replacements += [(lowering.matrix_result(c), bags.combine(c, tables)) for c in bagged]
    lowering.keep_rejecting_empty_batches(changed, lowered)
    for old, new in replacements:
        graph.replace(old, new)
    remove_identities(graph)
    merge_duplicates(graph)
    return len(lowered), len(joined)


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
