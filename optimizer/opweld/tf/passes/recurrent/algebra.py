"""Reads a loop body's matrices as linear forms, such as `x W + h U + b`.

Exports differ in where they concatenate, multiply, add and split. All of that is linear, so
`split([x, h] W + b)[1]` and `x W1 + b1 + split(h U)[0]` come out as the same kind of value.
"""

from collections.abc import Callable, Mapping
from functools import partial, reduce

from opweld.tf.graph.loops import Loop
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.patterns import ANY, Constant, OneOf, Var, op, uniform_value, variables
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.graph.shape_rules import integers
from opweld.tf.graph.slices import WHOLE, index_of, is_static
from opweld.tf.passes.recurrent.constants import LARGEST_WEIGHT_MIB, constant
from opweld.tf.passes.recurrent.linear import Linear
from opweld.tf.passes.recurrent.steps import Read

# Where the sliced operand stands among the inputs.
_SLICES = {"Slice": 0, "Split": 1, "SplitV": 0, "StridedSlice": 0}
_LAST_AXIS = Constant("the last axis", lambda axis: axis.tolist() in (1, -1))


class Algebra:
    """Forms over what the loop `reads`, over its states, and over gated values of them."""

    def __init__(
        self, loop: Loop, reads: Mapping[Tensor, Read], widths: Mapping[Tensor, int]
    ) -> None:
        self.loop, self.reads, self.widths = loop, reads, widths
        self._forms = {tensor: Linear.of(tensor, width) for tensor, width in widths.items()}
        # For each `sigmoid(gate) * value` that a form has met: the gate and the value.
        self.gated: dict[Tensor, tuple[Linear, Linear]] = {}

    def origin(self, tensor: Tensor) -> Tensor:
        """The tensor of which this one is some columns."""
        while (tensor := self.loop.resolve(tensor)).op in _SLICES and tensor not in self.reads:
            tensor = tensor.node.inputs[_SLICES[tensor.op]]
        return tensor

    def before(self, activation: str, tensor: Tensor, role: str) -> Linear:
        """The form to which `activation` was applied to give `tensor`."""
        tensor, argument = self.loop.resolve(tensor), Var()
        if self.origin(tensor) != tensor:
            return self._slice(tensor, partial(self.before, activation, role=role))
        if found := self.loop.match(op[activation,](argument), tensor):
            return self.form(found[argument])
        raise MissError(f"the {role} comes from {tensor.op}, not from {activation}")

    def form(self, tensor: Tensor) -> Linear:
        tensor = self.loop.resolve(tensor)
        if tensor not in self._forms:
            self._forms[tensor] = self._derive(tensor)
        return self._forms[tensor]

    def _derive(self, tensor: Tensor) -> Linear:
        loop, node, (a, b) = self.loop, tensor.node, variables("a b")
        weights = Var(where=lambda operand: constant(loop, operand) is not None)
        need(not loop.is_outside(tensor), f"a gate also takes {node.name}, from outside the loop")
        need(tensor not in self.reads, "its input is not a matrix of a fixed width")
        if self.origin(tensor) != tensor:
            return self._slice(tensor, self.form)
        if found := loop.match(a + weights, tensor):
            return self.form(found[a]).biased(constant(loop, found[weights]))
        if loop.match(OneOf(a + b, op.AddN(...)), tensor):
            return reduce(Linear.plus, map(self.form, node.inputs))
        if found := loop.match(op.MatMul(a, b, transpose_b=ANY), tensor):
            if (matrix := constant(loop, found[b])) is None:
                raise MissError(
                    f"the weights of {node.name} are not fixed, or exceed {LARGEST_WEIGHT_MIB} MiB"
                )
            return self.form(found[a]).times(matrix.T if node.attr("transpose_b") else matrix)
        if loop.match(op.ConcatV2(*(Var() for _ in node.inputs[1:]), _LAST_AXIS), tensor):
            return Linear.side_by_side([self.form(part) for part in node.inputs[:-1]])
        ones = Var(where=self._is_ones_for_each_row)
        if found := loop.match(a * ones, tensor):
            form = self.form(found[a])
            need((found[ones].shape or ())[1] == form.width, f"{node.name} broadcasts its operand")
            return form
        gate = Var(where=lambda operand: self.origin(operand).op == "Sigmoid")
        if found := loop.match(gate * b, tensor):
            reset, value = self.before("Sigmoid", found[gate], "reset gate"), self.form(found[b])
            need(reset.width == value.width, "the reset gate is not as wide as what it resets")
            self.gated[tensor] = reset, value
            return Linear.of(tensor, value.width)
        raise MissError(f"a gate depends on {node}, which is no product with weights and no bias")

    def _is_ones_for_each_row(self, tensor: Tensor) -> bool:
        """With dropout off, Keras may hand the loop a mask of ones."""
        rows = [read.size("b") for read in self.reads.values()]
        return uniform_value(tensor) == 1 and tensor.rank == 2 and (tensor.dims or ())[0] in rows

    def _slice(self, tensor: Tensor, read: Callable[[Tensor], Linear]) -> Linear:
        form = read(tensor.node.inputs[_SLICES[tensor.op]])
        start, stop = self._columns(tensor, form.width) or (0, 0)
        need(
            0 <= start < stop <= form.width, f"{tensor.node} does not take a fixed range of columns"
        )
        return form.columns(start, stop)

    def _columns(self, tensor: Tensor, width: int) -> tuple[int, int] | None:
        node, at, match = tensor.node, tensor.index, self.loop.match
        if match(op.Split(_LAST_AXIS, ..., num_split=lambda n: width % n == 0)[at], tensor):
            return at * width // len(node.dtypes), (at + 1) * width // len(node.dtypes)
        first, second = Constant(), Constant()
        if found := match(op.SplitV(Var(), first, _LAST_AXIS, num_split=ANY)[at], tensor):
            given = integers(found[first]) or []
            sizes = [width - sum(given) - 1 if size == -1 else size for size in given]
            return (sum(sizes[:at]), sum(sizes[: at + 1])) if sum(sizes) == width else None
        if found := match(op.Slice(Var(), first, second), tensor):
            match integers(found[first]), integers(found[second]):
                case [0, start], [-1, size]:
                    return start, width if size == -1 else start + size
        elif node.op == "StridedSlice" and (index := index_of(node, 2)) and is_static(index):
            match index:
                case [rows, slice(step=None) as columns] if rows == WHOLE:
                    return columns.indices(width)[:2]
        return None
