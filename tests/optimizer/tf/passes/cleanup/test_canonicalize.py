import random

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.python.ops import control_flow_util

from opweld.backend import Source
from tests.support.graphs import export, export_function, floats, placeholder, rewrite, tf1

STEPS = [
    lambda a, b: a + b,
    lambda a, b: b - a,
    lambda a, b: tf.tanh(a * b),
    lambda a, b: tf.tanh(a) + tf.tanh(a),
    lambda a, b: a * 1.0 + tf.zeros([4]),
    lambda a, b: 0.0 - a,
    lambda a, b: a * (tf.constant(0.25) + 0.25),
    lambda a, b: tf.reshape(tf.reshape(a, [-1, 2]), tf.shape(b)),
    lambda a, b: tf.transpose(tf.transpose(a)[::-1]),
    lambda a, b: tf.squeeze(a[:, None, :], 1),
    lambda a, b: tf.concat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: a + tf.cast(tf.size(b) // tf.shape(a)[1], tf.float32),
    lambda a, b: tf.cond(tf.reduce_sum(b) > 0, lambda: a * 1.0 + (2.0 * tf.ones([4])), lambda: b),
    lambda a, b: tf.while_loop(
        lambda i, _: i < 2, lambda i, y: (i + 1, y / 1.0 + b * tf.exp(-1.0)), [0, a]
    )[1],
]
programs = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8
)


def build_program(program):
    values = [placeholder("x", [None, 4])]
    for step, a, b in program:
        values.append(step(values[-1 - a % len(values)], values[b % len(values)]))
    return {"last": tf.identity(values[-1]), "middle": values[len(values) // 2]}


@pytest.mark.parametrize("functional", [False, True], ids=["switch-merge", "if-while"])
@given(program=programs)
def test_random_graphs_keep_their_outputs(tmp_path, monkeypatch, functional, program):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", functional)
    result = rewrite(export(lambda: build_program(program), tmp_path), "canonicalize")
    assert result.contexts["canonicalize"].rewrites["identities removed"]
    result.assert_same({"x": floats(1, 4)}, {"x": floats(5, 4)}, {"x": -floats(5, 4)})


@given(program=programs, seed=st.integers(0, 99))
def test_order_and_names_do_not_matter(tmp_path, program, seed):
    source = export(lambda: build_program(program), tmp_path, frozen=True)
    graph_def = tf1.GraphDef.FromString(source.path.read_bytes())
    nodes = random.Random(seed).sample(list(graph_def.node), len(graph_def.node))
    names = {node.name: f"n{position}" for position, node in enumerate(nodes)}
    for node in nodes:
        node.name = names[node.name]
        for position, name in enumerate(node.input):
            bare = name.lstrip("^").partition(":")[0]
            node.input[position] = name.replace(bare, names[bare], 1)
    shuffled = source.path.with_name("shuffled.pb")
    shuffled.write_bytes(
        tf1.GraphDef(
            node=nodes, library=graph_def.library, versions=graph_def.versions
        ).SerializeToString()
    )
    want = rewrite(source, "canonicalize", outputs=["last"]).ops
    assert (
        rewrite(Source("frozen_graph", shuffled), "canonicalize", outputs=[names["last"]]).ops
        == want
    )


def test_assertions_move_to_the_outputs_and_still_fail(tmp_path):
    def serve(x):
        tf.debugging.assert_non_negative(x)
        return {"y": tf.sqrt(tf.identity(x))}

    result = rewrite(export_function(serve, [tf.TensorSpec([None])], tmp_path), "canonicalize")
    assert not result.model.graph.find("Sqrt")[0].controls
    result.assert_same({"x": [4]})
    result.assert_both_reject({"x": [-4]})


def test_an_assertion_still_guards_a_write(tmp_path):
    def build():
        x, total = placeholder("x", []), tf.Variable(0.0)
        with tf.control_dependencies([tf.Assert(x >= 0, [x])]):
            return {"total": tf.identity(total.assign_add(tf.identity(x)))}

    result = rewrite(export(build, tmp_path), "canonicalize")
    result.assert_both_reject({"x": -4})
    assert result.assert_same({"x": 1})["total"] == 1
