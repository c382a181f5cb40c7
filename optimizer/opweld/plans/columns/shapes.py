"""The ops that change only a shape.

A server does not hold requests to the declared shapes. So a plan keeps the views that it replaces,
and the kernel accepts a shape if they would have.
"""

import typing
from dataclasses import dataclass

# In a reshape, the size that is left over, and the size that the same axis had before.
REST, KEEP = -1, -2


@dataclass(frozen=True)
class Move:
    """`expand` and `squeeze` take axes, and the others sizes. To `ensure`, -1 is any size."""

    op: typing.Literal["expand", "squeeze", "reshape", "ensure"]
    numbers: tuple[int, ...]


Moves = tuple[Move, ...]


def keeping(axes: int, *sizes: int) -> Move:
    """A reshape of all but the first `axes`."""
    return Move("reshape", (KEEP,) * axes + sizes)


def of_rank(rank: int) -> Move:
    return Move("ensure", (-1,) * rank)
