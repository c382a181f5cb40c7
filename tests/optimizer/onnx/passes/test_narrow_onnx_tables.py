"""A narrowed model must equal the original with its tables rounded."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array, to_array

from opweld.catalogue import CATALOGUE
from opweld.onnx.passes import tables
from tests.support.narrow_tables import noise, rounded
from tests.support.onnx_bags import Spelling, bag_model, bag_requests
from tests.support.onnx_features import separate_inputs, separate_requests
from tests.support.onnx_graphs import answer, load, parse, served, with_weights

MODELS = {
    "features": lambda: (separate_inputs(), separate_requests()),
    "bags": lambda: (bag_model(Spelling()), bag_requests([Spelling()], 20, wild=False)),
}


@pytest.mark.parametrize("storage", ["float16", "int8"])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("target", "passes"),
    [
        ("native", []),
        ("native", ["replace_bags", "merge_features"]),
        ("onnxruntime", ["fuse_columns"]),
    ],
)
def test_rows_are_widened_as_they_are_read(tmp_path, storage, kind, target, passes):
    proto, requests = MODELS[kind]()
    model = load(proto)
    CATALOGUE["canonicalize"].apply(model, target)
    names = {table.name for table in tables.find(model)[:4]}
    tables.mark(model, dict.fromkeys(names, storage))
    model = model.copy()
    for name in passes:
        CATALOGUE[name].apply(model, target)
    assert tables.store(model, tmp_path) == names != set()
    result = onnx.load(model.save(tmp_path).path)

    assert storage in {to_array(tensor).dtype.name for tensor in result.graph.initializer}
    assert not names & {tensor.name for tensor in result.graph.initializer}
    assert (tmp_path / "lib").exists() == (target == "onnxruntime")
    for tensor in proto.graph.initializer:
        if tensor.name in names:
            tensor.CopyFrom(from_array(rounded(to_array(tensor), storage), tensor.name))
    before, after = served(proto), served(result)
    answers = [(answer(before, feeds), answer(after, feeds)) for feeds in requests]
    assert any(want for want, _ in answers)
    for want, got in answers:
        for wanted, found in zip(want or (), got or (), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-6, strict=True)


def test_a_table_that_is_also_read_whole_says_so():
    text = "g (int64[n] i) => (float[n, 16] y) { r = Gather(t, i) y = MatMul(r, t) }"
    [table] = tables.find(load(with_weights(parse(text), t=noise(1, 16))))
    assert table.obstacle == "MatMul reads it whole"
