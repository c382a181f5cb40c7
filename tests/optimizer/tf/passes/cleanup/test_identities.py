import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import export, export_function, floats, placeholder, rewrite

raw = tf.raw_ops

# name -> (op, function of x[batch, 3])
REMOVED = {
    "x + 0": ("AddV2", lambda x: x + 0.0),
    "0 + x": ("AddV2", lambda x: 0.0 + x),
    "x - 0": ("Sub", lambda x: x - 0.0),
    "ones * x": ("Mul", lambda x: tf.constant([[1.0, 1.0, 1.0]]) * x),
    "x * ones_like(x)": ("Mul", lambda x: x * tf.ones_like(x)),
    "x + zeros of its shape": ("AddV2", lambda x: x + tf.zeros([tf.shape(x)[0], 3])),
    "x / 1": ("RealDiv", lambda x: x / 1.0),
    "and true": ("LogicalAnd", lambda x: raw.LogicalAnd(x=x > 0, y=[True, True, True])),
    "or false": ("LogicalOr", lambda x: raw.LogicalOr(x=False, y=x > 0)),
    "transpose": ("Transpose", lambda x: tf.transpose(x, [0, 1])),
    "reshape": ("Reshape", lambda x: tf.reshape(x @ floats(3, 3), [-1, 3])),
    "reshape by shape": ("Reshape", lambda x: tf.reshape(x @ floats(3, 3), [tf.shape(x)[0], -1])),
    "broadcast": ("BroadcastTo", lambda x: tf.broadcast_to(x, tf.shape(x))),
    "tile": ("Tile", lambda x: tf.tile(x, [1, 1])),
    "slice": ("Slice", lambda x: tf.slice(x, [0, 0], [-1, 3])),
    "slice by shape": ("Slice", lambda x: tf.slice(x, [0, 0], tf.shape(x))),
    "strided slice": ("StridedSlice", lambda x: x[:, 0:7]),
    "strided slice to the limit": ("StridedSlice", lambda x: x[0 : 2**31 - 1]),
    "ellipsis": ("StridedSlice", lambda x: x[..., :]),
    "cast and back": ("Cast", lambda x: tf.cast(tf.cast(x, tf.float64), tf.float32)),
}
KEPT = {
    "0 - x": ("Sub", lambda x: 0.0 - x),
    "1 / x": ("RealDiv", lambda x: 1.0 / x),
    "nearly 0": ("AddV2", lambda x: tf.math.log(tf.abs(x) + 1e-9)),
    "partly 1": ("Mul", lambda x: x * [1.0, 2.0, 1.0]),
    "x * 0": ("Mul", lambda x: x * 0.0),
    "scalar * [1]": ("Mul", lambda x: tf.reduce_sum(x) * [1.0]),
    "scalar + [0, 0]": ("AddV2", lambda x: tf.reduce_sum(x) + tf.zeros([2])),
    "batch may grow": ("AddV2", lambda x: x + tf.zeros([3, 3])),
    "ones of another shape": ("Mul", lambda x: x[:1] * tf.ones_like(x)),
    "expand": ("BroadcastTo", lambda x: tf.broadcast_to(x[0], [1, 3])),
    "square transpose": ("Transpose", lambda x: tf.transpose(tf.matmul(x + 1, x, True))),
    "reversal": ("StridedSlice", lambda x: x[:, ::-1]),
    "first rows": ("StridedSlice", lambda x: x[:2]),
    "lossy cast": ("Cast", lambda x: tf.cast(tf.cast(x, tf.float16), tf.float32)),
}
REQUESTS = [{"x": floats(1, 3)}, {"x": floats(3, 3)}]


@pytest.mark.parametrize("case", [*REMOVED, *KEPT])
def test_only_true_identities_go(tmp_path, case):
    op, function = (REMOVED | KEPT)[case]
    source = export(lambda: {"y": function(placeholder("x", [None, 3]))}, tmp_path, frozen=True)
    result = rewrite(source, "canonicalize")
    assert bool(result.ops[op]) == (case in KEPT)
    assert list(result.assert_same(*REQUESTS)) == ["y:0"]


def test_the_pass_alone_keeps_a_constant_product(tmp_path):
    def build():
        return {"y": placeholder("x", []) + tf.constant(5.0) * tf.constant(1.0)}

    result = rewrite(export(build, tmp_path), "remove_identities")
    assert not result.ops["Mul"]
    assert result.assert_same({"x": 1})["y"] == 6


def test_the_sign_of_zero_is_as_served(tmp_path):
    source = export(lambda: {"y": 1.0 / (placeholder("x", [None]) + 0.0)}, tmp_path)
    result = rewrite(source, "canonicalize")
    assert not result.ops["AddV2"]
    assert np.isinf(result.runtimes[1].run("serving_default", {"x": np.float32([-0.0])})["y"])


def test_inside_branches_and_loops(tmp_path):
    def serve(x):
        def step(i, y):
            return i + 1, tf.tanh(y * 1.0) + tf.tanh(y)

        y = tf.while_loop(lambda i, _: i < 3, step, [0, x])[1]
        return {"y": tf.cond(tf.reduce_sum(x) > 0, lambda: y * 1.0, lambda: -y)}

    source = export_function(serve, [tf.TensorSpec([None])], tmp_path)
    result = rewrite(source, "canonicalize")
    assert (result.ops["Mul"], result.ops["Tanh"]) == (0, 1)
    result.assert_same({"x": [1, 2]}, {"x": [-1, -2]})
