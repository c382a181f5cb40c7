"""Real Keras layers. Keras 2 is the `tf_keras` package, which is optional."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld.backend import Source
from tests.support.graphs import export, floats, placeholder, rewrite, tf1
from tests.support.recurrent import (
    FEATURES,
    MASK,
    assert_fused,
    birnn,
    control_flow,
    fuse,
    fuse_layers,
    lengths,
    loops_left,
    request,
    sequences,
)
from tests.support.recurrent import KERAS_REQUEST as REQUEST

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture
def keras2():
    return pytest.importorskip("tf_keras")


def test_a_masked_pair_becomes_one_op(keras, tmp_path):
    layer = keras.layers.Bidirectional(
        keras.layers.GRU(4, return_sequences=True, return_state=True)
    )
    result = fuse_layers(keras, lambda x, mask, h: layer(x, [h, h * 2], mask=mask), tmp_path)
    assert_fused(result)
    assert not any(result.ops[op] for op in ("Transpose", "ReverseV2", "ConcatV2", "MatMul"))
    longer = np.hstack([MASK, ~MASK])
    long = {"x": floats(5, 500, FEATURES), "mask": np.tile(MASK, 100)}
    result.assert_same(REQUEST, REQUEST | {"mask": longer}, REQUEST | long)
    result.assert_both_reject(
        REQUEST | {"mask": MASK[:, :4]},
        REQUEST | {"mask": MASK[:3]},
        REQUEST | {"x": floats(5, 0, FEATURES), "mask": MASK[:, :0]},
    )


@pytest.mark.parametrize(
    ("keras", "merge_mode", "ops"),
    [("keras", "concat", 1), ("tf_keras", "ave", 2)],
    indirect=["keras"],
)
def test_the_last_outputs_of_a_pair(keras, tmp_path, merge_mode, ops):
    layer = keras.layers.Bidirectional(keras.layers.GRU(4, reset_after=False), merge_mode)
    result = fuse_layers(keras, lambda x, mask, h: layer(x, [h, h * 2], mask=mask), tmp_path, 5)
    assert_fused(result, ops)
    result.assert_same(REQUEST)


@pytest.mark.parametrize("keras", ["keras"], indirect=True)
def test_a_gru_after_another_layer_fuses(keras, tmp_path):
    def call(x, mask, _):
        x = keras.layers.SimpleRNN(3, return_sequences=True)(x, mask=mask)
        return keras.layers.GRU(4, go_backwards=True, return_sequences=True)(x, mask=mask)

    result = fuse_layers(keras, call, tmp_path, 5)
    assert loops_left(result) == 1 and result.ops["OpweldRecurrent"] == 1
    result.assert_same(REQUEST)


def test_stacked_cells(keras, tmp_path):
    cells = [keras.layers.GRUCell(4), keras.layers.GRUCell(2, reset_after=False)]
    layer = keras.layers.RNN(cells, return_sequences=True, return_state=True)
    result = fuse_layers(keras, lambda x, mask, _: layer(x, mask=mask), tmp_path)
    assert_fused(result, 2)
    result.assert_same(REQUEST)


OPTIONS = (
    *("reset_after", "use_bias", "go_backwards"),
    *("return_sequences", "return_state", "zero_output_for_mask"),
)


@settings(max_examples=5)
@given(
    options=st.fixed_dictionaries(dict.fromkeys(OPTIONS, st.booleans())),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_any_variant_fuses(keras, tmp_path, options, flags):
    masked, started, fixed, by_gate = flags
    layer = keras.layers.GRU(4, implementation=1 if by_gate else 2, **options)

    def call(x, mask, h):
        return layer(x, initial_state=h if started else None, mask=mask if masked else None)

    result = fuse_layers(keras, call, tmp_path, 5 if fixed else None)
    assert_fused(result)
    result.assert_same(REQUEST)


@pytest.mark.parametrize("steps", [None, 5])
def test_dropout_is_off_when_serving(keras2, tmp_path, steps):
    layer = keras2.layers.GRU(4, dropout=0.2, recurrent_dropout=0.2, return_sequences=True)
    result = fuse_layers(keras2, lambda x, mask, _: layer(x, mask=mask), tmp_path, steps)
    assert_fused(result)
    result.assert_same(REQUEST)


def test_keras_2_time_major_and_saved_whole(keras2, tmp_path):
    x = keras2.Input((None, FEATURES), name="x")
    gru = keras2.layers.GRU(
        4, time_major=True, go_backwards=True, return_sequences=True, recurrent_dropout=0.2
    )
    model = keras2.Model(x, gru(keras2.layers.Masking()(x)))
    model.save(tmp_path / "model")
    result = rewrite(Source("saved_model", tmp_path / "model"), "fuse_gru")
    assert_fused(result)
    result.assert_same({"x": REQUEST["x"] * MASK[..., None]})


def test_keras_2_in_tensorflow_1_frames(keras2, tmp_path):
    def build():
        layer = keras2.layers.Bidirectional(keras2.layers.GRU(4, return_sequences=True))
        return {"y": layer(sequences(), mask=placeholder("mask", [None, None], tf.bool))}

    result = fuse(build, tmp_path)
    assert_fused(result)
    result.assert_same(REQUEST)


def test_tensorflow_1s_own_cells_frozen(tmp_path):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")

    def build():
        stack = cells.MultiRNNCell([cells.GRUCell(5), cells.GRUCell(4)])
        x, length = sequences(), lengths()
        with tf1.variable_scope("model", use_resource=False):
            outputs, _ = birnn(stack, cells.GRUCell(3), x, length)
        return {"y": tf.concat(outputs, 2)}

    with control_flow("frames"):
        result = rewrite(export(build, tmp_path, frozen=True), "fuse_gru")
    assert_fused(result, 3)
    result.assert_same(request())
