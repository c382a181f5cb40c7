"""The plan of an `OpweldGru`, which the first release wrote."""

from collections.abc import Mapping
from typing import Any

from opweld.plans.recurrent import Cell, Direction, Lengths, Operand, Recurrence


def upgrade(attrs: Mapping[str, Any]) -> Recurrence:
    ranks, broadcasts, padding = attrs["_ranks"], attrs["broadcasts"], attrs["Tpadding"]
    names = ("input_weights", "state_weights", "biases", "reset_after", "reads", "writes", "pads")
    lists, directions = zip(*(attrs[name] for name in names), strict=True), []
    for position, (w, u, b, after, *words) in enumerate(lists, 1 + len(padding)):
        bias, reset_bias = b[: 3 * len(u)], b[3 * len(u) :] if after else None
        parameters = {"state_weights": u, "reset_bias": reset_bias, "takes_candidate": False}
        # A scalar stood for a state of zeros.
        initial = () if ranks[position] == 0 else (position,)
        cell = Cell("gru", (len(u),), w, bias, parameters)
        directions.append(Direction(cell, initial, *(word.decode() for word in words)))
    masked = list(padding) == ["bool"]
    mask_axes = ("tb" if attrs["mask_time_major"] else "bt") + "f" * (masked and ranks[1] == 3)
    reverses = b"backward_within_length" in (*attrs["reads"], *attrs["writes"])
    return Recurrence(
        tuple(directions),
        Operand(0, "tbf" if attrs["time_major"] else "btf", broadcasts),
        {b"time_major": "tbf", b"batch_major": "btf", b"last": "bf"}[attrs["result"]],
        mask=Operand(1, mask_axes, broadcasts) if masked else None,
        lengths=Lengths(1, "b", checked=reverses) if padding and not masked else None,
        needs_a_step=attrs["needs_a_step"],
    )
