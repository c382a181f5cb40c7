"""How rows of data make a request, judged by what the graph does with each input."""

from collections import defaultdict

from opweld.backend import Lists, RowLayout
from opweld.onnx.model import OnnxModel
from opweld.onnx.sampling.ranges import Ranges


def layout_of(model: OnnxModel) -> RowLayout:
    ranges = Ranges(model.ir_model)
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name, cut in ranges.offsets.items():
        role = "lengths" if cut.are_lengths else "row_splits" if cut.closed else "row_starts"
        parts[cut.ids][name] = role
    lists = [
        Lists([ids, *(w for w, other in ranges.as_long_as.items() if other == ids)], cuts)
        for ids, cuts in parts.items()
    ]
    found = {name: ranges.of_values(name)[None].padding for name in model.signature.inputs}
    return RowLayout(lists, padding={name: id_ for name, id_ in found.items() if id_})
