"""What exports put around a GRU, and what would cost as much as the op itself on a small batch."""

from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, ancestors, post_order
from opweld.tf.graph.patterns import Var, match, op
from opweld.tf.graph.shape_rules import integers
from opweld.tf.passes.recurrent.layout import padding_of


def drop_length_checks(graph: Graph) -> None:
    """`dynamic_rnn` asserts that there is a length for each row. The op checks that itself."""
    for sink in graph.sinks.values():
        needed = post_order([sink], lambda node: [tensor.node for tensor in node.inputs])
        # Behind a branch, the op might not run.
        grus = [n for n in needed if n.op == "OpweldGru" and not graph.guards.is_gated(n)]
        kept = [c for c in sink.controls if not any(_checks_lengths(c, gru) for gru in grus)]
        graph.connect(sink, controls=kept)
    graph.prune()


def _checks_lengths(check: Node, gru: Node) -> bool:
    lengths, dims = padding_of(gru), gru[1].dims
    if check.op != "Assert" or lengths is None or dims is None or lengths.dtype.is_bool:
        return False
    one_for_each_row = Var(where=lambda shape: shape.items == dims[:1])
    fits = op.All(op.Equal(op.Shape(lengths), one_for_each_row), Var())
    alone = not any(node.controls for node in ancestors([check]))
    return alone and bool(match(fits, check.inputs[0]))


def pool_natively(graph: Graph) -> int:
    """Replaces each maximum over the steps of a GRU's outputs. Returns how many."""
    pooled = 0
    for node in graph.find("Max"):
        outputs, axes = node.inputs
        if outputs.op != "OpweldGru" or outputs.rank != 3 or node.attr("keep_dims"):
            continue
        time_major = outputs.node.attr("result") == b"time_major"
        if integers(axes) in (([0], [-3]) if time_major else ([1], [-2])):
            graph.replace(
                node[0], graph.add("OpweldMaxOverSteps", outputs, time_major=time_major)[0]
            )
            pooled += 1
    return pooled
