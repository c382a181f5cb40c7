import numpy as np
import pytest

from tests.support.onnx_graphs import Optimized, parse, with_weights

CONSTANTS = "int64[1] one = {1}, int64[2] flat = {-1, 6}"
TOWER = """e = Gather(table, ids) f = Reshape(e, flat) m = ReduceMean<keepdims = 0>(e, one)
    c = Concat<axis = 1>(f, m) p = Gemm(c, first, b) user = Relu(p)"""
JOINED = "x = Concat<axis = 1>(item, user, item) y = Gemm<transB = 1>(x, second, b)"


def optimized(nodes, rows="1", spread="Expand"):
    text = f"""g (int64[{rows},3] history, float[N,2] item) => (float[N,4] y) <{CONSTANTS}>
        {{ n = Shape<end = 1>(item) s = Concat<axis = 0>(n, one)
        ids = {spread}(history, s) {nodes} }}"""
    model = with_weights(parse(text), table=(5, 2), first=(8, 4), second=(4, 8), b=(4,), row=(5, 4))
    random = np.random.default_rng(0)
    requests = [
        {"history": random.integers(5, size=(u, 3)), "item": random.random((n, 2), np.float32)}
        for u, n in ((1, 5), (1, 1), (5, 5), (5, 1), (2, 5))
    ]
    result = Optimized(model, "expand_users_late")
    assert result.agrees_on(requests) >= 1
    return result


@pytest.mark.parametrize(("rows", "spread"), [("1", "Expand"), ("1", "Tile"), ("N", "Expand")])
def test_the_users_tower_and_its_share_of_the_next_layer_run_once(rows, spread):
    result = optimized(f"{TOWER} {JOINED}", rows, spread)
    assert not {"Expand", "Tile"} & set(result.ops)
    assert result.rewrites["products split between the user and the candidates"] == 1


@pytest.mark.parametrize(
    "nodes", ["y = Softmax<axis = 0>(user)", "y = Add(user, row)", "y = CumSum(user, one)"]
)
def test_the_expansion_stops_at_what_tells_rows_apart(nodes):
    result = optimized(f"{TOWER} {nodes}")
    assert result.rewrites["products on the user's side run once"] == 1
    assert result.proto.graph.node[-2].op_type == "Expand"


def test_several_users_repeated_in_turn_stay():
    assert not optimized(f"{TOWER} {JOINED}", "N", "Tile").rewrites


def test_nothing_moves_without_a_product_to_save():
    assert not optimized("e = Gather(row, ids) y = ReduceSum<keepdims = 0>(e, one)").rewrites
