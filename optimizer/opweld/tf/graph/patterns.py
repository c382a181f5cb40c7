"""Patterns that read like the model code they match, and the one matcher.

    x, w, b = variables("x w b")
    if found := match(sigmoid(x @ w + b), tensor):
        found[x], found[w].value
    else:
        found.reason

`op.Tile(x, [1, 4])` spells any other op, and `x.at[:, 0]` a slice. A pattern object used twice must
match the same tensor both times. Operands of commutative ops match in either order, and `Identity`
is looked through. A literal operand is an exact constant, but an axis may count from either end.
Attributes that follow from the inputs are free; every other one must be stated (as a value, a
predicate or `ANY`) or have its default.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.errors import LimitError
from opweld.tf.graph import opdefs
from opweld.tf.graph.axes import names_axes, same_axes
from opweld.tf.graph.nodes import Node, Tensor
from opweld.tf.graph.nodes import skip_identities as skip_identities
from opweld.tf.graph.slices import index_of, normalized

_COMMUTATIVE = frozenset(
    """Add AddV2 Equal LogicalAnd LogicalOr Maximum Minimum Mul NotEqual
    SquaredDifference""".split()  # noqa: SIM905
)
MAX_STEPS = 200_000
# What a tensor stands for. A loop's `resolve` lets a match cross the loop's boundary.
Through = Callable[[Tensor], Tensor]


def ANY(_: Any) -> bool:
    """Accepts every value of an attribute."""
    return True


def commutes(node: Node) -> bool:
    # Adding strings joins them.
    joins = node.op == "Add" and node.dtypes[0] == tf.string
    return node.op in _COMMUTATIVE and not joins


def uniform_value(tensor: Tensor) -> Any:
    """The value of a tensor that holds just one, however often; else None."""
    tensor = skip_identities(tensor)
    if tensor.op in ("ZerosLike", "OnesLike"):
        return b"" if tensor.dtype == tf.string else int(tensor.op == "OnesLike")
    if tensor.op == "Fill":
        return uniform_value(tensor.node.inputs[1])
    if tensor.op != "Const" or (value := tensor.value) is None or not value.size:
        return None
    return value.item(0) if (value == value.ravel()[:1]).all() else None


def _operator(*types: str, reflected: bool = False) -> Callable[["Pattern", Any], "Op"]:
    return lambda this, other: Op(types, (other, this) if reflected else (this, other))


class Pattern:
    """Its operators make the patterns of the ops that they make of tensors."""

    # Or NumPy would take `array * pattern` for its own.
    __array_ufunc__ = None

    __add__ = __radd__ = _operator("AddV2", "Add", "BiasAdd")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__ = _operator("RealDiv", "Div")
    __rtruediv__ = _operator("RealDiv", "Div", reflected=True)
    __matmul__ = _operator("MatMul", "BatchMatMul", "BatchMatMulV2")
    __and__, __or__ = _operator("LogicalAnd"), _operator("LogicalOr")
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")

    def __neg__(self) -> "Op":
        return Op(("Neg",), (self,))

    def __invert__(self) -> "Op":
        return Op(("LogicalNot",), (self,))

    @property
    def at(self) -> "_Slicer":
        return _Slicer(self)


@dataclass(frozen=True)
class _Slicer:
    source: Pattern

    def __getitem__(self, index: Any) -> "Op":
        wanted = index if isinstance(index, tuple) else (index,)

        def problem(node: Node) -> str | None:
            rank = node.inputs[0].rank
            found = index_of(node, rank)
            same = found is not None and found == normalized(wanted, rank)
            return None if same else f"expected the slice {wanted}, found {found}"

        masks = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        return Op(("StridedSlice",), (self.source, ...), {f"{m}_mask": ANY for m in masks}, problem)


@dataclass(eq=False)
class Var(Pattern):
    """Any tensor for which `where` holds. `name` describes it in a mismatch."""

    name: str = "a tensor"
    where: Callable[[Tensor], object] = ANY


@dataclass(eq=False)
class Constant(Pattern):
    """A constant whose value satisfies `where`."""

    name: str = "a constant"
    where: Callable[[Any], object] = ANY
    # The one value that `where` accepts, if there is one. Only then may an axis be respelled.
    literal: Any = None


@dataclass(eq=False)
class Op(Pattern):
    """Output 0 of an op; `pattern[i]` is output `i`. A last operand `...` accepts any others."""

    types: tuple[str, ...]
    operands: Sequence[Any]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # Says what else is wrong with a node, if anything.
    problem: Callable[[Node], str | None] | None = None

    def __post_init__(self) -> None:
        self.operands = [item if item is ... else as_pattern(item) for item in self.operands]

    def __getitem__(self, index: int) -> "Output":
        return Output(self, index)


@dataclass(eq=False)
class Output(Pattern):
    op: Op
    index: int


class OneOf(Pattern):
    """The first alternative with which the whole pattern matches."""

    def __init__(self, *alternatives: Any) -> None:
        self.alternatives = [as_pattern(alternative) for alternative in alternatives]


def variables(names: str) -> list[Var]:
    return [Var(name) for name in names.split()]


def root_ops(pattern: Pattern) -> tuple[str, ...]:
    """The op types at which a match can end; none if it can end anywhere."""
    if isinstance(pattern, OneOf):
        each = [root_ops(alternative) for alternative in pattern.alternatives]
        return sum(each, ()) if all(each) else ()
    pattern = pattern.op if isinstance(pattern, Output) else pattern
    return pattern.types if isinstance(pattern, Op) else ()


def as_pattern(operand: Any) -> Pattern:
    if isinstance(operand, Pattern):
        return operand
    if isinstance(operand, Tensor):
        wanted = skip_identities(operand)
        return Var(operand.name, lambda tensor: skip_identities(tensor) == wanted)
    return Constant(f"the constant {operand!r}", lambda value: equals(value, operand), operand)


def equals(value: Any, literal: Any) -> bool:
    """Whether an array has the literal's shape and values. Floats round to the array's type."""
    wanted = np.asarray(literal, object if value.dtype == object else None)
    if value.dtype.kind == "f" and wanted.dtype.kind in "fiu":
        wanted = wanted.astype(value.dtype)
    return bool(np.array_equal(value, wanted))


def uniform(number: float) -> Constant:
    """A constant of any shape that holds only `number`. Mind that its shape may broadcast."""
    return Constant(
        f"a constant of all {number}",
        lambda value: value.size and equals(value, np.full(value.shape, number)),
    )


def maybe(wrap: Callable[[Pattern], Pattern], inner: Any) -> OneOf:
    """`wrap(inner)`, or else `inner` alone."""
    inner = as_pattern(inner)
    return OneOf(wrap(inner), inner)


class _OpFactory:
    """`op.Mul(a, b)` is a pattern; `op["Div", "RealDiv"](a, b)` allows either op."""

    def __getitem__(self, types: tuple[str, ...]) -> Callable[..., Op]:
        return lambda *operands, **attrs: Op(types, operands, attrs)

    def __getattr__(self, name: str) -> Callable[..., Op]:
        return self[(name,)]


op = _OpFactory()
sigmoid, tanh, relu = op.Sigmoid, op.Tanh, op.Relu


def filled_like(tensor: Any, number: float) -> Pattern:
    """`ones_like(tensor)` or `zeros_like(tensor)` in any spelling, which needs no known rank."""
    tensor = as_pattern(tensor)
    value = Var(f"all {number}", lambda found: uniform_value(found) == number)
    like = [op[("OnesLike" if number else "ZerosLike",)](tensor)] if number in (0, 1) else []
    return OneOf(*like, op.Fill(op.Shape(tensor, out_type=ANY), value))


@dataclass(frozen=True)
class Match:
    """What each pattern matched. For an `Op`, that is its node's output 0."""

    bindings: Mapping[Pattern, Tensor]

    @property
    def root(self) -> Tensor:
        """Where the match ends, which is bound first."""
        return next(iter(self.bindings.values()))

    @property
    def name(self) -> str:
        return self.root.node.name

    def __getitem__(self, pattern: Pattern) -> Tensor:
        return self.bindings[pattern]

    def __contains__(self, pattern: Pattern) -> bool:
        return pattern in self.bindings

    def get(self, pattern: Pattern) -> Tensor | None:
        """None for a pattern in an alternative that was not taken."""
        return self.bindings.get(pattern)

    @property
    def nodes(self) -> list[Node]:
        matched = (t.node for pattern, t in self.bindings.items() if isinstance(pattern, Op))
        return list(dict.fromkeys(matched))


@dataclass(frozen=True)
class Mismatch:
    """The attempt that got furthest. `progress` counts the patterns that it had matched."""

    node: Node
    reason: str
    progress: int

    def __bool__(self) -> Literal[False]:
        return False


def match(pattern: Pattern, tensor: Tensor, through: Through = skip_identities) -> Match | Mismatch:
    return next(search([(pattern, tensor)], through=through))


# What is left to match, as a linked list, so that alternatives share their tails.
_Goals = tuple[Pattern, Tensor, "_Goals"] | None


def search(
    goals: Sequence[tuple[Pattern, Tensor]],
    bindings: Mapping[Pattern, Tensor] | None = None,
    max_steps: int = MAX_STEPS,
    steps: Iterator[int] | None = None,
    through: Through = skip_identities,
) -> Iterator[Match | Mismatch]:
    """Every way to match all the goals while extending `bindings`; if none, one `Mismatch`.

    Searches that share one counter as `steps` share `max_steps` too.
    """
    bound = dict(bindings or {})
    choices: list[tuple[_Goals, int]] = [(_push(goals, None), len(bound))]
    closest: Mismatch | None = None
    matched, steps = False, steps or count(1)
    while choices:
        pending, kept = choices.pop()
        while len(bound) > kept:
            bound.popitem()
        while pending is not None:
            if next(steps) > max_steps:
                raise LimitError(f"the pattern was still backtracking after {max_steps} steps")
            pattern, tensor, rest = pending
            outcome = _step(pattern, tensor, bound, through)
            if isinstance(outcome, str):
                if closest is None or len(bound) > closest.progress:
                    closest = Mismatch(tensor.node, outcome, len(bound))
                break
            choices += [(_push(way, rest), len(bound)) for way in reversed(outcome[1:])]
            pending = _push(outcome[0], rest)
        else:
            matched = True
            yield Match(dict(bound))
    if closest is not None and not matched:
        yield closest


def _push(goals: Sequence[tuple[Pattern, Tensor]], rest: _Goals) -> _Goals:
    for pattern, tensor in reversed(goals):
        rest = (pattern, tensor, rest)
    return rest


def _step(
    pattern: Pattern, tensor: Tensor, bound: dict[Pattern, Tensor], through: Through
) -> str | list[list[tuple[Pattern, Tensor]]]:
    """Binds one pattern. Gives the alternative lists of further goals, or why it cannot."""
    source = through(tensor)
    if source != skip_identities(tensor):
        tensor = source
    if isinstance(pattern, Op | Output):
        return _step_into_op(pattern, tensor if tensor.op in root_ops(pattern) else source, bound)
    if pattern in bound:
        return [[]] if through(bound[pattern]) == source else _reused(bound[pattern], source)
    if isinstance(pattern, OneOf):
        bound[pattern] = tensor
        return [[(alternative, tensor)] for alternative in pattern.alternatives]
    if isinstance(pattern, Constant):
        tensor, value = source, source.value
        if value is None or not pattern.where(value):
            found = source.op if value is None or value.size > 8 else repr(value.tolist())
            return f"expected {pattern.name}, found {found}"
    elif isinstance(pattern, Var) and not pattern.where(tensor):
        return f"expected {pattern.name}, found {source.op}"
    bound[pattern] = tensor
    return [[]]


def _step_into_op(
    output: Op | Output, tensor: Tensor, bound: dict[Pattern, Tensor]
) -> str | list[list[tuple[Pattern, Tensor]]]:
    pattern, index = (output, 0) if isinstance(output, Op) else (output.op, output.index)
    node = tensor.node
    if node.op not in pattern.types:
        return f"expected {' or '.join(pattern.types)}, found {node.op}"
    if tensor.index != index:
        return f"expected output {index} of {node.op}, found output {tensor.index}"
    if pattern in bound and bound[pattern].node is not node:
        return _reused(bound[pattern], tensor)
    if output is not pattern:
        bound.setdefault(output, tensor)
    if pattern in bound:
        return [[]]
    operands = [operand for operand in pattern.operands if operand is not ...]
    surplus = len(node.inputs) - len(operands)
    if surplus < 0 or (surplus and len(operands) == len(pattern.operands)):
        return f"expected {len(operands)} inputs of {node.op}, found {len(node.inputs)}"
    if problem := _attr_problem(pattern, node) or (pattern.problem and pattern.problem(node)):
        return problem
    bound[pattern] = node[0]
    for position, operand in enumerate(operands):
        if names_axes(node, position) and _is_respelled(operand, node, node.inputs[position]):
            bound.setdefault(operand, skip_identities(node.inputs[position]))
            operands[position] = Var()
    orders = [node.inputs]
    swaps = commutes(node) or (node.op == "BiasAdd" and "AddV2" in pattern.types)
    if swaps and node.inputs[0] != node.inputs[1]:
        orders.append(node.inputs[::-1])
    return [list(zip(operands, order, strict=False)) for order in orders]


def _is_respelled(pattern: Pattern, node: Node, axes: Tensor) -> bool:
    if not isinstance(pattern, Constant) or pattern.literal is None:
        return False
    found = skip_identities(axes).value
    return found is not None and same_axes(node, found, pattern.literal)


def _reused(earlier: Tensor, found: Tensor) -> str:
    return f"expected {earlier.name} again, found {found.name}"


def _attr_problem(pattern: Op, node: Node) -> str | None:
    implied, defaults = opdefs.implied_attrs(node.op), opdefs.defaults(node.op)
    for name, value in sorted(node.attrs.items()):
        wanted = pattern.attrs.get(name, defaults.get(name))
        if name not in pattern.attrs and (name.startswith("_") or name in implied):
            continue
        if isinstance(wanted, AttrValue):
            if wanted == value:
                continue
            wanted = opdefs.decode(wanted)
        elif name in pattern.attrs:
            found = node.attr(name)
            if wanted(found) if callable(wanted) else wanted == found:
                continue
        if not (names_axes(node, name) and same_axes(node, node.attr(name), wanted)):
            expected = "" if wanted is None or callable(wanted) else f", not {wanted!r}"
            return f"{node.op} has {name}={node.attr(name)!r}{expected}"
    return None
