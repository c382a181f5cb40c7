"""Builds GRU loops with TensorFlow's own `dynamic_rnn`, from a cell that a test can alter."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tests.support.graphs import export, export_function, floats, placeholder, rewrite, tf1

FEATURES = 3
LOOP_OPS = ("While", "StatelessWhile", "NextIteration")
# Full, with holes, padded on the right, padded on the left, and fully masked.
MASK = np.array([[1] * 5, [1, 0, 0, 1, 0], [1, 1, 0, 0, 0], [0, 0, 0, 1, 1], [0] * 5], bool)
KERAS_REQUEST = {"x": floats(5, 5, FEATURES), "mask": MASK, "h": floats(5, 4)}


def blend(z, h, c):
    return z * h + (1 - z) * c


@dataclass
class Cell:
    """`GRUCell`'s arithmetic. Its weights, and its biases too, are random variables."""

    units: int = 4
    seed: int = 0
    reset_after: bool = False
    activation: object = tf.tanh
    gate: object = tf.sigmoid
    update: object = blend

    @property
    def state_size(self):
        return self.units

    output_size = state_size

    def get_initial_state(self, inputs, batch_size, dtype):
        return tf.zeros([batch_size, self.units], dtype)

    def dense(self, x, columns, name):
        shape = (x.shape[1], columns)
        seed = 10 * self.seed + name
        with tf.init_scope():
            kernel = tf1.Variable(floats(*shape, seed=seed) / shape[0] ** 0.5, dtype=x.dtype)
            bias = tf1.Variable(floats(columns, seed=seed) / 2, dtype=x.dtype)
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def __call__(self, x, h):
        r, z = tf.split(self.gate(self.dense(tf.concat([x, h], 1), 2 * self.units, 0)), 2, 1)
        if self.reset_after:
            candidate = self.dense(x, self.units, 1) + r * self.dense(h, self.units, 2)
        else:
            candidate = self.dense(tf.concat([x, r * h], 1), self.units, 1)
        new = self.update(z, h, self.activation(candidate))
        return new, new


class Stack:
    """Cells that feed each other within a step, as in `MultiRNNCell`."""

    def __init__(self, *cells):
        self.cells = cells
        self.state_size, self.output_size = tuple(c.units for c in cells), cells[-1].units

    def get_initial_state(self, **arguments):
        return tuple(cell.get_initial_state(**arguments) for cell in self.cells)

    def __call__(self, x, states):
        new = [x := cell(x, h)[0] for cell, h in zip(self.cells, states, strict=True)]
        return x, tuple(new)


@contextmanager
def control_flow(form):
    """Loops are built as TensorFlow 1 "frames", or as "while" ops."""
    if form == "frames":
        tf1.disable_control_flow_v2()
    try:
        yield
    finally:
        tf1.enable_control_flow_v2()


def fuse(build, folder, form="frames", **settings):
    with control_flow(form):
        source = export(build, folder)
    return rewrite(source, "fuse_gru", **settings)


def fuse_layers(keras, call, folder, steps=None):
    """Exports `call(x, mask, h)` with random weights, and runs the pass."""
    specs = [
        tf.TensorSpec([None, steps, FEATURES], tf.float32, "x"),
        tf.TensorSpec([None, steps], tf.bool, "mask"),
        tf.TensorSpec([None, 4], tf.float32, "h"),
    ]
    inputs = [keras.Input(spec.shape[1:], dtype=spec.dtype.name) for spec in specs]
    model = keras.Model(inputs, tf.nest.flatten(call(*inputs)))
    model.set_weights([floats(*w.shape, seed=i) / 2 for i, w in enumerate(model.get_weights())])

    def serve(*tensors):
        return {f"y{i}": y for i, y in enumerate(tf.nest.flatten(model(list(tensors))))}

    variables = [v if keras.__name__ == "tf_keras" else v.value for v in model.weights]
    return rewrite(export_function(serve, specs, folder, *variables), "fuse_gru")


def sequences(name="x", shape=(None, None)):
    return placeholder(name, [*shape, FEATURES])


def lengths(name="lengths", dtype=tf.int32):
    return placeholder(name, [None], dtype)


def rnn(cell, x, length=None, **arguments):
    return tf1.nn.dynamic_rnn(cell, x, length, dtype=x.dtype, **arguments)


def birnn(forward, backward, x, length=None, **arguments):
    return tf1.nn.bidirectional_dynamic_rnn(
        forward, backward, x, length, dtype=x.dtype, **arguments
    )


def request(row_lengths=(5, 0, 2, 1), steps=5, **more):
    rows = len(row_lengths)
    return {"x": floats(rows, steps, FEATURES), "lengths": np.array(row_lengths), **more}


def loops_left(result):
    return sum(result.ops[op] for op in LOOP_OPS)


def assert_fused(result, ops=1):
    assert not loops_left(result), result.misses
    assert result.ops["OpweldRecurrent"] == ops
