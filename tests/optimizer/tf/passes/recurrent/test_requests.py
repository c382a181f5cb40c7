"""A fused loop answers the odd requests that the loop answers, and refuses the others."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf

from opweld.backend import RejectedError
from opweld.catalogue import CATALOGUE
from tests.support.dense import assert_same_verdicts
from tests.support.graphs import floats, placeholder, rewrite
from tests.support.recurrent import (
    FEATURES,
    Cell,
    assert_fused,
    birnn,
    fuse,
    fuse_layers,
    lengths,
    request,
    rnn,
    sequences,
)

forms = pytest.mark.parametrize("form", ["frames", "while"])


def odd_lengths(shapes):
    for rows, shape, length in product((0, 1, 3), shapes, (-1, 0, 2, 6)):
        yield {"x": floats(rows, 5, FEATURES), "lengths": np.full(shape, length)}


@forms
@pytest.mark.parametrize("directions", [1, 2])
def test_lengths_of_any_shape(tmp_path, form, directions):
    def build():
        layer = rnn if directions == 1 else lambda *given: birnn(Cell(seed=1), *given)
        return {"y": tf.concat(tf.nest.flatten(layer(Cell(), sequences(), lengths())[0]), 2)}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    assert assert_same_verdicts(result, *odd_lengths([(), (0,), (1,), (3,), (4,), (3, 1), (1, 3)]))


@forms
def test_squeezed_lengths_are_a_scalar_for_one_row(tmp_path, form):
    def build():
        squeezed = tf.squeeze(placeholder("lengths", [None, 1], tf.int32))
        return {"y": rnn(Cell(), sequences(), squeezed)[0]}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    assert not result.ops["Assert"]
    result.assert_same(request([[3]]), request([[3], [0]]), request([3]))
    assert assert_same_verdicts(
        result, *odd_lengths([(0, 1), (1, 1), (3, 1), (3,), (2, 1), (3, 2)])
    )


@forms
def test_an_initial_state_of_any_shape(tmp_path, form):
    def build():
        return {"y": rnn(Cell(), sequences(), initial_state=placeholder("h", [None, 4]))[0]}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    shapes = [(), (4,), (0, 4), (1, 4), (3, 4), (3, 1), (3, 4, 1)]
    asked = [{"x": floats(n, 2, FEATURES), "h": np.zeros(s)} for n in (0, 1, 3) for s in shapes]
    assert assert_same_verdicts(result, *asked) == 3


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_one_row_stands_for_all_in_keras(keras, tmp_path):
    layer = keras.layers.GRU(4, return_sequences=True, return_state=True)
    result = fuse_layers(keras, lambda x, mask, h: layer(x, h, mask=mask), tmp_path)
    assert_fused(result)
    masks = [(0, 2), (1, 2), (3, 2), (3, 1), (3, 4), (3,), (3, 2, 1)]
    asked = [
        {"x": floats(rows, 2, FEATURES), "mask": floats(*mask) > -0.5, "h": floats(states, 4)}
        for rows, mask, states in product((0, 1, 3), masks, (0, 1, 3))
    ]
    assert assert_same_verdicts(result, *asked) > 10


def test_other_steps_than_declared_never_give_another_answer(tmp_path):
    result = fuse(lambda: {"y": rnn(Cell(), sequences(shape=(None, 5)))[1]}, tmp_path)
    assert_fused(result)
    for steps in (4, 6):
        try:
            result.assert_same(request(steps=steps))
        except RejectedError as error:
            assert "5" in str(error)


@forms
def test_a_check_stays_for_an_output_that_does_not_need_the_loop(tmp_path, form):
    def build():
        x, length = sequences(), lengths()
        outputs = rnn(Cell(), x, length)[0]
        [check] = [op for op in x.graph.get_operations() if op.type == "Assert"]
        with tf.control_dependencies([check]):
            return {"y": outputs, "doubled": length * 2}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    assert result.ops["Assert"] == 1
    result.assert_same(request())


def test_each_loop_is_a_site_that_can_be_left_out(tmp_path):
    def build():
        return {"y": tf.concat(birnn(Cell(), Cell(seed=1), sequences(), lengths())[0], 2)}

    whole = fuse(build, tmp_path)
    sites = whole.contexts["fuse_gru"].sites
    assert len(sites) == len(set(sites)) == 5
    for site in sites:
        result = rewrite(whole.source, "canonicalize")
        CATALOGUE["fuse_gru"].apply(result.model, allows=site.__ne__)
        assert result.ops["LoopCond"] == ("while" in site) and result.ops != whole.ops
        result.assert_same(request())
