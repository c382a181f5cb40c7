"""How a loop walks over time: what it reads, how long it runs and what it collects.

`TensorArray` and `TensorList` ops spell these differently, and only this module knows how.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from opweld.plans.sizes import Dim
from opweld.tf.graph.loops import Carried, Loop
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.patterns import ANY, OneOf, Var, match, maybe, op, search, variables
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.graph.shape_rules import integers

_ELEMENTS = dict.fromkeys(("dtype", "element_dtype", "element_shape"), ANY)
_SETTINGS = ("dynamic_size", "clear_after_read", "identical_element_shapes", "tensor_array_name")
_array = partial(op.TensorArrayV3, **_ELEMENTS, **dict.fromkeys(_SETTINGS, ANY))


@dataclass(frozen=True)
class Read:
    """A tensor outside the loop, of which each iteration reads the next step."""

    sequence: Tensor
    axes: str
    # The size of the axis "f", where there is one and it is fixed.
    width: int | None

    def size(self, axis: str) -> Dim | None:
        dims = self.sequence.dims
        return dims[self.axes.index(axis)] if dims and len(dims) == len(self.axes) else None


@dataclass(frozen=True)
class Duration:
    """The loop runs `steps` times, or until it has passed the `longest` row, if that is sooner."""

    steps: Dim
    fixed: int | None
    longest: Tensor | None


@dataclass(frozen=True)
class Collected:
    """A value that the loop writes down on each step, and the nodes outside that stack them."""

    value: Tensor
    write: Node
    stacks: list[Node]
    # Whether each step overwrites the one before.
    only_last: bool
    # Whether there is a stack even after no steps, which takes a fixed element shape.
    may_be_empty: bool


def read_step(loop: Loop, tensor: Tensor) -> Read | None:
    """None if the tensor is no element of a list or an array."""
    x, (t, indices), array = loop.outer, variables("t indices"), _array(Var())
    unstacked = OneOf(
        op.TensorListGetItem(op.TensorListFromTensor(x, ...), t, ..., **_ELEMENTS),
        op.TensorArrayReadV3(
            array, t, op.TensorArrayScatterV3(array, indices, x, array[1]), **_ELEMENTS
        ),
    )
    if not (found := loop.match(unstacked, tensor)):
        return None
    need(loop.is_counter(found[t]), "it does not read the steps 0, 1, 2 and so on")
    shape = found[x].shape or (None, *(tensor.shape or (None, None)))
    width = (tensor.shape or shape)[-1] or shape[-1]
    read = Read(found[x], "tbf"[: len(shape)], width if len(shape) == 3 else None)
    whole = indices not in found or _counts_to(found[indices], read.size("t"))
    need(whole and len(shape) in (2, 3), "what it reads is not a whole batch of sequences")
    return read


def read_duration(loop: Loop, x: Read, lengths: Tensor | None) -> Duration:
    bounds = _bounds(loop, loop.condition)
    longest = None
    if lengths is not None:
        most = op.Max(lengths, OneOf([0], [-1], 0, op.Range(0, op.Rank(lengths), 1)))
        at_least_once = maybe(partial(op.Maximum, 1), most)
        if found := next((m for b in bounds if (m := loop.match(at_least_once, b))), None):
            longest, bounds = found[most], [bound for bound in bounds if bound != found.root]
    # Without lengths, `dynamic_rnn` runs to `min(steps, max(1, steps))`.
    idle = op.Maximum(Var(), Var(where=bounds.__contains__))
    bounds = [bound for bound in bounds if not loop.match(idle, bound)]
    sizes, steps = {_size(bound) for bound in bounds}, x.size("t")
    if steps is not None and sizes == {steps} and all(bound.value is None for bound in bounds):
        return Duration(steps, None, longest)
    fixed = [size for size in sizes if isinstance(size, int) and size > 0]
    need(fixed and len(fixed) == len(sizes), "it does not run once for each step of its input")
    return Duration(min(fixed), min(fixed), longest)


def _bounds(loop: Loop, condition: Tensor) -> list[Tensor]:
    """The numbers that the count of iterations must stay below."""
    (a, b), t = variables("a b"), loop.counter
    if found := loop.match(a & b, condition):
        return _bounds(loop, found[a]) + _bounds(loop, found[b])
    if found := loop.match(OneOf(t < a, a > t), condition):
        return _least_of(loop, found[a])
    raise MissError("its condition is not a count of 0, 1, 2 and so on up to a limit")


def _least_of(loop: Loop, bound: Tensor) -> list[Tensor]:
    a, b = variables("a b")
    if found := loop.match(op.Minimum(a, b), bound):
        return _least_of(loop, found[a]) + _least_of(loop, found[b])
    return [loop.resolve(bound)]


def _size(scalar: Tensor) -> Dim | None:
    return scalar.items[0] if scalar.rank == 0 and scalar.items else None


def _counts_to(indices: Tensor, size: Dim | None) -> bool:
    if (value := indices.value) is not None:
        return value.shape == (size,) and np.array_equal(value, np.arange(len(value)))
    has_size = Var(where=lambda limit: size is not None and limit.items == (size,))
    its_size = op.TensorArraySizeV3(_array(has_size), ...)
    return bool(match(op.Range(0, OneOf(its_size, has_size), 1), indices))


def read_collected(loop: Loop, carried: Carried, steps: Dim) -> Collected | None:
    """None if the carried value is no list or array that the loop fills."""
    size, shape, at, value, indices = variables("size shape at value indices")
    array, so_far = _array(size), carried.current
    write = OneOf(
        op.TensorListSetItem(so_far, at, value), op.TensorArrayWriteV3(array, at, value, so_far)
    )
    made = OneOf(op.TensorListReserve(shape, size, **_ELEMENTS), array[1])
    goals = [(write, carried.next), (made, carried.initial)]
    if not (found := next(search(goals, through=loop.resolve))):
        return None
    count = _size(found[size])
    only_last = count == 1 and integers(found[at]) == [0]
    each = count == steps and loop.is_counter(found[at])
    need(only_last or each, "it does not write one output for each step")

    stack = OneOf(
        op.TensorListStack(..., num_elements=lambda n: n in (-1, count), **_ELEMENTS),
        op.TensorArrayGatherV3(found[made].node[0], indices, ..., **_ELEMENTS),
    )
    users, stacks = [user for final in carried.finals for user in real_users(final)], []
    for user in users:
        taken = match(stack, user[0]) if user.dtypes else None
        if taken and (indices not in taken or _counts_to(taken[indices], count)):
            stacks.append(user)
    for user in users:
        only_stacked = user in stacks or _only_counts_for(user, stacks)
        need(only_stacked, f"its outputs are taken by {user}, and not just stacked")
    dims = integers(found[shape]) if shape in found else found[array].node.attr("element_shape")
    is_fixed = dims is not None and not {None, -1} & set(dims)
    return Collected(found[value], loop.resolve(carried.next).node, stacks, only_last, is_fixed)


def real_users(tensor: Tensor) -> list[Node]:
    """The users, with those of an `Identity` in its place."""
    return [
        node
        for user in tensor.users
        for node in (real_users(user[0]) if user.op == "Identity" else [user])
    ]


def _only_counts_for(node: Node, stacks: list[Node]) -> bool:
    """Whether this is the size in `gather(range(size))`, which is how `TensorArray` stacks."""
    return node.op == "TensorArraySizeV3" and all(
        user.op == "Range" and set(user[0].users) <= set(stacks) for user in node[0].users
    )
