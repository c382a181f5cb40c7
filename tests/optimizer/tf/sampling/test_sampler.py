import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2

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
    for sample in (sample for sample in sampler.checks("serving_default") if not sample.probe):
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


def repeated(lengths):
    return tf.repeat(tf.range(tf.size(lengths)), lengths)


def starts_to_rows(starts, ids):
    splits = tf.concat([starts, tf.shape(ids)], 0)
    return repeated(splits[1:] - splits[:-1])


ROW_IDS = {
    "splits": lambda cuts, ids: repeated(cuts[1:] - cuts[:-1]),
    "starts": starts_to_rows,
    "lengths": lambda cuts, ids: repeated(cuts),
    "row ids": lambda cuts, ids: cuts,
}
RAGGED = ["row_splits", "row_lengths", "row_starts", "row_limits", "value_rowids"]


@pytest.mark.parametrize("spelling", [*ROW_IDS, *RAGGED])
def test_flat_values_fit_their_partition_whatever_their_names(tmp_path, spelling):
    def build():
        ids, cuts = (placeholder(name, [None], tf.int32) for name in "ab")
        rows = tf.gather(floats(11, 3), ids) * placeholder("c", [None])[:, None]
        if spelling in RAGGED:
            return {"y": getattr(tf.RaggedTensor, f"from_{spelling}")(rows, cuts).to_tensor()}
        return {"y": tf.math.segment_sum(rows, ROW_IDS[spelling](cuts, ids))}

    accepted = answers(export(build, tmp_path))
    assert len(accepted) >= 7
    assert any(len(a["y"]) == 131 < len(a["a"]) for a in accepted)


def csv_lines(text):
    word, number = tf.io.decode_csv(text, [[""], tf.zeros([0])], ";", select_cols=[1, 3])
    return word, number


def weighted_tags(text):
    pairs = tf.reshape(tf.strings.split(tf.strings.split(text, "|").values, ":").values, [-1, 2])
    return pairs[:, 0], tf.strings.to_number(pairs[:, 1])


def sequence_examples(text):
    context = {"age": tf.io.FixedLenFeature([2], tf.float32)}
    steps = {"word": tf.io.FixedLenSequenceFeature([], tf.string)}
    parsed = tf.io.parse_sequence_example(text, context, steps)
    return parsed[1]["word"], parsed[0]["age"]


def example_lists(text):
    files = descriptor_pb2.FileDescriptorSet()
    lists = files.file.add(name="lists.proto").message_type.add(name="List")
    lists.field.add(name="examples", number=1, type="TYPE_BYTES", label="LABEL_REPEATED")
    source = b"bytes://" + files.SerializeToString()
    _, [examples] = tf.io.decode_proto(text, "List", ["examples"], [tf.string], source)
    spec = {"word": tf.io.VarLenFeature(tf.string), "number": tf.io.VarLenFeature(tf.float32)}
    parsed = tf.io.parse_example(tf.reshape(examples, [-1]), spec)
    return parsed["word"].values, parsed["number"].values


@pytest.mark.parametrize("parse", [csv_lines, weighted_tags, sequence_examples, example_lists])
def test_what_is_inside_a_parsed_string_suits_the_ops_behind_the_parser(tmp_path, parse):
    def build():
        word, number = parse(placeholder("text", [None], tf.string))
        return {"found": vocabulary().lookup(word), "number": number}

    accepted = answers(export(build, tmp_path))
    assert len(accepted) == 9
    assert seen(accepted, "found") == {-1, 0, 1}
    assert len(seen(accepted, "number")) >= 10


def field(number, *parts):
    payload = b"".join(parts)
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


def tensor_entry(name):
    return field(2, field(1, name), field(2, tf.make_tensor_proto([42.0]).SerializeToString()))


SPEC = field(1, field(1, b"name"))
EXAMPLES = field(2, field(1, field(1, b"one")))
IS_ALIAS = bytes([6 << 3, 1])


def warmed_up(folder, record):
    def build():
        return {"y": -placeholder("x", [None]), "z": placeholder("inputs", [None], tf.string)}

    source = export(build, folder)
    (source.path / WARMUP_FILE).parent.mkdir()
    with tf.io.TFRecordWriter(str(source.path / WARMUP_FILE)) as writer:
        writer.write(record)
    return source


@pytest.mark.parametrize(
    ("kind", "request_parts", "feeds"),
    [
        (2, [SPEC, EXAMPLES], {"inputs": [b"one"]}),
        (3, [SPEC, EXAMPLES], {"inputs": [b"one"]}),
        (4, [field(1, SPEC), EXAMPLES], {"inputs": [b"one"]}),
        (5, [SPEC, tensor_entry(b"x"), IS_ALIAS], {"x": [42]}),
        (5, [SPEC, tensor_entry(b"x:0"), tensor_entry(b"inputs")], {"x": [42], "inputs": [42]}),
        (6, [SPEC, tensor_entry(b"x")], {"x": [42]}),
        (7, [SPEC, tensor_entry(b"x")], {"x": [42]}),
    ],
)
def test_every_kind_of_warmup_record_is_used(tmp_path, kind, request_parts, feeds):
    source = warmed_up(tmp_path, field(kind, field(1, *request_parts)))
    sampler = backend.sampler(rewrite(source).model)
    sample = sampler.checks("serving_default")[0]
    assert (sample.origin, sampler.warnings) == ("warmup", [])
    assert {key: array.tolist() for key, array in sample.feeds.items()} == feeds


def test_a_warmup_record_with_an_unknown_key_gives_a_warning(tmp_path):
    source = warmed_up(tmp_path, field(6, field(1, tensor_entry(b"x"), tensor_entry(b"label"))))
    sampler = backend.sampler(rewrite(source).model)
    assert list(sampler.checks("serving_default")[0].feeds) == ["x"]
    assert "which were ignored: 'label'" in sampler.warnings[0]


def test_a_damaged_warmup_file_is_named(tmp_path):
    source = warmed_up(tmp_path, b"")
    (source.path / WARMUP_FILE).write_bytes(b"not a record file")
    with pytest.raises(ModelError, match="warmup_requests is damaged"):
        backend.sampler(rewrite(source).model)
