"""Finds the nodes that a user names, as Netron or TensorBoard shows them, in the flat graph.

The inliner copies a function's node `n` to `call/n` for each call. A `Scope` is one such copy, the
body of a loop or branch, or the main graph.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from opweld.errors import RecipeError, unknown
from opweld.tf.graph import opdefs
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.recipes.history import History

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# TensorBoard shows the node `a/b` as `a/b/(b)` when there are also nodes below `a/b/`.
_TENSORBOARD_LEAF = re.compile(r"/\([^/]+\)$")


@dataclass(eq=False)
class Scope:
    graph: Graph
    # The graph's nodes before canonicalization, and this scope's as they were exported.
    flat: dict[str, Node]
    protos: dict[str, Any]
    function: Any = None
    # The function's names: as exported, and in the flat model.
    titles: tuple[str, ...] = ()
    prefix: str = ""
    # For an inlined copy, the calling scope and the call's inputs by argument name.
    caller: "Scope | None" = None
    arguments: dict[str, str] = field(default_factory=dict)
    inlined: dict[str, "Scope"] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        if self.caller:
            return [*self.protos, *self.arguments]
        return [*self.protos, *(name for name in self.flat if not is_plumbing(name))]

    def has(self, reference: str) -> bool:
        name = _split(reference)[0]
        return name in self.protos or name in self.arguments or self.prefix + name in self.flat

    def resolve(self, reference: str) -> list[Tensor]:
        """The original tensors: one if a port is named. None if no signature needs the node."""
        name, port = _split(reference)
        outputs = self._outputs(name)
        if not (port and outputs):
            return [tensor for tensors in outputs for tensor in tensors]
        labels = [str(index) for index in range(len(outputs))]
        spelled = labels if port.isdigit() else self._labels(name) or labels
        if port not in spelled:
            raise RecipeError(f"there is no output {reference!r}: that node has {len(outputs)}")
        return outputs[spelled.index(port)]

    def argument_tensors(self) -> list[Tensor]:
        return [tensor for name in self.arguments for tensor in self.resolve(name)]

    def _outputs(self, name: str) -> list[list[Tensor]]:
        if callee := self.inlined.get(name):
            returned = (callee.function.ret[a.name] for a in callee.function.signature.output_arg)
            return [callee.resolve(reference) for reference in returned]
        if self.caller and name in self.arguments:
            return [self.caller.resolve(self.arguments[name])]
        node = self.flat.get(self.prefix + name)
        if node is None and name not in self.protos:
            node = self.flat.get(name)
        return [[tensor] for tensor in node.outputs] if node else []

    def _labels(self, name: str) -> list[str]:
        """The outputs as a function's nodes spell them, such as "z:0"."""
        proto = self.protos.get(name)
        if proto is None:
            return []
        if name in self.inlined and proto.op not in _CALLS:
            return [f"{arg.name}:0" for arg in self.inlined[name].function.signature.output_arg]
        return opdefs.output_labels(proto.op, {**opdefs.defaults(proto.op), **proto.attr})


def is_plumbing(name: str) -> bool:
    """Whether the inliner added this node."""
    return name.startswith("Func/")


def _split(reference: str) -> tuple[str, str]:
    name, _, port = reference.strip().partition(":")
    return _TENSORBOARD_LEAF.sub("", name), port


def all_scopes(history: History) -> list[Scope]:
    """The main graph, then every copy of a function that a signature needs."""
    graph_def = history.model.export.meta.graph_def
    library = {function.signature.name: function for function in graph_def.library.function}
    main = history.model.graph
    scopes = [Scope(main, history.nodes[main], {node.name: node for node in graph_def.node})]
    bodies = {main}

    @cache
    def prefixes(graph: Graph) -> set[str]:
        names = history.nodes[graph]
        return {name[: slash.end()] for name in names for slash in re.finditer("/", name)}

    for scope in scopes:
        for proto in scope.protos.values():
            node = scope.flat.get(scope.prefix + proto.name)
            callee = proto.attr["f"].func.name if proto.op in _CALLS else proto.op
            if node and node.function_names:
                for exported, flat in zip(_functions(proto), node.function_names, strict=False):
                    body = main.functions[flat]
                    if body in history.nodes and body not in bodies:
                        bodies.add(body)
                        scopes.append(_body(history, body, library[exported], flat))
            elif callee in library and f"{scope.prefix}{proto.name}/" in prefixes(scope.graph):
                scopes.append(_inlined(scope, proto, library[callee]))
    return scopes


def _functions(proto: Any) -> Iterator[str]:
    for _, value in sorted(proto.attr.items()):
        yield from (f.name for f in ([value.func] if value.HasField("func") else value.list.func))


def _body(history: History, body: Graph, function: Any, flat_name: str) -> Scope:
    protos = {node.name: node for node in function.node_def}
    return Scope(body, history.nodes[body], protos, function, (function.signature.name, flat_name))


def _inlined(caller: Scope, call: Any, function: Any) -> Scope:
    names = [arg.name for arg in function.signature.input_arg]
    caller.inlined[call.name] = Scope(
        caller.graph,
        caller.flat,
        {node.name: node for node in function.node_def},
        function,
        (function.signature.name,),
        f"{caller.prefix}{call.name}/",
        caller,
        dict(zip(names, call.input, strict=False)),
    )
    return caller.inlined[call.name]


def scopes_holding(scopes: list[Scope], seed: str) -> list[Scope]:
    """Where to look when no function is named: the main graph, or the one function with `seed`."""
    holders = [scope for scope in scopes if scope.has(seed)]
    if not holders:
        names = {name for scope in scopes for name in scope.names}
        raise RecipeError(unknown("seed", seed, names))
    if holders[0] is scopes[0]:
        return holders[:1]
    if len(titles := sorted({scope.titles[0] for scope in holders})) > 1:
        raise RecipeError(
            f"several functions have a node {seed!r}; name one as the function: "
            + ", ".join(titles[:10])
        )
    return holders
