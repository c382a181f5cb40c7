"""Grappler changes values. The result must compute what the original does with it on."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.graphs import export, export_function, floats, placeholder, rewrite

TARGETS = {
    "native": ["fuse_columns", "dense", "softmax"],
    "portable": ["fuse_columns"],
    "kunpeng": ["embed", "softmax"],
}
ADOPTED = "rewrites of Grappler's adopted"


def bucketize(x, boundaries):
    return tf.raw_ops.Bucketize(input=x, boundaries=boundaries)


def product(x):
    """The same values, with a shape that Grappler can infer."""
    return x @ tf.Variable(np.eye(2, dtype=np.float32))


REWRITTEN = {
    "log of softmax": (lambda x: tf.math.log(tf.nn.softmax(product(x))), [[900, 35]]),
    "division": (lambda x: bucketize((x - 30.0) / 29.0, [1.0, 2.0]), [[59, 88]]),
    "constants meet": (lambda x: (x + 1e9) + -1e9, [[1, 2]]),
    "factors meet": (lambda x: (x * 1e30) * 1e-30, [[1e20, 1]]),
    "log1p": (lambda x: tf.math.log(1.0 + product(x)) * 1e9, [[1e-9, 3e-9]]),
    "expm1": (lambda x: (tf.exp(product(x)) - 1.0) * 1e9, [[1e-9, 3e-9]]),
    "argmax": (lambda x: tf.argmax(tf.sqrt(product(x)), 1), [[-9, -4]]),
    "power": (lambda x: tf.pow(product(x), 0.5), [[-np.inf, 7]]),
    "root": (lambda x: tf.floor(x / tf.sqrt(x * x)), [[41, 47], [55, 61]]),
    "negated comparison": (lambda x: tf.logical_not(x > 1.0), [[np.nan, 2]]),
}
KEPT = {
    "stored offset": (lambda x: (x - tf.Variable(1.7e9)) + tf.Variable(0.25), [[1.7e9, 1]]),
    "stored epsilon": (lambda x: tf.math.log((1.0 - x) + tf.Variable(1e-9)), [[1, 0]]),
    "stored divisor": (lambda x: bucketize(x / tf.Variable(29.0), [1.0, 2.0]), [[29, 58]]),
    "stored one": (lambda x: tf.math.log(product(x) + tf.Variable(1.0)) * 1e9, [[1e-9, 3e-9]]),
    "stored zero": (lambda x: product(x) * tf.Variable([0.0, 0.0]), [[np.inf, 1]]),
    "declared size": (lambda x: tf.floor(x / (tf.cast(tf.shape(x)[1], x.dtype) + 27)), [[29, 58]]),
    "slice between": (lambda x: tf.math.log(tf.nn.softmax(x)[:, :2]), [[900, 35]]),
}


def optimized(function, target, folder):
    source = export(lambda: {"y": tf.identity(function(placeholder("x", [None, 2])))}, folder)
    return rewrite(source, *TARGETS[target], target=target)


@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("case", REWRITTEN)
def test_fusing_switches_no_rewrite_off(tmp_path, case, target):
    function, x = REWRITTEN[case]
    result = optimized(function, target, tmp_path)
    assert result.contexts["canonicalize"].rewrites[ADOPTED]
    result.assert_same({"x": x})


@pytest.mark.parametrize("target", ["native", "portable"])
@pytest.mark.parametrize("case", KEPT)
def test_cleaning_up_switches_no_rewrite_on(tmp_path, case, target):
    function, x = KEPT[case]
    result = optimized(function, target, tmp_path)
    assert not result.ops["ReadVariableOp"] + result.ops["Shape"] + result.ops["StridedSlice"]
    result.assert_same({"x": x})


def test_a_shielded_result_can_be_optimized_again(tmp_path):
    function, x = KEPT["stored offset"]
    again = rewrite(optimized(function, "portable", tmp_path).saved, "canonicalize")
    assert again.assert_same({"x": x})["y"][0, 0] == 0.25


def test_a_loop_body_is_computed_as_served(tmp_path):
    def serve(x):
        def step(i, y):
            return i + 1, tf.floor(y / 29.0) + tf.math.log(tf.nn.softmax(y * 50))

        return {"y": tf.while_loop(lambda i, _: i < 1, step, [0, x])[1]}

    source = export_function(serve, [tf.TensorSpec([None, 2])], tmp_path)
    result = rewrite(source, *TARGETS["native"])
    assert result.contexts["canonicalize"].rewrites[ADOPTED]
    assert np.isfinite(result.assert_same({"x": [[29, 58]]})["y"]).all()


# No product of four is subnormal: whether TensorFlow flushes those depends on the thread.
NUMBERS = [0.0, 1.0, -1.0, 0.1, 0.5, 3.0, 29.0, 1e-9, 1.7e9, -1.7e9]
STEPS = [
    lambda x, c: x + c,
    lambda x, c: x - c,
    lambda x, c: c - x,
    lambda x, c: x * c,
    lambda x, c: x / c,
    lambda x, c: tf.maximum(x, c),
    lambda x, c: x * c + x,
    lambda x, c: -x,
    lambda x, c: tf.reshape(x, [-1, 2]),
]
EDGES = [
    lambda x: bucketize(x, [0.0, 1e-9, 1.0, 2.0, 29.0, 1.7e9]),
    lambda x: x >= 1.0,
    lambda x: tf.cast(tf.clip_by_value(x, -1e6, 1e6) * 8.0, tf.int32),
    tf.floor,
    tf.round,
    tf.sign,
    lambda x: tf.math.log(tf.abs(x)),
]
steps = st.tuples(st.sampled_from(STEPS), st.sampled_from(NUMBERS), st.booleans(), st.booleans())


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=15)
@given(chains=st.lists(st.lists(steps, min_size=1, max_size=4), min_size=7, max_size=7))
def test_random_chains_agree_before_a_discontinuity(tmp_path, target, chains):
    def build():
        given, outputs = placeholder("x", [None, 2]), {}
        for number, (chain, edge) in enumerate(zip(chains, EDGES, strict=True)):
            x = given
            for step, value, stored, vector in chain:
                value = [value, 3.0] if vector else value
                x = step(x, tf.Variable(value) if stored else tf.constant(value))
            outputs[f"y{number}"] = tf.identity(edge(x))
        return outputs

    result = rewrite(export(build, tmp_path), *TARGETS[target], target=target)
    assert not result.ops["ReadVariableOp"]
    values = np.float32([*NUMBERS, 1e30, 2, 58, 87, 0.3, 1.7e9 + 128])
    result.assert_same({"x": np.stack([values, values[::-1]], 1)}, {"x": floats(9, 2)})
