"""Feature columns: recognized once, as plain values, and then lowered for the target.

ids, entries, rows, bags    the idioms, each with its spellings, helped by positions and extents
recognize, dense_columns    compose them into a `column.Column`
groups, survey              find the columns of a graph, and where they meet
native, script              lower them to our op
portable, kunpeng           lower them to stock ops and to Kunpeng's, with `lowering`
"""

from opweld.passes import PassContext
from opweld.tf.model import Model
from opweld.tf.passes.columns import native, portable
from opweld.tf.passes.columns.survey import find_groups
from opweld.tf.passes.compiled import uncompiled_graphs


def run(model: Model, context: PassContext) -> None:
    if context.target == "portable":
        portable.run(model, context)
        return
    for graph in uncompiled_graphs(model):
        survey = find_groups(model, graph)
        context.misses += survey.misses
        fused = native.lower(graph, survey)
        columns = {column.result for group in fused for column in group.columns}
        context.rewrote("columns fused", len(columns))
        context.rewrote("groups written in place", sum(len(group.parts) > 1 for group in fused))
