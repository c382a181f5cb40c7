import pytest
import tensorflow as tf

from tests.support.graphs import export, floats, placeholder, rewrite, tf1

# name -> (op, how many remain, two functions of x[batch, 6])
TWINS = {
    "chains": ("Exp", 1, lambda x: tf.exp(tf.tanh(x) + 2), lambda x: tf.exp(2 + tf.tanh(x))),
    "operand order": ("Sub", 2, lambda x: x - tf.tanh(x), lambda x: tf.tanh(x) - x),
    "attribute": ("LeakyRelu", 2, tf.nn.leaky_relu, lambda x: tf.nn.leaky_relu(x, 0.3)),
    "reshapes": (
        "Reshape",
        1,
        lambda x: tf.reshape(x, [-1, 2, 3]),
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1, 3]),
    ),
    "other reshapes": (
        "Reshape",
        2,
        lambda x: tf.reshape(x, [-1, 2, 3]),
        lambda x: tf.reshape(x, [2, -1, 3]),
    ),
    "expansions": (
        "BroadcastTo",
        1,
        lambda x: tf.broadcast_to(x, [2, tf.shape(x)[0], 6]),
        lambda x: tf.broadcast_to(x, tf.concat([[2], tf.shape(tf.sin(x))], 0)),
    ),
}


@pytest.mark.parametrize("case", TWINS)
def test_only_equal_nodes_merge_and_both_names_survive(tmp_path, case):
    op, remaining, first, second = TWINS[case]

    def build():
        x = placeholder("x", [None, 6])
        return {"a": first(x), "b": second(x)}

    result = rewrite(export(build, tmp_path, frozen=True), "merge_duplicates")
    assert result.ops[op] == remaining
    assert list(result.assert_same({"x": floats(4, 6)})) == ["a:0", "b:0"]


def test_random_twins_are_neither_merged_nor_folded(tmp_path):
    def build():
        first, second = (tf.random.uniform([8], seed=1) for _ in range(2))
        return {"y": placeholder("x", []) + first - second}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert result.ops["RandomUniform"] == 2
    assert result.model.random_outputs("serving_default") == {"y": "RandomUniform"}


def test_reads_around_a_write_are_not_merged(tmp_path):
    def build():
        variable = tf1.get_variable("v", initializer=1.0)
        before = variable.read_value()
        with tf.control_dependencies([before]):
            write = variable.assign_add(placeholder("x", []), read_value=False)
        with tf.control_dependencies([write]):
            return {"y": variable.read_value() - before}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert result.ops["ReadVariableOp"] == 2
    assert result.assert_same({"x": 5}, {"x": 3})["y"] == 3


def test_twin_inputs_with_defaults_stay_apart(tmp_path):
    def build():
        a, b = (tf1.placeholder_with_default([1.0], [None], name) for name in "ab")
        return {"y": placeholder("x", [None]) + a - b}

    result = rewrite(export(build, tmp_path, frozen=True), "canonicalize")
    assert result.assert_same({"x": [0]}, {"x": [0], "a": [5]})["y:0"] == 4
