import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import opweld
from opweld.backend import Sample
from opweld.config import Config
from opweld.errors import VerificationError
from opweld.measure.runner import Runner
from opweld.tf import backend
from opweld.tf.recipes.commands import read_pattern
from opweld.tf.recipes.verifying import verify_recipes
from tests.support.blocks import Block, layer_norm, looped
from tests.support.graphs import export, floats, placeholder

WEIGHTS = floats(64, 8)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with closing(Runner("tensorflow", Config(), tmp_path_factory.mktemp("runner"))) as runner:
        yield runner


@pytest.fixture
def verify(runner, tmp_path):
    def verify(source, recipe):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        model = backend.load(source, Config(), scratch)
        return verify_recipes(model, [recipe], [], runner, Config(), scratch)

    return verify


def model_of(compute, folder, dtype=tf.float32, frozen=False):
    def build():
        return {"y": tf.identity(compute(placeholder("x", [None, 64], dtype)), "end")}

    return export(build, folder, frozen)


def recipe_of(pattern, replacement, folder, dtype=tf.float32, frozen=False, **more):
    source, other = (model_of(f, folder, dtype, frozen) for f in (pattern, replacement))
    graph = read_pattern(Block(other, "end", "x").path).model_dump(include={"nodes", "results"})
    return source, Block(source, "end", "x").recipe(graph=graph, **more)


def capped(x):
    return tf.minimum(tf.nn.relu(x), 100)


def normal(x, epsilon=1e-3):
    centered = x - tf.reduce_mean(x, -1, keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_mean(centered**2, -1, keepdims=True) + epsilon)


def normal_by_moments(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.maximum(tf.reduce_mean(tf.square(x), -1, keepdims=True) - tf.square(mean), 0)
    inverse = tf.math.rsqrt(variance + 1e-3)
    return x * inverse - mean * inverse


def softmax(x):
    return tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, keepdims=True)


def ids(x):
    return tf.gather(np.arange(120), x)


WRONG = {
    "a cap": (tf.nn.relu, capped),
    "a far cap": (tf.nn.relu, lambda x: tf.minimum(tf.nn.relu(x), 1e20)),
    "behind a product": (lambda x: tf.nn.relu(x) @ WEIGHTS, lambda x: capped(x) @ WEIGHTS),
    "another epsilon": (lambda x: normal(x, 1e-9), lambda x: normal(x, 1e-8)),
    "an overflow": (tf.nn.softmax, softmax),
    "on a threshold": (lambda x: x > 7.3, lambda x: x >= 7.3),
    "at ties": (tf.round, lambda x: tf.floor(x + 0.5)),
    "near zero": (tf.math.log, lambda x: tf.math.log(x + 1e-9)),
    "negative integers": (lambda x: x % 7, lambda x: tf.truncatemod(x, 7), tf.int64),
    "the last ids": (ids, lambda x: ids(tf.minimum(x, 110)), tf.int32),
}
RIGHT = {
    "cancellation": (normal_by_moments, normal),
    "a constant row": (lambda x: layer_norm(x, "n", None, None), lambda x: normal(x, 1e-12)),
    "the pattern overflows": (softmax, tf.nn.softmax),
    "another order of sums": (lambda x: (x * 3) @ WEIGHTS, lambda x: (x @ WEIGHTS) * 3),
    "rounding before a jump": (lambda x: tf.floor(x * 0.1 * 7), lambda x: tf.floor(x * 0.7)),
    "saturation": (
        lambda x: tf.sigmoid(x) * x[::-1],
        lambda x: (tf.tanh(x * 0.5) + 1) * 0.5 * x[::-1],
    ),
    "powers": (lambda x: x**3, lambda x: x * x * x),
    "half precision": (lambda x: x * 0.1 * 7, lambda x: x * 0.7, tf.float16),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_difference_names_the_file_and_the_input(verify, tmp_path, case):
    pattern, replacement, *dtype = WRONG[case]
    with pytest.raises(VerificationError, match=r"recipe\.yaml differs .* input_0 \(x\) from"):
        verify(*recipe_of(pattern, replacement, tmp_path, *dtype))


@pytest.mark.parametrize("case", RIGHT)
def test_rounding_raises_no_alarm(verify, tmp_path, case):
    pattern, replacement, *dtype = RIGHT[case]
    checked = verify(*recipe_of(pattern, replacement, tmp_path, *dtype, frozen=True))
    assert not checked.warnings
    assert "at 1 of 1 copies" in checked.notes[0]


def test_xla_may_round_differently_where_the_variance_is_zero(verify, tmp_path):
    def norm(x):
        return layer_norm(x, "n", tf.Variable(WEIGHTS[:, 0]), tf.Variable(WEIGHTS[:, 1]))

    source = model_of(norm, tmp_path)
    assert verify(source, Block(source, "end", "x").recipe(xla=True)).notes


def test_an_input_that_decides_a_size_keeps_the_values_of_a_request(verify, tmp_path):
    def build():
        lengths = tf.math.count_nonzero(placeholder("x", [None, 4]), 1, name="n")
        return {"y": tf.identity(tf.sequence_mask(tf.identity(lengths, "lengths")), "end")}

    source = export(build, tmp_path)
    checked = verify(source, Block(source, "end", "lengths").as_graph())
    assert "on 1 sets of inputs" in checked.notes[0]


@pytest.mark.parametrize("frames", [True, False])
def test_a_copy_in_a_loop_is_verified_within_its_range(verify, tmp_path, frames):
    pair = lambda x: tf.nn.relu(x) * WEIGHTS[:, 0], lambda x: capped(x) * WEIGHTS[:, 0]

    def loop(x):
        weight = tf.Variable(WEIGHTS[:, 0])
        return looped(lambda h: tf.nn.relu(h) * weight, x, frames)

    source = model_of(loop, tmp_path)
    with pytest.raises(VerificationError, match="on the way to 'y'"):
        verify(source, recipe_of(*pair, tmp_path)[1])
    checked = verify(source, recipe_of(*pair, tmp_path, range={"input_0": [None, 100]})[1])
    assert "recipe.yaml holds only for input_0 (x) up to 100" in checked.warnings[0]
    samples = (
        Sample("serving_default", {"x": np.full((2, 64), value, np.float32)}, "generated")
        for value in (1, 99)
    )
    # The second grows past 100 only in a later step.
    assert list(map(checked.is_outside, samples)) == [False, True]


def test_a_replacement_that_crashes_takes_down_only_the_runner(verify, tmp_path):
    def trap(x):
        # The lowest integer over -1 traps on x86, and is a wrong answer elsewhere.
        return tf.truncatediv(x * 0 + tf.int32.min, x * 0 - 1)

    with pytest.raises(VerificationError, match=r"recipe\.yaml differs"):
        verify(*recipe_of(tf.abs, trap, tmp_path, tf.int32))
    assert verify(*recipe_of(tf.square, lambda x: x * x, tmp_path)).notes


def test_a_job_accepts_a_recipe_within_its_range_and_repeats_it(tmp_path):
    source, recipe = recipe_of(tf.nn.relu, capped, tmp_path, range={"input_0": [-100, 100]})
    config = {"passes": [], "benchmark": False}
    report = opweld.optimize(source.path, tmp_path / "out", config, recipes=[recipe])
    assert (report.verification.status, report.ops_after["Minimum"]) == ("equal", 1)
    assert "holds only for input_0 (x) from -100 to 100" in " ".join(report.warnings)
