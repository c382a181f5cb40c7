"""How rows of data make a request, judged by what the graph does with each input."""

from collections.abc import Iterator

from opweld.backend import Feature, RowLayout, Signature
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.graph.protos import tensor_named
from opweld.tf.sampling.examples import parsed_features
from opweld.tf.sampling.flow import uses
from opweld.tf.sampling.partitions import input_lists


def layout_of(graph: Graph, signature: Signature) -> RowLayout:
    examples, single, padding = {}, [], {}
    for key, spec in signature.inputs.items():
        tensor = tensor_named(graph, spec.name)
        if tensor.dtype.is_integer and (skipped := _skipped_id(tensor)):
            padding[key] = skipped
        if spec.dtype == "string" and (parsers := _parsers(tensor)):
            examples[key] = list({f.name: f for p in parsers for f in _features(p)}.values())
            if spec.shape is None and "Single" in parsers[0].op:
                single.append(key)
    return RowLayout(input_lists(graph, signature), examples, single, padding)


def _parsers(tensor: Tensor) -> list[Node]:
    first = (user for user, position in uses(tensor) if position == 0)
    return [user for user in first if user.op.startswith("Parse") and "Example" in user.op]


def _features(parser: Node) -> Iterator[Feature]:
    for prefix in ("context_", "feature_list_") if "Sequence" in parser.op else ("",):
        for f in parsed_features(parser, prefix):
            steps = prefix == "feature_list_"
            is_list, is_required = f.is_list or steps, f.is_required and not steps
            yield Feature(f.key, f.values.dtype.name, f.size, is_list, is_required, steps)


def _skipped_id(tensor: Tensor) -> int:
    """The first negative id that the graph tests for, unless it tests for 0 too."""
    tests = ((user, at) for user, at in uses(tensor) if user.op in ("Equal", "NotEqual"))
    values = (skip_identities(user.inputs[1 - at]).value for user, at in tests)
    ids = [v.item() for v in values if v is not None and v.size == 1 and v.dtype.kind == "i"]
    return 0 if 0 in ids else next((id_ for id_ in ids if id_ < 0), 0)
