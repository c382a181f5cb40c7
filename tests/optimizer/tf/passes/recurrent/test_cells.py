"""Which loops are GRUs: the cell, the count of steps and what else is carried."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import floats, placeholder, tf1
from tests.support.recurrent import (
    Cell,
    Stack,
    assert_fused,
    fuse,
    lengths,
    loops_left,
    request,
    rnn,
    sequences,
)

forms = pytest.mark.parametrize("form", ["frames", "while"])


def through(cell):
    def build():
        outputs, state = rnn(cell, sequences(), lengths())
        return {"outputs": outputs} | dict(zip("abc", tf.nest.flatten(state), strict=False))

    return build


@forms
@pytest.mark.parametrize(
    "cell",
    [
        Cell(),
        Cell(reset_after=True),
        Cell(update=lambda z, h, c: (1 - z) * h + z * c),
        Cell(update=lambda z, h, c: c + z * (h - c)),
    ],
    ids=["reset before", "reset after", "gates swapped", "one product"],
)
def test_a_gru_fuses(tmp_path, form, cell):
    result = fuse(through(cell), tmp_path, form)
    assert_fused(result)
    result.assert_same(request())


@forms
def test_cells_stacked_within_a_step_fuse(tmp_path, form):
    result = fuse(through(Stack(Cell(5), Cell(2, 1, reset_after=True), Cell(5, 2))), tmp_path, form)
    assert_fused(result, 3)
    result.assert_same(request())


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (Cell(activation=tf.nn.relu), "the candidate comes from Relu, not from Tanh"),
        (Cell(gate=tf.nn.softsign), "the update gate comes from Softsign"),
        (Cell(update=lambda z, h, c: z * h + (2 - z) * c), "from something other than 1"),
        (
            Cell(update=lambda z, h, c: z * h + (1 - z) * c + 1),
            "is not a GRU's z * h + (1 - z) * c",
        ),
        (Cell(activation=lambda a: tf.tanh(a[::-1])), "does not take a fixed range of columns"),
        (Cell(activation=lambda a: tf.tanh(a @ floats(4, 4))), "more than one layer"),
        (Cell(activation=lambda a: tf.tanh(a * 2)), "a gate depends on Mul"),
    ],
)
def test_another_cell_stays_and_its_neighbour_fuses(tmp_path, cell, reason):
    def build():
        x, length = sequences(), lengths()
        other, _ = rnn(cell, x, length)
        return {"after": rnn(Cell(seed=1), other, length)[0], "beside": rnn(Cell(), x, length)[1]}

    result = fuse(build, tmp_path)
    assert reason in result.misses
    assert result.ops["LoopCond"] == 1 and result.ops["OpweldRecurrent"] == 2
    result.assert_same(request())


def test_float64_stays(tmp_path):
    result = fuse(lambda: {"y": rnn(Cell(), tf.cast(sequences(), tf.float64))[0]}, tmp_path)
    assert "its state is float64" in result.misses and loops_left(result)


def by_hand(first=0, stride=1, limit=None, extra=None, result=lambda h, extra: h):
    """A loop without `dynamic_rnn`, which also carries `extra(value, h)`."""

    def build():
        x, cell = tf.transpose(sequences(), [1, 0, 2]), Cell()
        steps = tf.shape(x)[0]
        inputs = tf.TensorArray(tf.float32, steps, element_shape=x.shape[1:]).unstack(x)

        def body(t, h, value):
            new = cell(inputs.read(t), h)[0]
            return t + stride, new, extra(value, new) if extra else value

        zeros = tf.zeros([tf.shape(x)[1], cell.units])
        end = limit(steps) if limit else steps
        _, h, value = tf.while_loop(lambda t, *_: t < end, body, (first, zeros, zeros))
        return {"y": result(h, value)}

    return build


def checked(value, h):
    with tf.control_dependencies([tf.Assert(tf.size(h) > 0, [h])]):
        return tf.identity(value)


@forms
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (by_hand(stride=2), "does not read the steps 0, 1, 2"),
        (by_hand(first=1), "does not read the steps 0, 1, 2"),
        (by_hand(limit=lambda steps: steps - 1), "does not run once for each step"),
        (by_hand(extra=tf.add, result=tf.add), "the new state is not"),
        (by_hand(extra=lambda _, h: -h, result=tf.add), "neither its cell's output nor a state"),
        (by_hand(extra=checked, result=tf.add), "Assert"),
    ],
    ids=["step of 2", "starts at 1", "ends early", "another state", "another result", "a check"],
)
def test_another_loop_stays(tmp_path, form, build, reason):
    result = fuse(build, tmp_path, form)
    assert reason in result.misses
    assert loops_left(result) and not result.ops["OpweldRecurrent"]
    result.assert_same(request())


@forms
def test_a_loop_over_the_first_steps_fuses(tmp_path, form):
    result = fuse(by_hand(limit=lambda _: 3), tmp_path, form)
    assert_fused(result)
    result.assert_same(request(), request(steps=3))
    result.assert_both_reject(request(steps=2))


def test_weights_that_a_request_can_change_stay(tmp_path):
    def build():
        shift = placeholder("shift", [4])
        return {"y": rnn(Cell(activation=lambda a: tf.tanh(a + shift)), sequences())[0]}

    result = fuse(build, tmp_path)
    assert "from outside the loop" in result.misses and loops_left(result)


@forms
def test_large_weights_fuse(tmp_path, form):
    result = fuse(through(Cell(730)), tmp_path, form)
    assert_fused(result)
    assert not result.ops["VarHandleOp"]
    result.assert_same(request())


def test_a_loop_in_a_branch_runs_only_there(tmp_path):
    def build():
        x, wanted = sequences(), placeholder("wanted", [], tf.bool)
        first = tf.gather(x, [7], axis=1)[:, 0]
        return {"y": tf.cond(wanted, lambda: rnn(Cell(3), x)[1], lambda: first)}

    result = fuse(build, tmp_path)
    assert_fused(result)
    result.assert_same(request(steps=8, wanted=True), request(steps=8, wanted=False))


@forms
def test_a_state_kept_in_a_variable_is_still_kept(tmp_path, form):
    def build():
        kept = tf1.Variable(floats(4, 4))
        outputs, state = rnn(Cell(), sequences(shape=(4, None)), initial_state=kept.read_value())
        with tf.control_dependencies([kept.assign(state)]):
            return {"y": tf.identity(outputs)}

    result = fuse(build, tmp_path, form)
    assert_fused(result)
    first, second = (result.assert_same(request())["y"] for _ in range(2))
    assert not np.allclose(first, second)


@pytest.mark.parametrize("target", ["portable", "kunpeng"])
def test_other_targets_keep_the_loop_and_say_so(tmp_path, target):
    result = fuse(through(Cell()), tmp_path, target=target)
    assert loops_left(result) and not result.ops["OpweldRecurrent"]
    [note] = result.contexts["fuse_gru"].notes
    assert "The native target would fuse 1" in note


@forms
@pytest.mark.parametrize("fill", [1.0, 2.0])
def test_only_a_mask_of_ones_from_outside_is_ignored(tmp_path, form, fill):
    def build():
        x = sequences()
        masks = [tf.fill([tf.shape(x)[0], width], fill) for width in (x.shape[2], Cell.units)]

        class Masked(Cell):
            def dense(self, x, columns, name):
                return super().dense(x * masks[name - 1] if name else x, columns, name)

        return {"y": rnn(Masked(reset_after=True), x, lengths())[0]}

    result = fuse(build, tmp_path, form)
    assert (result.ops["OpweldRecurrent"], bool(loops_left(result))) == (fill == 1, fill != 1)
    result.assert_same(request())
