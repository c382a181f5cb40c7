"""Lengths, layouts and pairs of directions, as `dynamic_rnn` writes them."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.ops import tensor_array_ops

from tests.support.graphs import floats, placeholder, rewrite
from tests.support.recurrent import (
    FEATURES,
    Cell,
    assert_fused,
    birnn,
    fuse,
    lengths,
    request,
    rnn,
    sequences,
)

AROUND_THE_LOOP = ("Transpose", "ReverseSequence", "ReverseV2", "ConcatV2", "Max", "Assert", "Fill")


def bidirectional(dtype=tf.int32):
    outputs, states = birnn(Cell(6), Cell(3, 1), sequences(), lengths(dtype=dtype))
    joined = tf.concat(outputs, 2)
    return {"y": joined, "pooled": tf.reduce_max(joined, 1), "a": states[0], "b": states[1]}


@pytest.fixture(scope="module", params=["frames", "while"])
def pair(request, tmp_path_factory):
    return fuse(bidirectional, tmp_path_factory.mktemp("pair"), request.param)


def test_a_pair_becomes_one_op(pair):
    assert_fused(pair)
    assert not [op for op in AROUND_THE_LOOP if pair.ops[op]]
    pair.assert_same(request(), request([0, 0]), request([3]), request([1] * 30 + [5, 4] * 15))


def test_500_steps_stay_within_tolerance(pair):
    pair.assert_same(request([500, 499, 17], steps=500))


def test_padding_is_not_read_and_nan_spreads_as_before(pair):
    asked = request()
    asked["x"][2, 2:] = np.inf
    asked["x"][0, 3, 0] = np.nan
    pooled = pair.assert_same(asked)["pooled"]
    assert np.isnan(pooled[0]).all() and np.isfinite(pooled[1:]).all()


def test_bad_requests_are_refused(pair):
    pair.assert_both_reject(
        request([6, 1]),
        request([-1, 1]),
        request([2**31 - 1]),
        request([0], steps=0),
        request() | {"lengths": [1]},
        request() | {"lengths": [1] * 5},
        request() | {"lengths": [[1]] * 4},
        request() | {"x": floats(4, 5, FEATURES + 1)},
    )


def test_an_output_can_be_optimized_again(pair):
    again = rewrite(pair.saved, "fuse_gru")
    assert again.ops == pair.ops
    again.assert_same(request())


def test_one_direction_takes_any_length(tmp_path):
    result = fuse(lambda: {"y": rnn(Cell(), sequences(), lengths(dtype=tf.int64))[0]}, tmp_path)
    assert_fused(result)
    result.assert_same(request([-3, 99, 2**32 + 2, -(2**31)]))


def test_a_reversal_checks_all_64_bits_of_a_length(tmp_path):
    result = fuse(lambda: bidirectional(tf.int64), tmp_path)
    assert_fused(result)
    result.assert_same(request())
    result.assert_both_reject(request([2**32 + 2]))


@pytest.mark.parametrize("form", ["frames", "while"])
def test_no_steps_leave_the_initial_state(tmp_path, form):
    def build():
        return {"y": rnn(Cell(), sequences(), initial_state=placeholder("h", [None, 4]))[1]}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    result.assert_same(request(steps=0, h=floats(4, 4)), request(h=floats(4, 4)))
    result.assert_both_reject(request(h=floats(1, 4)), request(h=floats(5, 4)))


def test_the_stacking_of_early_tensorflow_1(tmp_path, monkeypatch):
    """Those releases ask the array for its size."""
    array, ask = tensor_array_ops._GraphTensorArray, tf.raw_ops.TensorArraySizeV3
    monkeypatch.setattr(array, "size", lambda self: ask(handle=self.handle, flow_in=self.flow))
    result = fuse(bidirectional, tmp_path)
    assert b"TensorArraySizeV3" in (result.source.path / "saved_model.pb").read_bytes()
    assert_fused(result)
    result.assert_same(request())


def test_a_loop_within_another_loop_fuses(tmp_path):
    def build():
        x, length = sequences(), lengths()
        again = lambda i, x: (i + 1, rnn(Cell(FEATURES), x, length)[0])  # noqa: E731
        return {
            "y": tf.while_loop(lambda i, _: i < 2, again, (0, x), (tf.TensorShape([]), x.shape))[1]
        }

    result = fuse(build, tmp_path)
    assert result.ops["LoopCond"] == result.ops["OpweldRecurrent"] == 1, result.misses
    result.assert_same(request())


def test_a_size_that_was_folded_behind_the_loop_does_not_keep_it(tmp_path):
    def build():
        outputs = rnn(Cell(), sequences(shape=(None, 5)), lengths())[0]
        return {
            "y": tf.tensordot(outputs, floats(4, 2), 1) * tf.cast(tf.shape(outputs)[2], tf.float32)
        }

    result = fuse(build, tmp_path)
    assert_fused(result)
    result.assert_same(request())


def reverse(x, length):
    return tf.reverse_sequence(x, length, seq_axis=1, batch_axis=0)


def other_input(x, length):
    backward = rnn(Cell(seed=1), reverse(-x, length), length)[0]
    return tf.concat([rnn(Cell(), x, length)[0], reverse(backward, length)], 2)


def other_lengths(x, length):
    backward = rnn(Cell(seed=1), reverse(x, length // 2), length)[0]
    return tf.concat([rnn(Cell(), x, length // 2)[0], reverse(backward, length)], 2)


def one_starts_from_the_other(x, length):
    forward, state = rnn(Cell(), x, length)
    backward = rnn(Cell(seed=1), reverse(x, length), length, initial_state=state)[0]
    return tf.concat([forward, reverse(backward, length)], 2)


def one_is_used_alone_too(x, length):
    outputs = birnn(Cell(), Cell(seed=1), x, length)[0]
    return tf.concat(outputs, 2) + tf.reduce_sum(outputs[1])


@pytest.mark.parametrize(
    "model",
    [
        other_input,
        other_lengths,
        one_starts_from_the_other,
        one_is_used_alone_too,
        lambda x, length: tf.concat(birnn(Cell(), Cell(seed=1), x, length)[0], 1),
        lambda x, length: tf.add(*birnn(Cell(), Cell(seed=1), x, length)[0]),
    ],
)
def test_directions_that_are_no_pair_fuse_alone(tmp_path, model):
    result = fuse(lambda: {"y": model(sequences(), lengths())}, tmp_path)
    assert_fused(result, 2)
    result.assert_same(request())


@settings(max_examples=10)
@given(
    form=st.sampled_from(["frames", "while"]),
    layers=st.lists(st.lists(st.integers(1, 19), min_size=1, max_size=2), min_size=1, max_size=2),
    flags=st.tuples(*[st.booleans()] * 6),
    row_lengths=st.lists(st.integers(0, 4), min_size=1, max_size=5),
)
def test_any_variant_fuses(tmp_path, form, layers, flags, row_lengths):
    """`layers` holds the size of each direction."""
    time_major, padded, started, reset_after, fixed, only_state = flags
    rows = len(row_lengths)
    shape = (4, rows) if time_major else (rows, 4)

    def build():
        x, length = sequences(shape=shape if fixed else (None, None)), lengths() if padded else None
        for seed, sizes in enumerate(layers):
            cells = [Cell(size, 2 * seed + i, reset_after) for i, size in enumerate(sizes)]
            # A loop refuses a state whose batch size is fixed where its input's is not.
            each_row = tf.range(tf.shape(x)[int(time_major)])
            h = [tf.gather(floats(rows, size), each_row) if started else None for size in sizes]
            if len(cells) == 1:
                x, state = rnn(*cells, x, length, time_major=time_major, initial_state=h[0])
            else:
                starts = {"initial_state_fw": h[0], "initial_state_bw": h[1]}
                outputs, states = birnn(*cells, x, length, time_major=time_major, **starts)
                x, state = tf.concat(outputs, -1), tf.concat(states, -1)
        return {"state": state} | ({} if only_state else {"y": x})

    result = fuse(build, tmp_path, form)
    assert_fused(result, len(layers))
    result.assert_same({"x": floats(*shape, FEATURES), "lengths": row_lengths})
