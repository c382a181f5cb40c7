"""How a loop walks over time: how long it runs, what it reads and what it collects.

`TensorArray` and `TensorList` ops spell these differently, and only this module knows how.
"""

from dataclasses import dataclass

import numpy as np

from opweld.plans.sizes import Dim
from opweld.tf.graph.loops import Carried, Loop
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import Var, match, maybe, op, skip_identities
from opweld.tf.graph.shape_rules import integers
from opweld.tf.passes.recurrent.reading import DiffersError, is_counter, listed

READS = ("TensorArrayReadV3", "TensorListGetItem")
WRITES = ("TensorArrayWriteV3", "TensorListSetItem")


@dataclass(frozen=True)
class Duration:
    """The loop runs `steps` times, or, if it `ends_early`, until the longest row has ended."""

    steps: Dim
    ends_early: bool


@dataclass(frozen=True)
class Collected:
    """A value that the loop writes down on each step, and the nodes outside that stack them."""

    value: Tensor
    stacks: list[Node]
    # Whether each step overwrites the one before.
    only_last: bool
    # Whether there is a stack even after no steps, which takes a fixed element shape.
    may_be_empty: bool


def sequence_read_by(loop: Loop, read: Tensor) -> Tensor:
    """The time-major tensor outside the loop, of which each iteration reads the next step."""
    container, index, flow = map(loop.resolve, read.node.inputs)
    if not is_counter(loop, index):
        raise DiffersError("it does not read the steps 0, 1, 2 and so on")
    if container.op == "TensorListFromTensor" and loop.is_outside(container):
        return container.node.inputs[0]
    if flow.op == "TensorArrayScatterV3" and loop.is_outside(flow):
        handle, indices, sequence, before = flow.node.inputs
        fresh = container.op == "TensorArrayV3" and skip_identities(before) == container.node[1]
        whole = fresh and sequence.dims and _counts_to(indices, sequence.dims[0], container)
        if whole and skip_identities(handle) == container:
            return sequence
    raise DiffersError("what it reads on each step is not simply a tensor, unstacked")


def read_duration(loop: Loop, x: Tensor, lengths: Tensor | None) -> Duration:
    bounds = _bounds(loop, loop.condition)
    early = [b for b in bounds if lengths is not None and _is_longest(b, lengths)]
    others = [bound for bound in bounds if bound not in early]
    sizes = {_size(bound) for bound in others if not _exceeds_another(bound, others)}
    available = x.dims[0] if x.dims else None
    fixed = [size for size in sizes if isinstance(size, int)]
    if fixed and len(fixed) == len(sizes) and min(fixed) > 0:
        return Duration(min(fixed), bool(early))
    if available is None or sizes != {available}:
        raise DiffersError("it does not run once for each step of its input")
    return Duration(available, bool(early))


def _bounds(loop: Loop, condition: Tensor) -> list[Tensor]:
    """The numbers that the count of iterations must stay below."""
    node = loop.resolve(condition).node
    if node.op == "LogicalAnd":
        return [bound for part in node.inputs for bound in _bounds(loop, part)]
    if node.op in ("Less", "Greater"):
        counter, bound = node.inputs if node.op == "Less" else node.inputs[::-1]
        if is_counter(loop, counter):
            return _least_of(loop, bound)
    raise DiffersError("its condition is not a count of 0, 1, 2 and so on up to a limit")


def _least_of(loop: Loop, bound: Tensor) -> list[Tensor]:
    bound = loop.resolve(bound)
    if bound.op == "Minimum":
        return [part for operand in bound.node.inputs for part in _least_of(loop, operand)]
    if bound.op != "Const" and not loop.is_outside(bound):
        raise DiffersError("its limit is computed inside it")
    return [bound]


def _exceeds_another(bound: Tensor, bounds: list[Tensor]) -> bool:
    """Without lengths, `dynamic_rnn` runs to `min(steps, max(1, steps))`."""
    return bound.op == "Maximum" and any(skip_identities(t) in bounds for t in bound.node.inputs)


def _is_longest(bound: Tensor, lengths: Tensor) -> bool:
    longest = op.Max(lengths, Var(where=lambda axes: integers(axes) in ([0], [-1])))
    # Without the rank of the lengths, `tf.reduce_max` computes the axes.
    longest_of_any_rank = op.Max(lengths, op.Range(0, op.Rank(lengths), 1))
    return any(
        match(maybe(lambda inner: op.Maximum(1, inner), pattern), bound)
        for pattern in (longest, longest_of_any_rank)
    )


def _size(scalar: Tensor) -> Dim | None:
    return scalar.items[0] if scalar.rank == 0 and scalar.items else None


def _counts_to(indices: Tensor, size: Dim, array: Tensor) -> bool:
    if (value := skip_identities(indices).value) is not None:
        return value.shape == (size,) and np.array_equal(value, np.arange(len(value)))
    limit = Var()
    if not (found := match(op.Range(0, limit, 1), indices)):
        return False
    if match(op.TensorArraySizeV3(array, Var()), found[limit]):
        return _size(array.node.inputs[0]) == size
    return _size(found[limit]) == size


def read_collected(loop: Loop, carried: Carried, steps: Dim) -> Collected:
    write, made = loop.resolve(carried.next).node, loop.resolve(carried.initial).node
    first, index, value, *flow = map(loop.resolve, write.inputs)
    if made.op == "TensorArrayV3" and flow:
        size, appends = _size(made.inputs[0]), first == made[0] and flow[0] == carried.current
        shape = made.attr("element_shape")
    elif made.op == "TensorListReserve" and not flow:
        size, appends = _size(made.inputs[1]), first == carried.current
        shape = [None if dim < 0 else dim for dim in integers(made.inputs[0]) or [-1]]
    else:
        raise DiffersError(f"it collects its outputs in {made}")
    only_last = size == 1 and listed(loop, index) == 0
    if not appends or not (only_last or (size == steps and is_counter(loop, index))):
        raise DiffersError("it does not write one output for each step")
    users = [user for final in carried.finals for user in real_users(final)]
    stacks = [user for user in users if _is_stack(user, made, 1 if only_last else steps)]
    for user in users:
        if user not in stacks and not _only_counts_for(user, stacks):
            raise DiffersError(f"its outputs are taken by {user}, and not just stacked")
    return Collected(value, stacks, only_last, shape is not None and None not in shape)


def real_users(tensor: Tensor) -> list[Node]:
    """The users, with those of an `Identity` in its place."""
    return [
        node
        for user in tensor.users
        for node in (real_users(user[0]) if user.op == "Identity" else [user])
    ]


def _is_stack(node: Node, made: Node, size: Dim) -> bool:
    if node.op == "TensorListStack":
        return node.attr("num_elements") in (-1, size)
    return (
        node.op == "TensorArrayGatherV3"
        and skip_identities(node.inputs[0]) == made[0]
        and _counts_to(node.inputs[1], size, made[0])
    )


def _only_counts_for(node: Node, stacks: list[Node]) -> bool:
    """Whether this is the size in `gather(range(size))`, which is how `TensorArray` stacks."""
    return node.op == "TensorArraySizeV3" and all(
        user.op == "Range" and set(user[0].users) <= set(stacks) for user in node[0].users
    )
