"""Decides how each table is stored, given a way to try a choice."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from opweld.plans.tables import LARGEST_VALUE, Found, Storage, stored_bytes

# By table. One that is missing stays float32.
Storages = Mapping[str, Storage]
# Says what is wrong with a choice, if anything is.
Objection = Callable[[Storages], str | None]


@dataclass
class Choice:
    storages: dict[str, Storage] = field(default_factory=dict)
    # For each table that is wider than was asked.
    reasons: dict[str, str] = field(default_factory=dict)


def options_of(table: Found, asked: Storage) -> tuple[list[Storage], str | None]:
    """The storages that can hold the table, narrowest first, and why `asked` is not among them."""
    if table.obstacle:
        return [], table.obstacle
    if not math.isfinite(largest := table.largest()):
        return [], "it holds NaN or infinity"
    allowed: list[Storage] = ["int8", "float16"] if asked == "int8" else ["float16"]
    options = [storage for storage in allowed if largest <= LARGEST_VALUE[storage]]
    reason = None if asked in options else f"its values reach {largest:.3g}, past {asked}'s range"
    if "int8" in options and stored_bytes(table.shape, "int8") > 2 * math.prod(table.shape):
        options.remove("int8")
        reason = "its rows are so short that int8 and a scale would take more room than float16"
    return options, reason


def choose(
    options: Mapping[str, Sequence[Storage]], objection: Objection, most_trials: int
) -> Choice:
    """Narrows the tables in groups, halving a group that fails. Earlier tables go first."""
    narrowest = {name: own[0] for name, own in options.items() if own}
    if not narrowest or not objection(narrowest):
        return Choice(narrowest)
    choice, trials = Choice(), 1
    storages: tuple[Storage, ...] = ("float16", "int8")
    for storage in storages:
        names = [n for n, own in options.items() if storage in own and n not in choice.reasons]
        groups = deque([names] if names else [])
        while groups and trials < most_trials:
            group, trials = groups.popleft(), trials + 1
            tried = choice.storages | dict.fromkeys(group, storage)
            if not (problem := objection(tried)):
                choice.storages = tried
            elif len(group) == 1:
                choice.reasons[group[0]] = f"with it as {storage}, {problem}"
            else:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        untried = f"the {most_trials} trials were spent before it was tried alone as {storage}"
        choice.reasons |= {name: untried for group in groups for name in group}
    return choice
