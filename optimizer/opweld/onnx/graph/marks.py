"""Which constants are to be stored in fewer bits. See `opweld.plans.tables`."""

import onnx_ir as ir

from opweld.plans.tables import Mark

_KEY = "opweld.tables"


def mark_of(value: ir.Value | None) -> Mark | None:
    text = None if value is None else value.metadata_props.get(_KEY)
    return Mark.parse(text) if text else None


def set_mark(value: ir.Value, mark: Mark | None) -> None:
    value.metadata_props.pop(_KEY, None)
    if mark:
        value.metadata_props[_KEY] = str(mark)
