"""The verifier, given no requests, against results that are wrong on purpose."""

from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf

from opweld import Config
from opweld.backend import Source
from opweld.measure.reference import Reference
from opweld.measure.runner import Runner
from opweld.measure.verify import MismatchError, Verifier
from opweld.pipeline import intake
from tests.support.graphs import export, floats, placeholder, tf1

CONFIG = Config(benchmark=False)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with closing(Runner("tensorflow", CONFIG, tmp_path_factory.mktemp("runner"))) as runner:
        yield runner


@pytest.fixture
def verify(runner, tmp_path):
    """Holds `build(True)` to `build(False)`."""

    def run(build):
        original, result = (export(lambda c=c: build(c), tmp_path) for c in (False, True))
        model, reference = intake.load(original, CONFIG, tmp_path, []), Reference(runner, original)
        assert not intake.record(reference, model, [], CONFIG).warnings
        [check] = Verifier(reference, model, CONFIG).verify(result).signatures
        return check

    return run


def stored(value):
    """A variable, which Grappler cannot fold into its neighbours."""
    return tf.Variable(value, dtype=tf.float32)


def naive_log_softmax(logits):
    powers = tf.exp(logits - tf.reduce_max(logits, -1, keepdims=True))
    return tf.math.log(powers / tf.reduce_sum(powers, -1, keepdims=True))


def log_of_softmax(changed):
    logits = placeholder("x", [None, 4]) @ floats(4, 5)
    return {"y": naive_log_softmax(logits) if changed else tf.math.log(tf.nn.softmax(logits))}


def scaled_buckets(changed, x=None):
    x = placeholder("x", [None, 2]) if x is None else x
    scaled = (x - [18.0, 0.0]) / (stored if changed else tf.constant)([82.0, 110.0])
    return {
        "y": tf.gather(floats(4, 3), tf.raw_ops.Bucketize(input=scaled, boundaries=[0.25, 0.5]))
    }


def parsed_buckets(changed):
    spec = {"x": tf.io.FixedLenFeature([2], tf.float32)}
    parsed = tf.io.parse_example(placeholder("examples", [None], tf.string), spec)
    return scaled_buckets(changed, parsed["x"])


def offset_then_bias(changed):
    x = placeholder("x", [None, 3])
    time, offset, bias = x[:, 1:2], stored(1.7e9), stored(0.3)
    since = time + (bias - offset) if changed else (time - offset) + bias
    return {"y": tf.concat([since, x[:, ::2]], 1) @ floats(3, 2)}


def epsilon_logit(changed):
    p, epsilon = tf.math.log1p(placeholder("p", [None, 1])), stored(1e-9)
    return {"y": tf.math.log((1 + epsilon) - p if changed else (1 - p) + epsilon)}


def dropout_that_is_off(changed):
    keep = placeholder("keep_prob", [])
    hidden = tf1.nn.dropout(placeholder("x", [None, 64]), keep_prob=keep) @ floats(64, 5)
    return {"y": hidden + 0.01 * changed}


def any_rank_answered(changed):
    ids = placeholder("ids", [None], tf.int32)
    ids = tf.reshape(ids, [tf.shape(ids)[0], -1])[:, 0] if changed else ids
    return {"y": tf.gather(floats(9, 4), ids) @ floats(4, 2)}


def vector_refused(changed):
    score = placeholder("score", [None, 1])
    score = score if changed else tf.reshape(tf.negative(score) / stored(-1.0), [-1, 1])
    return {"y": tf.concat([score, placeholder("x", [None, 2])], 1)}


def one_user_refused(changed):
    user, item = placeholder("user", [None, 2]), placeholder("item", [None, 2])
    return {"y": tf.add_n([user, item]) if changed else user + item}


def id_cut_to_32_bits(changed):
    ids = placeholder("ids", [None], tf.int64)
    return {"y": tf.gather(floats(9, 4), tf.cast(ids, tf.int32) if changed else ids)}


def lengths_unchecked(changed):
    values, lengths = placeholder("values", [None, 3]), placeholder("lengths", [None], tf.int64)
    rows = tf.RaggedTensor.from_row_lengths(values, lengths, validate=not changed)
    return {"y": tf.reduce_sum(rows.to_tensor(), 1)}


def capped(changed):
    hidden = tf.nn.relu(placeholder("x", [None, 4]) @ floats(4, 3))
    return {"y": tf.minimum(hidden, 100.0) if changed else hidden}


def tiny_values_lost(changed):
    x = placeholder("x", [None, 4])
    return {"y": tf.math.log(x * x + 1e-12 * changed + tf.cast(tf.equal(x, 0), tf.float32))}


@pytest.mark.parametrize(
    ("build", "found"),
    [
        (log_of_softmax, "floats times .* -inf instead of"),
        (scaled_buckets, "beside thresholds, output 'y' is off"),
        (parsed_buckets, "beside thresholds, output 'y' is off"),
        (offset_then_bias, "output 'y' is off"),
        (epsilon_logit, "cancel a constant, .* -inf instead of"),
        (dropout_that_is_off, "output 'y' is off by up to 0.01"),
        (any_rank_answered, r"'ids' of shape \[7, 1\], the result accepts"),
        (vector_refused, r"'score' of shape \[7, 1, 1\], the result refuses"),
        (one_user_refused, r"of shape \[1, 2\], the result refuses"),
        (id_cut_to_32_bits, "'ids' holding .*, the result accepts"),
        (lengths_unchecked, "'lengths' holding .*, the result (accepts|does not run)"),
        (capped, "floats times .* 100.0 instead of"),
        (tiny_values_lost, "output 'y' is off"),
    ],
)
def test_a_wrong_result_is_caught(verify, build, found):
    with pytest.raises(MismatchError, match=found):
        verify(build)


def reordered_product(x, weights, changed):
    return tf.reverse(x, [1]) @ weights[::-1] if changed else x @ weights


def test_rounding_that_large_inputs_amplify_is_no_alarm(verify):
    def build(changed):
        x = placeholder("x", [None, 40])
        hidden = reordered_product(x, floats(40, 16) / 20, changed)
        bucket = tf.raw_ops.Bucketize(input=x, boundaries=[0.5])
        return {"wave": tf.sin(hidden), "whole": tf.floor(hidden / 100), "bucket": bucket}

    check = verify(build)
    assert (check.status, check.samples, check.probes > 10) == ("equal", {"generated": 9}, True)


def test_dropout_that_is_off_is_compared_and_equal(verify):
    def build(changed):
        x = placeholder("x", [None, 8])
        return {"y": tf.nn.dropout(x, rate=stored(0.0))}

    check = verify(build)
    assert (check.status, check.outputs[0].random_op) == ("equal", None)


def test_a_rare_random_event_is_no_alarm(verify):
    def build(changed):
        tf1.set_random_seed(int(changed))
        return {"y": placeholder("x", [None]) + tf.floor(tf.random.uniform([]) + 0.1)}

    assert verify(build).status == "partial"


def test_an_output_of_random_size_is_compared_by_rank(verify):
    def build(changed):
        tf1.set_random_seed(int(changed))
        return {"y": tf.fill([tf.random.uniform([], 1, 99, tf.int32)], placeholder("x", []))}

    assert verify(build).reason.startswith("only dtype and rank were compared for random y")


@pytest.mark.parametrize("shift", [0, 1])
def test_ids_of_a_top_k_may_swap_only_where_scores_tie(verify, shift):
    def build(changed):
        twins = np.repeat(floats(4, 20), 2, axis=1)
        twins[:, int(changed) :: 2] *= 1 + 1e-6
        scores, ids = tf.math.top_k(placeholder("x", [None, 4]) @ twins, 10)
        return {"scores": scores, "ids": tf.roll(ids, shift * changed, 1)}

    if shift:
        with pytest.raises(MismatchError, match="output 'ids' differs"):
            verify(build)
    else:
        assert verify(build).status == "equal"


def test_a_result_may_refuse_a_shape_that_contradicts_the_signature(verify):
    def build(changed):
        x = placeholder("x", [None, 5])
        return {"y": tf.reduce_sum(tf.reshape(x, [tf.shape(x)[0], 5 if changed else -1]), 1)}

    check = verify(build)
    assert (check.status, check.stricter_on) == ("equal", ["x"])


def test_a_model_that_takes_one_size_gets_more_samples_of_that_size(verify):
    check = verify(lambda changed: {"y": tf.reshape(placeholder("x", [None]), [])})
    assert (check.status, check.samples) == ("equal", {"generated": 12})


def test_fewer_than_four_samples_are_too_little_evidence(verify):
    def build(changed):
        x = placeholder("x", [None, 9])
        with tf.control_dependencies([tf1.assert_equal(tf.norm(x), 0.0)]):
            return {"y": x + 1}

    check = verify(build)
    assert (check.status, check.samples) == ("partial", {"generated": 1})
    assert "Samples are generated" in check.reason
    assert "at least 3 more real requests" in check.reason


def test_a_table_that_no_server_fills_is_named(runner, tmp_path):
    with tf.Graph().as_default(), tf1.Session() as session:
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
        word = placeholder("word", [None], tf.string)
        tf1.saved_model.simple_save(
            session, str(tmp_path / "model"), {"word": word}, {"id": table.lookup(word)}
        )
    source = Source("saved_model", tmp_path / "model")
    model, reference = intake.load(source, CONFIG, tmp_path, []), Reference(runner, source)
    intake.record(reference, model, [], CONFIG)
    [check] = Verifier(reference, model, CONFIG).verify(source).signatures
    assert check.status == "unverified"
    assert "a server refuses the original too (Table not initialized" in check.reason
