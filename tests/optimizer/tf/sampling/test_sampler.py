import numpy as np
import pytest
import tensorflow as tf

from opweld.backend import RejectedError
from opweld.errors import ModelError
from opweld.tf import backend
from opweld.tf.sampling.warmup import WARMUP_FILE
from tests.support.graphs import export, export_function, floats, placeholder, rewrite


def answers(source):
    """The accepted requests, each with the original's answer."""
    result = rewrite(source)
    sampler, accepted = backend.sampler(result.model), []
    result.runtimes[0].run("serving_default", sampler.typical("serving_default", 33))
    for sample in sampler.checks("serving_default"):
        try:
            accepted.append(sample.feeds | result.runtimes[0].run(sample.signature, sample.feeds))
        except RejectedError:
            continue
    return accepted


def seen(accepted, key):
    return {value for answer in accepted for value in answer[key].ravel().tolist()}


def vocabulary():
    entries = tf.lookup.KeyValueTensorInitializer(["red", "green"], [0, 1])
    return tf.lookup.StaticHashTable(entries, -1)


def test_ids_words_and_missing_values(tmp_path):
    def build():
        ids = tf.cast(placeholder("ids", [None, 2], tf.int64), tf.int32)
        words = placeholder("words", [None], tf.string)
        return {
            "rows": tf.gather(tf.Variable(floats(11, 3)), tf.reshape(ids, [-1])),
            "found": vocabulary().lookup(words),
            "present": tf.not_equal(words, "NA"),
        }

    accepted = answers(export(build, tmp_path))
    assert seen(accepted, "ids") == set(range(11))
    assert seen(accepted, "found") == {-1, 0, 1}
    assert seen(accepted, "present") == {False, True}
    assert len({len(answer["ids"]) for answer in accepted}) > 3


def test_examples_follow_the_parser(tmp_path):
    def build():
        spec = {
            "size": tf.io.FixedLenFeature([2], tf.float32),
            "id": tf.io.FixedLenFeature([], tf.int64, default_value=4),
            "colors": tf.io.VarLenFeature(tf.string),
            "tags": tf.io.RaggedFeature(tf.int64),
        }
        parsed = tf.io.parse_example(placeholder("examples", [None], tf.string), spec)
        return {
            "size": parsed["size"],
            "row": tf.gather([0, 1, 2, 3, 4], parsed["id"]),
            "colors": vocabulary().lookup(parsed["colors"].values),
            "tags": parsed["tags"].row_lengths(),
        }

    accepted = answers(export(build, tmp_path))
    assert seen(accepted, "row") == set(range(5))
    assert seen(accepted, "colors") == {-1, 0, 1}
    assert {0, 1, 3} <= seen(accepted, "tags")


def test_sparse_and_ragged_inputs(tmp_path):
    def serve(sparse, ragged):
        dense = tf.sparse.to_dense(sparse, validate_indices=True)
        return {"total": tf.reduce_sum(dense, 1) + tf.reduce_sum(ragged, 1)}

    specs = [tf.SparseTensorSpec([None, None]), tf.RaggedTensorSpec([None, None], tf.float32)]
    assert len(answers(export_function(serve, specs, tmp_path))) >= 9


def test_lengths_fit_their_sequences(tmp_path):
    def build():
        lengths = placeholder("lengths", [None], tf.int32)
        return {"y": tf.reverse_sequence(placeholder("x", [None, None]), lengths, 1, 0)}

    assert {0, 20} <= seen(answers(export(build, tmp_path)), "lengths")


def field(number, *parts):
    payload = b"".join(parts)
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


def test_warmup_requests_are_used(tmp_path):
    source = export(lambda: {"y": -placeholder("x", [None])}, tmp_path)
    tensor = tf.make_tensor_proto([42.0]).SerializeToString()
    request = field(1, field(1, b"name")), field(2, field(1, b"x"), field(2, tensor))
    (source.path / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(source.path / WARMUP_FILE)) as writer:
        writer.write(field(6, field(1, *request)))
    sample = backend.sampler(rewrite(source).model).checks("serving_default")[0]
    assert sample.origin == "warmup"
    assert np.array_equal(sample.feeds["x"], [42])

    (source.path / WARMUP_FILE).write_bytes(b"not a record file")
    with pytest.raises(ModelError, match="warmup_requests is damaged"):
        backend.sampler(rewrite(source).model)
