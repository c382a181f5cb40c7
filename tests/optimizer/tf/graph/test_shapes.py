import numpy as np
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld.plans.sizes import Symbolic, new_size, product, quotient
from opweld.tf.graph.protos import read_graph, tensor_named
from tests.support.graphs import floats, placeholder, tf1

# Each keeps the rank at 2 or more, and at most 5 for a few steps.
STEPS = [
    tf.tanh,
    tf.transpose,
    lambda x: x + x[:1],
    lambda x: x[..., None],
    lambda x: x[:, 1:],
    lambda x: x[None, ..., 0],
    lambda x: tf.reshape(x, [tf.shape(x)[0], -1]),
    lambda x: tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:-1]), tf.shape(x)[-1]]),
    lambda x: tf.reshape(x, [-1, 1]),
    lambda x: tf.concat([x, x], -1),
    lambda x: tf.unstack(tf.stack([x, x], 1), axis=1)[1],
    lambda x: tf.tile(x, [2] + [1] * (x.shape.rank - 1)),
    lambda x: tf.reduce_sum(x, 0, keepdims=True),
    lambda x: tf.matmul(x, x, transpose_b=True),
    lambda x: tf.gather(x, [0, 0], axis=0),
    lambda x: tf.fill(tf.gather(tf.shape(x), [1, 0]), 1.0),
    lambda x: tf.slice(x, [0] * x.shape.rank, [1] + [-1] * (x.shape.rank - 1)),
]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_inferred_sizes_are_the_real_ones(steps):
    with tf.Graph().as_default() as built, tf1.Session() as session:
        tensor = placeholder("x", [None, None, 4])
        for step in steps:
            tensor = step(tensor)
        try:
            real = session.run(tensor, {"x:0": floats(5, 7, 4)}).shape
        except tf.errors.InvalidArgumentError:
            return
    graph = read_graph(built.as_graph_def())
    batch, length, _ = tensor_named(graph, "x").dims
    values = {batch.unknowns[0]: 5, length.unknowns[0]: 7}
    for dim, size in zip(tensor_named(graph, tensor.name).dims, real, strict=True):
        if isinstance(dim, int):
            assert dim == size
        elif set(dim.unknowns) <= set(values):
            assert dim.factor * np.prod([values[unknown] for unknown in dim.unknowns]) == size


def test_the_batch_is_followed_through_shape_arithmetic():
    with tf.Graph().as_default() as built:
        x, other = placeholder("x", [None, 6]), placeholder("other", [None, 6])
        tf.reshape(tf.reshape(x, [-1]), [tf.shape(tf.tanh(x))[0], -1, 2], "y")
        tf.add(x, other, "either")
    graph = read_graph(built.as_graph_def())
    batch = tensor_named(graph, "x").dims[0]
    assert tensor_named(graph, "y").dims == (batch, 3, 2)
    assert tensor_named(graph, "either").dims[0] != batch


def test_quotients_are_exact():
    a, b = new_size(), new_size()
    assert quotient(product([a, b, 6]), product([b, 2])) == Symbolic(a.unknowns, 3)
    assert [quotient(a, b), quotient(a, 2), quotient(a, 0), quotient(a, a)] == [None, None, None, 1]
