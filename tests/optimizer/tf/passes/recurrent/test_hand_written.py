"""Loops that models write for themselves, and the attention-gated cells that run in them."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import export_function, floats, placeholder, rewrite
from tests.support.recurrent import (
    FEATURES,
    assert_fused,
    blend,
    fuse,
    lengths,
    loops_left,
    request,
    sequences,
)

forms = pytest.mark.parametrize("form", ["frames", "while"])
W, U, B = floats(FEATURES, 12), floats(4, 12) / 2, floats(12)


def from_projection(projected, h, update=blend):
    (xz, xr, xc), (uz, ur, uc) = tf.split(projected, 3, 1), np.split(U, 3, 1)
    z, r = tf.sigmoid(xz + h @ uz), tf.sigmoid(xr + h @ ur)
    return update(z, h, tf.tanh(xc + (r * h) @ uc))


def gru(x, h, update=blend):
    return from_projection(x @ W + B, h, update)


def zeros(x):
    return tf.zeros([tf.shape(x)[0], 4])


def time_major(x):
    return tf.transpose(x, [1, 0, 2])


def looped(x, step):
    """Runs `step(t, h)`, and returns the final state."""
    body = lambda t, h: (t + 1, step(t, h))  # noqa: E731
    return tf.while_loop(lambda t, _: t < tf.shape(x)[1], body, (0, zeros(x)))[1]


def collecting(x):
    def body(t, h, outputs):
        h = gru(x[:, t], h)
        return t + 1, h, outputs.write(t, h)

    start = (0, zeros(x), tf.TensorArray(tf.float32, 0, dynamic_size=True))
    return time_major(tf.while_loop(lambda t, *_: t < tf.shape(x)[1], body, start)[2].stack())


def projected_before(x):
    projected = tf.einsum("btf,fu->btu", x, W) + B
    return looped(x, lambda t, h: from_projection(projected[:, t, :], h))


def two_inputs(x):
    a, b = x[..., :1] * 2, x[..., 1:]
    return looped(x, lambda t, h: gru(tf.concat([a[:, t], b[:, t]], 1), h))


def masked(x):
    real = x[..., 0] > 0
    return looped(x, lambda t, h: tf.where(real[:, t][:, None], gru(x[:, t], h), h))


def within_lengths(x):
    column = tf.reduce_sum(tf.cast(x[..., 0] > 0, tf.int32), 1, keepdims=True)
    return looped(x, lambda t, h: tf.where(t < column, gru(x[:, t], h), h))


@forms
@pytest.mark.parametrize(
    "model",
    [
        lambda x: looped(x, lambda t, h: gru(tf.gather(x, t, axis=1), h)),
        lambda x: tf.scan(lambda h, step: gru(step, h), time_major(x), zeros(x)),
        lambda x: tf.foldl(lambda h, step: gru(step, h), time_major(x), zeros(x)),
        collecting,
        projected_before,
        two_inputs,
        masked,
        within_lengths,
    ],
)
def test_a_loop_by_hand_fuses(tmp_path, form, model):
    result = fuse(lambda: {"y": model(sequences())}, tmp_path, form)
    assert_fused(result)
    result.assert_same(request(), request([1], steps=1))
    result.assert_both_reject({"x": floats(4, 5)}, {"x": floats(4, 5, FEATURES + 1)})


def test_for_loops_under_autograph_fuse(tmp_path):
    @tf.function
    def serve(x):
        h = zeros(x)
        for t in tf.range(tf.shape(x)[1]):
            h = gru(x[:, t], h)
        for step in time_major(x):
            h = gru(step, h)
        return {"y": h}

    specs = [tf.TensorSpec([None, None, FEATURES], name="x")]
    result = rewrite(export_function(serve, specs, tmp_path), "fuse_gru")
    assert_fused(result, 2)
    result.assert_same(request(), request(steps=0), request([]))


ATTENTION = {
    "AUGRU keeping": lambda a: lambda z, h, c: blend((1.0 - a) * z, h, c),
    "AUGRU taking": lambda a: lambda z, h, c: blend(z * a, c, h),
    "AGRU": lambda a: lambda z, h, c: (1.0 - a) * h + a * c,
}


@forms
@pytest.mark.parametrize("name", ATTENTION)
def test_an_attention_gated_cell_fuses(tmp_path, form, name):
    def build():
        x, scores, length = sequences(), placeholder("scores", [None, None, 1]), lengths()

        def step(t, h):
            new = gru(x[:, t], h, ATTENTION[name](scores[:, t, :]))
            return tf.compat.v1.where(t >= length, h, new)

        return {"y": looped(x, step)}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    assert result.contexts["fuse_gru"].rewrites[f"{name.split()[0]} loops fused"] == 1
    result.assert_same(*(request(scores=floats(*s, 1)) for s in ((4, 5), (4, 7), (1, 5))))
    result.assert_both_reject(*(request(scores=floats(*s)) for s in ((4, 4, 1), (3, 5, 1), (4, 5))))


@pytest.mark.parametrize("packed", [False, True], ids=["a matrix", "a column of the input"])
def test_other_ways_to_hand_in_scores(tmp_path, packed):
    def build():
        x, scores = sequences(), placeholder("scores", [None, None])
        both = tf.concat([x, scores[..., None]], 2)

        def step(t, h):
            own, a = (x[:, t], tf.reshape(scores[:, t], [-1, 1]))
            if packed:
                own, a = tf.split(both[:, t], [FEATURES, 1], 1)
            return gru(own, h, ATTENTION["AUGRU taking"](a))

        return {"y": looped(x, step)}

    result = fuse(build, tmp_path, "while")
    assert_fused(result)
    result.assert_same(request(scores=floats(4, 5)))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x, t, h: gru(x[:, -1 - t], h), "does not read the steps 0, 1, 2"),
        (lambda x, t, h: gru(x[:, t] * x[:, 0], h), "a gate depends on Mul"),
        (
            lambda x, t, h: tf.tanh(x[:, t] @ W[:, :4] + h),
            "is not a GRU's z * h + (1 - z) * c or an",
        ),
    ],
)
def test_another_loop_stays(tmp_path, step, reason):
    def build():
        x = sequences()
        return {"y": looped(x, lambda t, h: step(x, t, h))}

    result = fuse(build, tmp_path, "while")
    assert reason in result.misses and loops_left(result)


def test_dropout_that_is_on_is_named(tmp_path):
    def build():
        x = sequences()
        kept = tf.nn.dropout(tf.ones_like(x[:, 0]), 0.5)
        return {"y": looped(x, lambda t, h: gru(x[:, t] * kept, h))}

    assert "as dropout does while it is on" in fuse(build, tmp_path).misses


def test_a_scan_from_the_end_stays(tmp_path):
    def build():
        x = sequences()
        return {"y": tf.scan(lambda h, step: gru(step, h), time_major(x), zeros(x), reverse=True)}

    assert "it does not read the steps 0, 1, 2" in fuse(build, tmp_path).misses
