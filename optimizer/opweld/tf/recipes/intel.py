"""Translates a file of Intel's `model_modifier` into one of ours.

Such a file holds nodes as they were exported, so they are canonicalized as a model's would be, and
the pattern is cut from that. An input is any tensor that they read and do not compute.
"""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from opweld.errors import RecipeError, unknown
from opweld.recipes.intel import IntelFile
from opweld.recipes.schema import InputSpec, NodeSpec, OpSpec, PatternFile, node_name
from opweld.tf.graph import opdefs
from opweld.tf.graph.checkpoint import CheckpointWriter
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.protos import tensor_named
from opweld.tf.io.loading import Export
from opweld.tf.model import Model
from opweld.tf.recipes.attributes import to_plain
from opweld.tf.recipes.cutting import Bounds, cut
from opweld.tf.recipes.history import History
from opweld.tf.recipes.policy import check_harmless
from opweld.tf.recipes.templates import build_template, definition_of


def translate(file: IntelFile, library_ops: Collection[str]) -> PatternFile:
    try:
        return _translate(file, library_ops)
    except CycleError:
        raise RecipeError("its nodes form a cycle") from None
    except (DecodeError, LookupError, TypeError) as error:
        raise RecipeError(f"it has a damaged or incomplete node: {error!r}") from None


def _translate(file: IntelFile, library_ops: Collection[str]) -> PatternFile:
    seeds = [NodeDef.FromString(data) for data in file.seeds]
    protos = {p.name: p for p in [*map(NodeDef.FromString, file.internal_nodes), *seeds]}
    order = TopologicalSorter({name: map(node_name, _operands(p)) for name, p in protos.items()})
    reader = _Reader(protos)
    nodes = [reader.node(protos[name]) for name in order.static_order() if name in protos]
    template = build_template(list(reader.inputs.values()), nodes, [seed.name for seed in seeds])
    for spec in nodes:
        check_harmless(template.graph.nodes[spec.name], library_ops)
    originals = dict(zip(reader.inputs, template.inputs, strict=True))
    originals |= {n.name: tensor_named(template.graph, n.name) for n in nodes if n.op == "Const"}

    history = History(_as_model(template.graph))
    results = {history.current(t) or t: t.node.name for t in template.results}
    block = cut(Bounds(history, results, {}, template.inputs))
    references = {
        name: reference
        for name, tensor in originals.items()
        if (reference := _reference(block.references, history, tensor))
    }
    sources = {reference: name for name, reference in references.items()}
    fields = block.pattern.model_dump()
    for entry in fields["inputs"]:
        entry["source"] = sources.get(entry["name"])
    if file.target is not None:
        fields["op"] = _target(NodeDef.FromString(file.target), references)
    return PatternFile.model_validate(fields)


def _as_model(graph: Graph) -> Model:
    """One that passes can work on, and that is never saved."""
    return Model(graph, {}, Export(MetaGraphDef(), None, []), CheckpointWriter(Path()))


def _reference(references: Mapping[Tensor, str], history: History, tensor: Tensor) -> str | None:
    return references.get(tensor) or references.get(history.current(tensor) or tensor)


def _operands(proto: Any) -> list[str]:
    return [name for name in proto.input if not name.startswith("^")]


def _attrs(proto: Any) -> dict[str, Any]:
    definition_of(proto.op)
    return {**opdefs.defaults(proto.op), **proto.attr}


def _one_spelling(reference: str) -> str:
    """`x`, `x:0` and, in a function, `x:output:0` are one tensor."""
    return reference.removesuffix(":0").removesuffix(":output")


class _Reader:
    def __init__(self, protos: Mapping[str, Any]) -> None:
        self._protos = protos
        self.inputs: dict[str, InputSpec] = {}

    def node(self, proto: Any) -> NodeSpec:
        attrs, operands = _attrs(proto), _operands(proto)
        # Checked first, since it bounds the lengths of the lists among the arguments.
        if any(attrs[a.number_attr].i > len(operands) for a in _arguments(proto) if a.number_attr):
            raise RecipeError(f"the node {proto.name!r} has too few inputs")
        dtypes = [dtype for arg in _arguments(proto) for dtype in opdefs.arg_dtypes(arg, attrs)]
        if len(dtypes) != len(operands):
            raise RecipeError(f"the node {proto.name!r} should have {len(dtypes)} inputs")
        inputs = [self._input(name, t.name) for name, t in zip(operands, dtypes, strict=True)]
        plain = to_plain(proto.op, attrs)
        return NodeSpec.model_construct(name=proto.name, op=proto.op, inputs=inputs, attrs=plain)

    def _input(self, reference: str, dtype: str) -> str:
        name, _, port = reference.partition(":")
        if name not in self._protos:
            fresh = InputSpec(name=f"opweld/input{len(self.inputs)}", dtype=dtype)
            return self.inputs.setdefault(_one_spelling(reference), fresh).name
        if ":" not in port:
            return reference
        source = self._protos[name]
        return f"{name}:{opdefs.output_labels(source.op, _attrs(source)).index(port)}"


def _arguments(proto: Any) -> Any:
    return definition_of(proto.op).input_arg


def _target(proto: Any, references: Mapping[str, str]) -> OpSpec:
    """Its inputs may leave out the port, where the pattern reads only one of that node."""
    inputs = []
    for name in map(_one_spelling, _operands(proto)):
        same_node = [known for known in references if node_name(known) == node_name(name)]
        if name not in references and len(same_node) != 1:
            raise RecipeError(f"target node: {unknown('input', name, references)}")
        inputs.append(references[name if name in references else same_node[0]])
    return OpSpec(op=proto.op, inputs=inputs, attrs=to_plain(proto.op, _attrs(proto)))
