"""A pattern file as a small graph of its own, checked against TensorFlow's op definitions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.framework import op_def_registry

from opweld.errors import ModelError, RecipeError, unknown
from opweld.recipes.schema import InputSpec, NodeSpec, PatternFile
from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import FLOW_OPS, PLACEHOLDERS, Node, Tensor
from opweld.tf.graph.protos import split_name, write_graph
from opweld.tf.io.upgrading import upgrade
from opweld.tf.recipes.attributes import dtype_named, from_plain


@dataclass(frozen=True)
class Template:
    """Each input is a placeholder, with the name that the file gives it."""

    graph: Graph
    inputs: list[Tensor]
    weights: frozenset[Tensor]
    results: list[Tensor]
    # The inputs that must be constants, because an attribute takes their value.
    captured: frozenset[Tensor] = frozenset()


def pattern_template(file: PatternFile) -> Template:
    inputs, nodes = with_captured_as_inputs(file)
    template, names = build_template(inputs, nodes, file.results), file.captured
    return replace(template, captured=frozenset(t for t in template.inputs if t.node.name in names))


def with_captured_as_inputs(file: PatternFile) -> tuple[list[InputSpec], list[NodeSpec]]:
    """The pattern's inputs and nodes. A captured constant differs from copy to copy."""
    names = file.captured
    freed = [
        InputSpec(name=node.name, dtype=dtype_named(node.attrs.get("dtype")).name)
        for node in file.constants
        if node.name in names
    ]
    return [*file.inputs, *freed], [node for node in file.nodes if node.name not in names]


def build_template(
    inputs: Sequence[InputSpec], nodes: Iterable[NodeSpec], results: Sequence[str]
) -> Template:
    """A node hides an earlier one of the same name."""
    graph = Graph()
    known = {
        entry.name: graph.add("Placeholder", named=entry.name, dtype=dtype_named(entry.dtype))
        for entry in inputs
    }
    placeholders = [node[0] for node in known.values()]
    weights = frozenset(known[entry.name][0] for entry in inputs if entry.weight)
    for spec in nodes:
        try:
            known[spec.name] = _add(graph, spec, [_tensor(known, name) for name in spec.inputs])
        except RecipeError as error:
            raise RecipeError(f"node {spec.name!r}: {error}") from None
    tensors = [_tensor(known, name) for name in results]
    for position, tensor in enumerate(tensors):
        graph.add_result(graph.unused_name(f"opweld/result{position}"), tensor)
    try:
        upgrade(upgraded := graph.copy({}))
        with tf.Graph().as_default():
            tf.import_graph_def(write_graph(upgraded), name="")
    except ModelError as error:
        raise RecipeError(str(error)) from None
    except (ValueError, tf.errors.OpError) as error:
        raise RecipeError(f"TensorFlow refuses it: {error}") from None
    return Template(graph, placeholders, weights, tensors)


def definition_of(op: str) -> Any:
    try:
        return opdefs.definition(op)
    except ModelError:
        known = [name for name in dir(tf.raw_ops) if op_def_registry.get(name)]
        problem = unknown("op", op, known).partition("; available")[0]
        raise RecipeError(f"{problem} (an op of your own needs its library)") from None


def _tensor(known: Mapping[str, Node], reference: str) -> Tensor:
    name, index = split_name(reference)
    if index >= len(outputs := known[name].outputs):
        raise RecipeError(f"there is no {reference!r}: {known[name].op} has {len(outputs)} outputs")
    return outputs[index]


def _add(graph: Graph, spec: NodeSpec, inputs: list[Tensor]) -> Node:
    definition = definition_of(spec.op)
    if spec.op in FLOW_OPS or spec.op in PLACEHOLDERS:
        raise RecipeError(f"{spec.op} cannot be part of a pattern or a recipe")
    attrs = from_plain(spec.op, spec.attrs)
    attrs = _implied(definition, inputs, attrs) | attrs
    for attr in definition.attr:
        if attr.name not in attrs and not attr.HasField("default_value"):
            raise RecipeError(f"{spec.op} needs the attribute {attr.name} ({attr.type})")
    return graph.insert(spec.op, inputs, attrs, spec.name)


def _implied(definition: Any, inputs: list[Tensor], attrs: opdefs.Attrs) -> dict[str, Any]:
    """The types and list lengths that follow from the inputs."""
    args = definition.input_arg
    lengths = [_length(arg, attrs) for arg in args]
    spare = len(inputs) - sum(length or 0 for length in lengths)
    share = max(spare, 0) // max(lengths.count(None), 1)
    lengths = [share if length is None else length for length in lengths]
    if sum(length or 0 for length in lengths) != len(inputs):
        wanted = ", ".join(arg.name for arg in args) or "nothing"
        raise RecipeError(f"{definition.name} takes ({wanted}), but has {len(inputs)} inputs")
    implied: dict[str, Any] = {}
    remaining = iter(inputs)
    for arg, length in zip(args, lengths, strict=True):
        types = [next(remaining).dtype.as_datatype_enum for _ in range(length or 0)]
        if arg.number_attr:
            implied[arg.number_attr] = AttrValue(i=len(types))
        if arg.type_attr and types:
            implied.setdefault(arg.type_attr, AttrValue(type=types[0]))
        if arg.type_list_attr:
            implied[arg.type_list_attr] = AttrValue(list=AttrValue.ListValue(type=types))
    return implied


def _length(arg: Any, attrs: opdefs.Attrs) -> int | None:
    """How many inputs an argument takes. None for a list whose length is not stated."""
    if arg.number_attr:
        return attrs[arg.number_attr].i if arg.number_attr in attrs else None
    if arg.type_list_attr:
        return len(attrs[arg.type_list_attr].list.type) if arg.type_list_attr in attrs else None
    return 1
