"""Merges GRU ops over one input, and the concatenation of their results, into one op."""

from functools import reduce

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor, ancestors
from opweld.tf.graph.shape_rules import integers
from opweld.tf.model import Model
from opweld.tf.passes.recurrent.layout import padding_of, same_lengths
from opweld.tf.passes.recurrent.lowering import hand_over_controls

_SHARED = ("result", "time_major", "mask_time_major", "needs_a_step", "broadcasts")
_PER_DIRECTION = (
    *("units", "input_weights", "state_weights", "biases"),
    *("reset_after", "reads", "writes", "pads"),
)


def merge_pairs(model: Model, graph: Graph) -> int:
    """Returns how many ops went into merged ones."""
    merged = 0
    for concat in graph.find("ConcatV2"):
        if _joins_directions(concat) and _always_run_together(model, concat):
            merged += concat.attr("N")
            _merge(concat)
            graph.prune()
    return merged


def _joins_directions(concat: Node) -> bool:
    *parts, axis = concat.inputs
    if any(p.op != "OpweldGru" or p.index or p.users != [concat] for p in parts):
        return False
    first, *others = grus = [part.node for part in parts]
    last_axis = 1 if first.attr("result") == b"last" else 2
    return (
        integers(axis) in ([-1], [last_axis])
        and len(set(grus)) == len(grus)
        and all(gru.inputs[0] == first.inputs[0] for gru in others)
        and all(gru.attrs[name] == first.attrs[name] for gru in others for name in _SHARED)
        and _common_padding(grus) is not None
        and set(grus).isdisjoint(ancestors([*concat.controls, *_operands(grus)]))
    )


def _operands(nodes: list[Node]) -> list[Node]:
    return [operand for node in nodes for operand in node.operands]


def _common_padding(grus: list[Node]) -> list[Tensor] | None:
    """The merged op's list of paddings, or None if the directions skip different steps."""
    paddings = [padding_of(gru) for gru in grus]
    if not any(paddings):
        return []
    common = reduce(lambda a, b: a and b and same_lengths(a, b), paddings)
    return [common] if common else None


def _always_run_together(model: Model, concat: Node) -> bool:
    """A signature that needs one direction must not pay for the other, or fail with it."""
    graph, grus = concat.graph, {part.node for part in concat.inputs[:-1]}
    for signature in model.signatures.values() if graph is model.graph else ():
        needed = grus.intersection(
            ancestors(graph.sinks[o.name] for o in signature.outputs.values())
        )
        if needed and needed != grus:
            return False
    return True


def _merge(concat: Node) -> None:
    graph, grus = concat.graph, [part.node for part in concat.inputs[:-1]]
    first, padding = grus[0], _common_padding(grus) or []
    initial = [tensor for gru in grus for tensor in gru.inputs[-gru.attr("N") :]]
    attrs = {name: first.attrs[name] for name in _SHARED}
    for name in _PER_DIRECTION:
        attrs[name] = AttrValue()
        for gru in grus:
            attrs[name].MergeFrom(gru.attrs[name])
    merged = graph.add("OpweldGru", first.inputs[0], padding, initial, **attrs)
    # In place, so that the joined sequence keeps the name that its author gave it.
    graph.respell(concat, merged.op, merged.attrs)
    graph.connect(concat, merged.inputs, [c for node in (*grus, concat) for c in node.controls])
    states = [state for gru in grus for state in gru.outputs[1:]]
    graph.forget_shapes()
    for old, new in zip(states, concat.outputs[1:], strict=True):
        graph.redirect(old, new)
    hand_over_controls(grus, concat)
