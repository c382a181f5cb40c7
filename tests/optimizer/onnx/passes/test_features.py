import numpy as np
import pytest

from tests.support.onnx_features import (
    matrix_requests,
    one_matrix,
    separate_inputs,
    separate_requests,
)
from tests.support.onnx_graphs import Optimized, parse, with_weights


@pytest.mark.parametrize("dtype", [np.int64, np.int32])
def test_an_input_for_each_feature(dtype):
    result = Optimized(separate_inputs(dtype.__name__), "merge_features")
    assert (result.ops["Gather"], result.ops["Unsqueeze"]) == (2, 0)
    assert result.agrees_on(separate_requests(dtype)) == 4


@pytest.mark.parametrize("order", [range(5), (3, 0, 4, 1, 2)])
def test_columns_of_one_matrix(order):
    result = Optimized(one_matrix(order), "merge_features")
    assert result.ops["Cast"] == 1
    assert result.ops["Gather"] + result.ops["Slice"] == 4
    assert result.agrees_on(matrix_requests()) >= 4


def test_a_large_table_is_not_copied(monkeypatch):
    monkeypatch.setattr("opweld.onnx.passes.features._MAX_TABLE_BYTES", 60)
    result = Optimized(one_matrix((0, 1, 3, 4, 2)), "merge_features")
    assert result.rewrites
    assert "t2" in {tensor.name for tensor in result.proto.graph.initializer}
    assert result.agrees_on(matrix_requests()) == 4


def test_an_opset_that_is_too_old_is_named():
    result = Optimized(one_matrix(opset=11), "merge_features")
    assert not result.rewrites
    assert "opset 12" in result.reasons


def test_sequences_joined_step_by_step_stay():
    nodes = " ".join(f"e{n} = Gather(t{n}, i)" for n in range(4))
    text = (
        f"g (int64[B,3] i) => (float[B,3,8] y) {{ {nodes} y = Concat<axis = 2>(e0, e1, e2, e3) }}"
    )
    model = with_weights(parse(text), **{f"t{n}": (5, 2) for n in range(4)})
    assert not Optimized(model, "merge_features").rewrites
