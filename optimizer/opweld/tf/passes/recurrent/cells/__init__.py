"""The kinds of cell. Each module here recognizes one, and is found without being listed.

A module has `FORMULA`, for the report, and `read(algebra, h, updates)`. `updates` gives the new
value of each state of the loop. `read` returns None unless the new value of `h` has the outline of
its cell's output, and raises `MissError` if the details then differ.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from opweld.plans.recurrent import Cell
from opweld.tf.graph.nodes import Tensor
from opweld.tf.passes.recurrent.reads import Read


@dataclass(frozen=True)
class Reading:
    """A cell, and the tensors in the body that it takes. `name` is the user's word for it."""

    name: str
    cell: Cell
    inputs: tuple[Tensor, ...]
    states: tuple[Tensor, ...]
    scores: Read | None = None


@cache
def kinds() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
