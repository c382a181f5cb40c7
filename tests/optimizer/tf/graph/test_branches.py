import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from tests.support.graphs import export, floats, placeholder, rewrite, tf1

CONDITIONALS = {"Switch", "Merge", "If", "StatelessIf"}


@pytest.fixture(params=[False, True], ids=["switch-merge", "if"])
def either_control_flow(request, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", request.param)


@pytest.fixture
def switch_merge(monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)


def build_trainable():
    x, mean = placeholder("x", [None, 3]), tf1.get_variable("mean", [3])

    def train():
        with tf.control_dependencies([mean.assign_add(tf.reduce_mean(x, 0))]):
            return tf.nn.dropout(x, 0.5)

    training = tf1.placeholder_with_default(False, [], "training")
    return {"y": tf.cond(training, train, lambda: x - mean)}


def test_an_unlisted_training_switch_is_off(tmp_path, either_control_flow):
    source = export(build_trainable, tmp_path)
    assert not rewrite(source).model.random_outputs("serving_default")
    result = rewrite(source, "canonicalize")
    assert not {*CONDITIONALS, "VarHandleOp"} & set(result.ops)
    result.assert_same({"x": floats(2, 3)})


def test_a_frozen_graph_keeps_its_switch(tmp_path, either_control_flow):
    def build():
        x = placeholder("x", [])
        return {
            "y": tf.cond(tf1.placeholder_with_default(False, [], "flip"), lambda: -x, lambda: x)
        }

    result = rewrite(export(build, tmp_path, frozen=True), "canonicalize")
    assert result.assert_same({"x": 1}, {"x": 1, "flip": True})["y:0"] == -1


def test_a_constant_branch_inside_a_real_one(tmp_path, either_control_flow):
    def build():
        x = placeholder("x", [])

        def inner():
            return tf.cond(tf.constant(1) < 2, lambda: tf.constant(7.0), lambda: tf.exp(x))

        return {"y": tf.cond(x > 0, inner, lambda: x)}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert not result.ops["Exp"]
    result.assert_same({"x": 1}, {"x": -1})


def test_guarded_assertions_become_plain_ones(tmp_path, switch_merge):
    def build():
        x = placeholder("x", [None])
        for check, bound in ((tf1.assert_less, 9.0), (tf1.assert_greater, 0.0)):
            with tf.control_dependencies([check(x, bound)]):
                x = tf.identity(x)
        return {"y": tf.sqrt(x)}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert result.ops["Assert"] == 2
    assert not CONDITIONALS & set(result.ops)
    result.assert_same({"x": [4]})
    result.assert_both_reject({"x": [-4]}, {"x": [10]})
