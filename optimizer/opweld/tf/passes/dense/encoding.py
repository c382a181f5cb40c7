"""Writes a finished program into the graph."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import Tensor
from opweld.tf.graph.weights import Weight
from opweld.tf.passes.dense.program import Program, Step, Value


def add_dense_op(graph: Graph, program: Program, result: Value) -> Tensor:
    last = program.stored(result)
    steps = _with_biases(_needed(program.steps, last))
    inputs = [step for step in steps if step.name == "input"]
    steps = inputs + [step for step in steps if step.name != "input"]
    numbers = {step: number for number, step in enumerate(steps)}
    weights = _Weights()

    def spell(step: Step) -> str:
        parameters = weights.locate(step) if step.name == "constant" else step.parameters
        words = [step.name, *(numbers[operand] for operand in step.operands)]
        return " ".join(map(str, [*words, ":", *parameters] if parameters else words))

    spelled = [spell(step) for step in steps]
    return graph.add(
        "OpweldDense",
        program.inputs,
        [weights.pool(), *weights.matrices],
        steps=spelled,
        shape=list(result.shape[program.batch_rank :]),
        batch_rank=program.batch_rank,
        groups=program.groups,
    )[0]


class _Weights:
    """Matrices stay where they are. Small constants share one input, as each input costs time."""

    def __init__(self) -> None:
        self.matrices: dict[Tensor, int] = {}
        self._pooled: list[NDArray[np.float32]] = [np.zeros(0, np.float32)]
        self._pool_size = 0

    def pool(self) -> NDArray[np.float32]:
        return np.concatenate(self._pooled)

    def locate(self, step: Step) -> tuple[int, ...]:
        group_stride = step.width if step.parameters[0] > 1 else 0
        if isinstance(step.source, Weight):
            number = self.matrices.setdefault(step.source.source, len(self.matrices) + 1)
            return number, 0, step.width, group_stride
        start = self._pool_size
        self._pooled.append(np.asarray(step.source).ravel())
        self._pool_size += self._pooled[-1].size
        return 0, start, step.width, group_stride


def _needed(steps: list[Step], last: Step) -> list[Step]:
    """The steps that `last` and the checks need, constants first and `last` at the end."""
    needed = {last, *(step for step in steps if step.name in ("input", "same_batch"))}
    for step in reversed(steps):
        if step in needed:
            needed.update(step.operands)
    kept = [step for step in steps if step in needed]
    return sorted(kept, key=lambda step: (step.name != "constant", step is last))


def _with_biases(steps: list[Step]) -> list[Step]:
    """Moves the addition of a bias into the product before it."""
    readers = Counter(operand for step in steps for operand in step.operands)
    absorbed = set()
    for step in (step for step in steps if step.name == "add"):
        product, bias = sorted(step.operands, key=lambda operand: operand.name == "constant")
        plain = product.name == "matmul" and len(product.operands) == 2 and readers[product] == 1
        if plain and bias.name == "constant" and bias.width == product.parameters[1]:
            step.name, step.parameters = product.name, product.parameters
            step.operands = (*product.operands, bias)
            absorbed.add(product)
    return [step for step in steps if step not in absorbed]
