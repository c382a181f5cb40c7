"""A pass describes columns as a tree of pieces, whose leaves are its own tensors.

`script.py` keeps the classes, and turns each field of type `Operand` into the number of a step.
"""

from collections.abc import Iterator
from dataclasses import Field, dataclass, fields
from typing import Any

# A step, or a format's own hashable handle of a tensor.
Operand = Any
# Marks a field for the passes alone, which the kernel is not given.
NOTE = {"note": True}


@dataclass(frozen=True, eq=False)
class Piece:
    pass


@dataclass(frozen=True, eq=False)
class Step(Piece):
    """Computed once for each request, however many pieces use it."""


def holds_operands(part: Field[Any]) -> bool:
    return "Operand" in str(part.type)


def walk(value: object, is_operand: bool = False) -> Iterator[object]:
    """The pieces and the tensors that `value` is made of, itself included."""
    if isinstance(value, tuple):
        for item in value:
            yield from walk(item, is_operand)
    elif isinstance(value, Piece):
        yield value
        for part in fields(value):
            if not part.metadata:
                yield from walk(getattr(value, part.name), holds_operands(part))
    elif is_operand and value is not None:
        yield value


def tensors_in(value: object) -> list[Any]:
    return list(dict.fromkeys(part for part in walk(value) if not isinstance(part, Piece)))
