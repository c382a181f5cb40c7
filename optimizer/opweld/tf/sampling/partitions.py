"""Finds lists that arrive as flat values and their row partition, by what the graph does."""

from collections.abc import Iterator, Mapping

from opweld.backend import Lists, Signature
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import SIZE_OPS, Node, Tensor, forward_operands, post_order
from opweld.tf.graph.protos import tensor_named
from opweld.tf.sampling.composites import components
from opweld.tf.sampling.flow import uses


def input_lists(graph: Graph, signature: Signature) -> list[Lists]:
    """The sparse and ragged values among the inputs. No input is part of two."""
    found: list[Lists] = []
    taken: set[str] = set()
    for key in signature.inputs:
        if key not in taken and (parts := components(graph, key, signature.inputs)):
            taken.update(parts.values())
            found.append(Lists([parts.pop("values")], {k: role for role, k in parts.items()}))
    for key, (role, cut) in _cuts(graph, signature).items():
        # Ids and their weights may share their splits, and lengths may come beside offsets.
        known = next((one for one in found if key in one.parts or cut <= set(one.values)), None)
        values, parts = sorted(cut - taken), {} if key in taken else {key: role}
        if known:
            found[found.index(known)] = Lists([*known.values, *values], {**known.parts, **parts})
        elif values and parts:
            found.append(Lists(values, parts))
        else:
            continue
        taken.update(values, parts)
    return found


def _cuts(graph: Graph, signature: Signature) -> dict[str, tuple[str, set[str]]]:
    """For each input that cuts others into rows, its role and those others."""
    inputs = {key: tensor_named(graph, spec.name) for key, spec in signature.inputs.items()}
    vectors = {k for k, t in inputs.items() if t.dtype.is_integer and t.rank in (None, 1)}
    outputs = [graph.sinks[spec.name] for spec in signature.outputs.values()]
    cuts: dict[str, tuple[str, set[str]]] = {}
    for values, partition, default in _partitioned(outputs) if vectors else ():
        cutting = _sources(partition, inputs)
        if len(cutting) == 1 and cutting <= vectors:
            cut = _sources(values, inputs)
            if cut and not cut & cutting:
                [key] = cutting
                cuts.setdefault(key, (_role(inputs[key], default), set()))[1].update(cut)
    return cuts


def _partitioned(outputs: list[Node]) -> Iterator[tuple[Tensor, Tensor, str]]:
    """Values, the operand that cuts them into rows, and what that operand holds."""
    for node in post_order(outputs):
        if node.op == "RaggedTensorToSparse":
            yield node.inputs[-1], node.inputs[-2], "row_splits"
        elif node.op == "RaggedTensorToTensor":
            by_ids = node.attr("row_partition_types")[-1] == b"VALUE_ROWIDS"
            yield node.inputs[1], node.inputs[-1], "row_ids" if by_ids else "row_splits"
        elif node.op.startswith("SparseSegment"):
            yield node.inputs[1], node.inputs[2], "row_ids"
        elif node.op.startswith(("Segment", "UnsortedSegment")):
            yield node.inputs[0], node.inputs[1], "row_ids"


def _sources(tensor: Tensor, inputs: Mapping[str, Tensor]) -> set[str]:
    """The inputs whose values, and not just whose sizes, decide the tensor's."""

    def operands(node: Node) -> list[Node]:
        data = {operand.node for operand in node.inputs if node.op not in SIZE_OPS}
        return [operand for operand in forward_operands(node) if operand in data]

    reached = set(post_order([tensor.node], operands))
    return {key for key, source in inputs.items() if source.node in reached}


def _role(source: Tensor, default: str) -> str:
    used = list(uses(source))
    ops = {user.op for user, _ in used}
    # Row ids are subtracted too, by the check that they are sorted.
    if default == "row_ids" and any(u.op == "RaggedTensorToTensor" and at > 3 for u, at in used):
        return default
    # Offsets are subtracted from each other, or handed to a ragged op, without being summed.
    subtracted = {(user, 1 - at) for user, at in used if user.op == "Sub"}.intersection(used)
    if subtracted or "UpperBound" in ops or any(_takes_splits(*use) for use in used):
        joins = [at for user, at in used if user.op == "ConcatV2" and _is_end_added(user, source)]
        return "row_splits" if not joins else "row_limits" if joins[0] else "row_starts"
    # Repeating by lengths makes a mask of them: positions < lengths.
    masks = any(user.op == "Less" and at == 1 for user, at in used)
    return "lengths" if "Cumsum" in ops or masks else default


def _takes_splits(user: Node, position: int) -> bool:
    if user.op == "RaggedTensorToTensor":
        return position > 2 and user.attr("row_partition_types")[-1] == b"ROW_SPLITS"
    return user.op == "RaggedTensorToSparse" and position < len(user.inputs) - 1


def _is_end_added(concat: Node, source: Tensor) -> bool:
    sizes = [part.shape for part in concat.inputs[:-1]]
    return len(sizes) == 2 and (1,) in sizes and source.shape != (1,)
