"""Canonicalizes a model, and remembers what became of each node that it had before."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import tensorflow as tf

from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.loops import loops_of
from opweld.tf.graph.nodes import SIZE_OPS, Node, Tensor, post_order, skip_identities
from opweld.tf.io.variables import VARIABLE_OPS, freeze_small_variables
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.canonicalize import as_written

_RELAYS = frozenset({"Enter", "RefEnter", "RefSwitch", "Switch"})
_HANDING_ON = _RELAYS | {"Identity", "IdentityN", "ReadVariableOp"}


class History:
    """An "original" node or tensor is one of the flattened graph, before canonicalization."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._ops = {node: node.op for graph in model.graphs() for node in graph.nodes.values()}
        # Ahead of the rest, because it replaces some function bodies with copies.
        freeze_small_variables(model.graph)
        self.nodes = {graph: dict(graph.nodes) for graph in model.graphs()}
        self._inputs = {n: list(n.inputs) for nodes in self.nodes.values() for n in nodes.values()}
        self._successors: dict[Tensor, Tensor] = {}
        self._static: dict[Node, bool] = {}
        for graph in self.nodes:
            graph.successors = self._successors
        as_written(model)

    def current(self, original: Tensor) -> Tensor | None:
        """The tensor that now has this value. None if nothing needs it any more."""
        *_, tensor = self._trail(original)
        return skip_identities(tensor) if is_alive(tensor.node) else None

    def original_op(self, node: Node) -> str:
        return self._ops.get(node, node.op)

    def passed_through(self, user: Node, position: int) -> list[Node]:
        """The operand as it was, and everything that has stood in for it since."""
        trail = self._trail(self._original_input(user, position))
        return [*(tensor.node for tensor in trail), skip_identities(user.inputs[position]).node]

    def ingredients(self, user: Node, position: int) -> list[Node]:
        """The original nodes that a static operand's value was made of.

        Equal constants are merged, so only the edge can tell which of them it was.
        """

        def operands(node: Node) -> list[Node]:
            inputs = [] if node.op in SIZE_OPS else self._inputs.get(node, node.inputs)
            return [tensor.node for tensor in inputs[: 1 if node.op in _RELAYS else None]]

        return list(post_order([self._original_input(user, position).node], operands))

    def origin(self, user: Node, position: int) -> Tensor:
        """The original variable, constant or op behind a static operand."""
        tensor = self._original_input(user, position)
        while self.original_op(tensor.node) in _HANDING_ON and tensor.node in self._inputs:
            tensor = self._inputs[tensor.node][tensor.index if tensor.op == "IdentityN" else 0]
        return tensor

    def is_weight(self, user: Node, position: int) -> bool:
        """Whether a static operand differs from copy to copy, rather than defining the block."""
        tensor = skip_identities(user.inputs[position])
        if tensor.op != "Const":
            return True
        is_scalar = not tensor.node.attrs["value"].tensor.tensor_shape.dim
        if (tensor.dtype.is_floating or tensor.dtype.is_complex) and not is_scalar:
            return True
        return any(self.original_op(n) in VARIABLE_OPS for n in self.ingredients(user, position))

    def is_static(self, tensor: Tensor) -> bool:
        return is_static(tensor, self._static)

    def _original_input(self, user: Node, position: int) -> Tensor:
        inputs = self._inputs.get(user, [])
        return inputs[position] if position < len(inputs) else user.inputs[position]

    def _trail(self, tensor: Tensor) -> Iterator[Tensor]:
        yield tensor
        while tensor in self._successors:
            yield (tensor := self._successors[tensor])


def is_alive(node: Node) -> bool:
    return node.graph.nodes.get(node.name) is node


def definitions(model: Model) -> Callable[[Tensor], Tensor]:
    """Leads from a value that is handed into loops and branches to where it is made."""
    found: dict[Tensor, set[Tensor]] = defaultdict(set)
    for loop in (loop for graph in model.graphs() for loop in loops_of(graph)):
        for tensor in (skip_identities(t) for node in loop.operations for t in node.inputs):
            if (source := loop.resolve(tensor)) != tensor:
                found[tensor].add(source)
    # Two loops may share a body, and give it different values.
    outer = {tensor: sources.pop() for tensor, sources in found.items() if len(sources) == 1}

    def definition(tensor: Tensor) -> Tensor:
        while (tensor := skip_identities(tensor)) in outer or tensor.op in _RELAYS:
            tensor = outer.get(tensor) or tensor.node.inputs[0]
        return tensor

    return definition


def is_static(tensor: Tensor, known: dict[Node, bool]) -> bool:
    """Whether it is made of constants and variables alone. `known` caches the answers.

    Whether such a tensor has been folded depends on its size, so a pattern never looks inside.
    """
    for node in post_order([tensor.node], _value_operands, skip=known):
        if node.op in (*VARIABLE_OPS, "ReadVariableOp") or node.dtypes == (tf.resource,):
            known[node] = True
        else:
            operands = all(known.get(operand, False) for operand in _value_operands(node))
            known[node] = operands and (node.op in _RELAYS or is_pure(node))
    return known[tensor.node]


def _value_operands(node: Node) -> list[Node]:
    return [tensor.node for tensor in node.inputs[: 1 if node.op in _RELAYS else None]]
