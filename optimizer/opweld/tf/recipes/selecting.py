"""From the names that a user gives to the tensors where a block begins and ends."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.python.framework import op_def_registry

from opweld.backend import Signature, TensorSpec
from opweld.errors import RecipeError, unknown
from opweld.recipes.schema import Selection
from opweld.tf.graph import opdefs
from opweld.tf.graph.nodes import Tensor
from opweld.tf.io.flatten import flatten
from opweld.tf.io.loading import Export
from opweld.tf.io.screening import screen
from opweld.tf.model import Model
from opweld.tf.recipes.cutting import Bounds
from opweld.tf.recipes.history import History, is_alive
from opweld.tf.recipes.names import Scope, all_scopes, scopes_holding

_CALL = "opweld_call"


def select(model: Model, selection: Selection) -> Bounds:
    """Canonicalizes `model`."""
    history = History(model)
    scopes = all_scopes(history)
    _check_ops(history, selection.barrier_ops)
    if selection.function is None:
        scopes = scopes_holding(scopes, selection.seeds[0])
    elif not (scopes := [scope for scope in scopes if selection.function in scope.titles]):
        history = History(_calling_only(model, selection.function))
        scopes = all_scopes(history)[1:2]
    if not scopes:
        raise RecipeError(f"the function {selection.function!r} computes nothing")
    scope = max(scopes, key=lambda scope: _survival(history, scope, selection.seeds))
    seeds = _resolve(scope, "seed", selection.seeds)
    barriers = _resolve(scope, "barrier", selection.barriers)
    _check_apart(seeds, barriers)
    arguments = scope.argument_tensors() if selection.function else []
    results = _results(history, seeds)
    return Bounds(history, results, barriers, arguments, frozenset(selection.barrier_ops))


def _check_ops(history: History, ops: Sequence[str]) -> None:
    for op in ops:
        if op_def_registry.get(op) is None:
            nodes = (node for nodes in history.nodes.values() for node in nodes.values())
            raise RecipeError(unknown("barrier op", op, set(map(history.original_op, nodes))))


def _survival(history: History, scope: Scope, seeds: Sequence[str]) -> tuple[int, int]:
    """Of several calls of a function, the best is one that was neither folded nor merged."""
    originals = [tensor for seed in seeds for tensor in scope.resolve(seed)]
    current = filter(None, map(history.current, originals))
    return sum(t.op != "Const" for t in current), sum(is_alive(t.node) for t in originals)


def _resolve(scope: Scope, kind: str, names: Sequence[str]) -> dict[str, list[Tensor]]:
    resolved: dict[str, list[Tensor]] = {}
    first_name: dict[Tensor, str] = {}
    for name in names:
        resolved[name] = scope.resolve(name)
        if not resolved[name] and not scope.has(name):
            raise RecipeError(unknown(kind, name, set(scope.names)))
        for tensor in resolved[name]:
            # Two arguments of a function may be given one tensor.
            if first_name.setdefault(tensor, name) != name and name not in scope.arguments:
                raise RecipeError(f"the {kind} {name!r} repeats {first_name[tensor]!r}")
    return resolved


def _check_apart(seeds: dict[str, list[Tensor]], barriers: dict[str, list[Tensor]]) -> None:
    barred = {tensor for tensors in barriers.values() for tensor in tensors}
    for name, tensors in seeds.items():
        if barred.intersection(tensors):
            raise RecipeError(f"{name!r} is both a seed and a barrier")


def _results(history: History, seeds: dict[str, list[Tensor]]) -> dict[Tensor, str]:
    results: dict[Tensor, str] = {}
    for name, originals in seeds.items():
        used = [t for t in map(history.current, originals) if t and (t.users or not originals[1:])]
        if not used:
            raise RecipeError(
                f"the seed {name!r} is gone once the graph is cleaned up: no output needs its "
                "value. In a frozen graph, `outputs` can keep it"
            )
        for tensor in used:
            if results.setdefault(tensor, name) != name:
                raise RecipeError(f"the seeds {results[tensor]!r} and {name!r} have one value")
    return results


def _calling_only(model: Model, name: str) -> Model:
    """A model of one call to a function that no signature needs, such as one Keras layer's."""
    graph_def = model.export.meta.graph_def
    library = {function.signature.name: function for function in graph_def.library.function}
    if name not in library:
        raise RecipeError(unknown("function", name, library))
    meta = MetaGraphDef()
    meta.graph_def.library.CopyFrom(graph_def.library)
    meta.graph_def.versions.CopyFrom(graph_def.versions)
    ports = _add_call(meta.graph_def, library[name])
    for port in ports:
        meta.signature_def[name].outputs[port].name = port
    screen(meta, trusted_ops=model.library_ops)
    signature = Signature({}, {port: TensorSpec(port, "", None) for port in ports})
    export = Export(meta, None, [])
    return replace(model, graph=flatten(export, {name: signature}), export=export)


def _add_call(graph_def: Any, function: Any) -> list[str]:
    """Returns the call's outputs."""
    args, results = function.signature.input_arg, function.signature.output_arg
    declared = function.attr.get("_input_shapes")
    shapes = opdefs.decode(declared) if declared else []
    for position, arg in enumerate(args):
        known = len(shapes) == len(args) and arg.type != tf.resource
        node = graph_def.node.add(name=arg.name, op="Placeholder")
        node.attr["dtype"].type = arg.type
        node.attr["shape"].CopyFrom(opdefs.encode_shape(shapes[position] if known else None))
    call = graph_def.node.add(name=_CALL, op="StatefulPartitionedCall")
    call.input.extend(arg.name for arg in args)
    call.attr["f"].func.name = function.signature.name
    call.attr["Tin"].list.type.extend(arg.type for arg in args)
    call.attr["Tout"].list.type.extend(result.type for result in results)
    return [f"{_CALL}:{index}" for index in range(len(results))]
