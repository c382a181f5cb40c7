import numpy as np
import pytest
import tensorflow as tf

from opweld.backend import Source
from opweld.tf import backend
from opweld.tf.sampling.warmup import WARMUP_FILE
from tests.support.graphs import (
    TARGETS,
    export,
    export_function,
    floats,
    placeholder,
    rewrite,
    strings,
    tf1,
)


def scorer():
    x, word = placeholder("x", [None, 2]), placeholder("word", [None], tf.string)
    return {"y": x + 1, "length": tf.strings.length(word)}


REQUESTS = [{"x": floats(n, 2), "word": strings([b"\xff"] * n)} for n in (1, 200)]


def recorded(folder):

    model = rewrite(Source("saved_model", folder / "model"), scratch=folder.parent).model
    return [s for s in backend.sampler(model).checks("serving_default") if s.origin == "warmup"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_gets_its_smallest_generated_request(equipped, target, tmp_path):
    folder = equipped(export(scorer, tmp_path), *REQUESTS, target=target)
    (sample,) = recorded(folder)
    np.testing.assert_equal(sample.feeds, REQUESTS[0])
    assert (folder / "serving").exists() == (target == "native")


def test_the_originals_own_file_is_kept(equipped, tmp_path):
    source = export(scorer, tmp_path)
    (source.path / "assets.extra").mkdir()
    (source.path / WARMUP_FILE).write_bytes(b"")
    assert (equipped(source, *REQUESTS) / "model" / WARMUP_FILE).read_bytes() == b""


@pytest.mark.parametrize("origin", ["requests", "warmup"])
def test_the_users_data_is_written_nowhere(equipped, origin, tmp_path):
    folder = equipped(export(scorer, tmp_path), *REQUESTS, origin=origin)
    assert not (folder / "model" / WARMUP_FILE).exists()
    assert not (folder / "serving/request.json").exists()


def test_a_signature_that_changes_state_is_not_warmed_up(equipped, tmp_path):
    def counter():
        total = tf1.get_variable("total", initializer=0.0)
        return {"y": tf1.assign_add(total, placeholder("x", [])) + 0}

    folder = equipped(export(counter, tmp_path), {"x": np.float32(1)})
    assert not (folder / "model" / WARMUP_FILE).exists()


def test_a_signature_that_fills_a_table_is_not_warmed_up(equipped, tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def remember(x):
        seen = table.lookup(x)
        table.insert(x, seen + 1)
        return {"y": seen}

    source = export_function(remember, [tf.TensorSpec([None], tf.int64, "x")], tmp_path, table)
    assert not (equipped(source, {"x": np.int64([1])}) / "model" / WARMUP_FILE).exists()
