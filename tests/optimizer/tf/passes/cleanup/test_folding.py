import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import export, floats, placeholder, rewrite


def test_weights_and_static_sizes_fold(tmp_path):
    def build():
        x = placeholder("x", [None, 3])
        scale = tf.math.rsqrt(tf.Variable([1.0, 4.0, 9.0])) * tf.cast(tf.shape(x)[1], tf.float32)
        return {"y": x * scale, "word": tf.strings.join(["a\0", "b\0"])}

    result = rewrite(export(build, tmp_path), "fold_constants")
    assert set(result.ops) <= {"Placeholder", "Const", "Mul", "NoOp"}
    assert result.assert_same({"x": floats(2, 3)})["word"].item() == b"a\0b\0"


@pytest.mark.parametrize(
    ("op", "huge"),
    [("Fill", lambda: tf.fill([1 << 22], 2.0)), ("Tile", lambda: tf.tile([1.0, 2.0], [1 << 21]))],
)
def test_huge_constants_are_not_folded(tmp_path, op, huge):
    source = export(lambda: {"y": tf.gather(huge(), placeholder("i", [], tf.int32))}, tmp_path)
    result = rewrite(source, "canonicalize")
    assert result.ops[op] == 1
    result.assert_same({"i": 7})
    assert not rewrite(source, ("canonicalize", {"max_bytes": 1 << 25})).ops[op]


def test_nothing_is_reassociated_that_a_server_would_not(tmp_path):
    def build():
        x = placeholder("x", [None])
        return {"loss": -tf.math.log((1.0 - x) + tf.Variable(1e-9)), "zero": x * 0.0}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert (result.ops["Sub"], result.ops["AddV2"], result.ops["Mul"]) == (1, 1, 1)
    result.assert_same({"x": [1.0, np.inf]})


def test_a_constant_error_still_fails_the_request(tmp_path):
    def build():
        return {"y": placeholder("x", []) + tf.gather([1.0, 2.0], 5)}

    rewrite(export(build, tmp_path), "canonicalize").assert_both_reject({"x": 1})


def test_layer_norm_keeps_its_epsilon(tmp_path):
    def build():
        x = placeholder("x", [None, 4, 8])
        mean, variance = tf.nn.moments(x, [2], keepdims=True)
        offset, scale = tf.Variable(floats(8)), tf.Variable(floats(8, seed=1))
        return {"y": tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-12)}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert result.ops["VarHandleOp"] == 1
    result.assert_same({"x": floats(2, 4, 8) / 100})
