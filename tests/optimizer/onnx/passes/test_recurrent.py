import numpy as np
import pytest

from tests.support.onnx_graphs import Optimized, parse, with_weights

RECURRENT = "ai.opweld::OpweldRecurrent"
CONSTANTS = "int64[1] second = {1}, int64[3] joined = {0, 0, -1}"


def layer(
    op, direction="forward", extra="", operands="b", results="all, last", after="", outputs=None
):
    count, gates = 1 + (direction == "bidirectional"), {"GRU": 9, "LSTM": 12}[op]
    named = [name for name in results.split(", ") if name != '""']
    outputs = outputs or ", ".join(f"float[?,?,?{',?' * (n == 'all')}] {n}" for n in named)
    text = f"""g (float[B,T,2] x, int32[B] lengths, float[{count},B,3] h) => ({outputs})
        <{CONSTANTS}> {{ t = Transpose<perm = [1, 0, 2]>(x)
        {results} = {op}<hidden_size = 3, direction = "{direction}"{extra}>(t, w, r, {operands})
        {after} }}"""
    shapes = {
        "w": (count, gates, 2),
        "r": (count, gates, 3),
        "b": (count, 2 * gates),
        "p": (count, 9),
    }
    result = Optimized(with_weights(parse(text), **shapes), "fuse_gru", target="onnxruntime")
    random = np.random.default_rng(0)
    x, h = (random.normal(size=shape).astype(np.float32) for shape in ((4, 5, 2), (count, 4, 3)))
    lengths = ([5, 2, 0, 1], [5, 5, 5, 5], [1, 6, 1, 1], [1, -1, 1, 1], [2])
    assert result.agrees_on({"x": x, "h": h, "lengths": np.int32(n)} for n in lengths) >= 2
    return result


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "extra", "operands", "results"),
    [
        ("GRU", "", "b", "all, last"),
        ("GRU", ", linear_before_reset = 1", "b, lengths", "all, last"),
        ("GRU", ", linear_before_reset = 1", '"", lengths', '"", last'),
        ("GRU", "", 'b, "", h', "all"),
        ("LSTM", "", "b, lengths", "all, last, cell"),
        ("LSTM", "", 'b, "", h, h, p', '"", last, cell'),
    ],
)
def test_a_layer_is_fused(op, extra, operands, results, direction):
    ops = layer(op, direction, extra, operands, results).ops
    assert (ops[RECURRENT], ops[op]) == (1, 0)


@pytest.mark.parametrize(
    ("direction", "view"),
    [
        ("forward", "v = Squeeze(all, second)"),
        ("bidirectional", "s = Transpose<perm = [0, 2, 1, 3]>(all) v = Reshape(s, joined)"),
    ],
)
def test_the_views_around_a_layer_go_with_it(direction, view):
    after = f"{view} y = Transpose<perm = [1, 0, 2]>(v)"
    result = layer("GRU", direction, results="all", after=after, outputs="float[B,T,?] y")
    assert result.ops == {RECURRENT: 1}


@pytest.mark.parametrize(
    ("extra", "operands", "reason"),
    [
        (', activations = ["Sigmoid", "Relu"]', "b", "other activations"),
        (", clip = 0.1", "b", "clips"),
        ("", "b, lengths, h", "empty row"),
    ],
)
def test_a_layer_of_another_kind_stays(extra, operands, reason):
    assert reason in layer("GRU", "forward", extra, operands).reasons
