"""Which weights are to be stored in fewer bits. See `opweld.plans.tables`."""

from tensorflow.core.framework.attr_value_pb2 import AttrValue

from opweld.plans.tables import Mark
from opweld.tf.graph.nodes import Tensor

_ATTR = "_opweld_tables"


def mark_of(weight: Tensor) -> Mark | None:
    attrs = weight.node.attrs
    return Mark.parse(attrs[_ATTR].s) if _ATTR in attrs else None


def set_mark(weight: Tensor, mark: Mark | None) -> None:
    attrs = {name: value for name, value in weight.node.attrs.items() if name != _ATTR}
    weight.node.attrs = attrs | ({_ATTR: AttrValue(s=str(mark).encode())} if mark else {})
