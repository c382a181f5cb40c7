"""Work grows with the graph, and no faster. Calls are counted, since times would be noisy."""

import cProfile
import pstats

import pytest
import tensorflow as tf

from tests.support.graphs import export, placeholder, rewrite


def many_users(count):
    x = placeholder("x", [None, 4])
    return tf.concat([tf.tanh(tf.identity(x) * float(n + 2)) for n in range(count)], 1)


def many_outputs(count):
    slices = tf.unstack(placeholder("x", [count, None]))
    return tf.stack([tf.tanh(piece) + float(n) for n, piece in enumerate(slices)], 1)


def many_checks(count):
    x = placeholder("x", [])
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=x > -float(n), data=[x]) for n in range(count)]
    ):
        return tf.tanh(x)


@pytest.mark.parametrize("build", [many_users, many_outputs, many_checks])
def test_ten_times_the_nodes_take_about_ten_times_the_work(tmp_path, build):
    calls = []
    for count in (20, 200):
        source = export(lambda: {"y": build(count)}, tmp_path, frozen=True)  # noqa: B023
        with cProfile.Profile() as profile:
            assert rewrite(source, "batch_siblings", "fuse_columns", target="portable").saved
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[1] < 12 * calls[0]
