"""Decides, op by op, what a program can compute."""

from dataclasses import dataclass

import tensorflow as tf

from opweld.tf.graph.effects import is_pure
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import Weight, weight_of
from opweld.tf.passes.dense import arithmetic, layout, products
from opweld.tf.passes.dense.idioms import idiom_ending_in
from opweld.tf.passes.dense.program import Lowering, Program, UnsupportedError, Value, need

RULES = arithmetic.RULES | layout.RULES | products.RULES
_CARRIED_TYPES = (tf.float32, tf.bool, tf.int32, tf.int64)


@dataclass(frozen=True)
class Member:
    """A tensor that a program can compute."""

    lowering: Lowering
    batch_rank: int
    # The operands that are not weights, each with the shape of one example.
    operands: dict[Tensor, tuple[int, ...]]
    multiplies: bool = False

    def add_to(self, program: Program, values: dict[Tensor, Value]) -> Value:
        """Operands that `values` lacks become inputs of the program."""
        for operand, shape in self.operands.items():
            if operand not in values:
                values[operand] = program.input(operand, shape)
        arguments: list[Value | Weight | None] = [
            values[operand] if operand in self.operands else weight_of(operand)
            for operand in self.lowering.operands
        ]
        return self.lowering.apply(program, *arguments)


def as_member(tensor: Tensor, max_product: float) -> Member:
    """Raises `UnsupportedError` unless a program computes what the op does, on every request."""
    node, guards = tensor.node, tensor.node.graph.guards
    need(is_pure(node), "it reads a variable that changes")
    need(not (guards.is_gated(node) and guards.controls(tensor)), "it runs only conditionally")
    if node.op == "Reshape" and (idiom := idiom_ending_in(tensor)):
        try:
            return _tried(tensor, idiom, max_product)
        except UnsupportedError:
            pass  # It may still do as a plain reshape.
    return _tried(tensor, RULES[node.op](tensor), max_product)


def _tried(tensor: Tensor, lowering: Lowering, max_product: float) -> Member:
    """Lowers the op alone, and holds the outcome to shape inference."""
    weights = {t: weight for t in lowering.operands if (weight := weight_of(t))}
    dtypes = [weights[t].dtype if t in weights else t.dtype for t in [tensor, *lowering.operands]]
    need(all(dtype in _CARRIED_TYPES for dtype in dtypes), "it is not float32")
    shapes = {t: t.shape or () for t in lowering.operands if t not in weights}
    need(shapes, "its operands are all constant")
    if lowering.first_shape:
        shapes[lowering.operands[0]] = lowering.first_shape
    wanted = tensor.shape or ()
    rank = max(map(_batch_rank, [wanted, *shapes.values()]))
    need(all(len(s) >= rank for s in [wanted, *shapes.values()]), "a shape is unknown or too short")
    inner = {t: tuple(size or 0 for size in shape[rank:]) for t, shape in shapes.items()}

    program = Program(rank)
    try:
        value = Member(lowering, rank, inner).add_to(program, {})
    except (ValueError, IndexError) as error:
        raise UnsupportedError(f"its shapes do not fit: {error}") from None
    need(value.shape == (1,) * rank + wanted[rank:], "it works across the batch")
    need(program.groups in (1, wanted[0]), "it works across the batch")
    program.stored(value)
    work = sum(step.multiply_adds for step in program.steps)
    need(work <= max_product, "TensorFlow's own kernel suits a product this large")
    return Member(lowering, rank, inner, multiplies=work > 0)


def _batch_rank(shape: tuple[int | None, ...]) -> int:
    """The first axis counts examples, and so does every axis up to the last of unknown size."""
    return 1 + max((axis for axis, size in enumerate(shape) if size is None), default=0)
