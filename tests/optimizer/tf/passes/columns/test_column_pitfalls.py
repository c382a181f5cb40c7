"""Inputs that break optimizers of embedding columns. Each runs for every target."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import columns
from tests.support.columns import (
    assert_alike,
    fc,
    hashed,
    lookup,
    safe_lookup,
    sparse_input,
    sparse_request,
    table,
    weights_for,
    words,
)
from tests.support.graphs import export, export_function, floats, placeholder, tf1

COMBINERS = ["sum", "mean", "sqrtn"]


@pytest.fixture
def expect_fused(target):
    def check(result):
        columns.assert_lowered(result, target)
        return result

    return check


def embedded(*names, buckets=10):
    features = {name: placeholder(name, [None], tf.string) for name in names}
    hashes = [fc.categorical_column_with_hash_bucket(name, buckets) for name in names]
    return fc.input_layer(features, [fc.embedding_column(column, 4) for column in hashes])


def test_another_ignore_value(fuse, expect_fused):
    result = expect_fused(fuse(lambda: safe_lookup(table(), hashed(width=1, missing="NA"))))
    answer = result.assert_same({"x": [["NA"], [""], ["a"]]})
    assert answer["y"].any(axis=1).tolist() == [False, True, True]


def test_another_prune_threshold(fuse, expect_fused):
    def build():
        ids = hashed(width=1)
        filled, empty = tf.sparse.fill_empty_rows(tf.sparse.retain(ids, ids.values >= 3), 0)
        rows = lookup(table(), filled, None)
        return tf1.where(empty, tf.zeros_like(rows), rows)

    expect_fused(fuse(build)).assert_same({"x": [[str(number)] for number in range(40)]})


def test_default_id(fuse, expect_fused):
    result = expect_fused(fuse(lambda: safe_lookup(table(), hashed(width=1), default_id=5)))
    answer = result.assert_same({"x": [["a"], [""]]})
    assert np.array_equal(answer["y"][1], floats(10, 4)[5])


def test_default_id_outside_the_table(fuse):
    result = fuse(lambda: safe_lookup(table(), hashed(width=1), default_id=10))
    result.assert_same({"x": [["a"]]})
    result.assert_both_reject({"x": [[""]]})


@pytest.mark.parametrize("combiner", COMBINERS)
def test_several_values_to_a_row(fuse, expect_fused, combiner):
    result = expect_fused(fuse(lambda: safe_lookup(table(), hashed(width=3), combiner=combiner)))
    result.assert_same({"x": words(20, 3)}, {"x": [["", "", ""]]}, {"x": words(0, 3)})


def test_float16_table(fuse):
    result = fuse(lambda: safe_lookup(tf.constant(floats(10, 4), tf.float16), hashed(width=1)))
    assert "float16" in result.misses
    result.assert_same({"x": words(8, 1)})


def test_empty_batch(fuse, expect_fused):
    expect_fused(fuse(lambda: embedded("a", "b"))).assert_same({"a": [], "b": []})


def test_a_linear_model_rejects_an_empty_batch(fuse, expect_fused):
    def build():
        features = {"x": placeholder("x", [None], tf.string)}
        return fc.linear_model(features, [fc.categorical_column_with_hash_bucket("x", 10)])

    expect_fused(fuse(build)).assert_both_reject({"x": []})


def test_a_table_shared_by_two_columns(fuse, expect_fused):
    def build():
        shared = tf.constant(floats(10, 4))
        return tf.concat([safe_lookup(shared, hashed(10, name, 1)) for name in "ab"], 1)

    expect_fused(fuse(build)).assert_same({"a": words(9, 1), "b": words(9, 1, seed=1)})


def test_the_shape_of_another_tensor(fuse):
    def build():
        ids, other = hashed(width=1), placeholder("other", [None, 1])
        return safe_lookup(
            table(), tf.SparseTensor(ids.indices, ids.values, tf.shape(other, tf.int64))
        )

    result = fuse(build)
    answer = result.assert_same({"x": [["a"], ["b"]], "other": floats(5, 1)})
    assert len(answer["y"]) == 5
    result.assert_both_reject({"x": [["a"], ["b"]], "other": floats(1, 1)})


@pytest.mark.parametrize("buckets", [1, 2])
def test_ids_in_bucket_zero(fuse, expect_fused, buckets):
    answer = expect_fused(fuse(lambda: embedded("x", buckets=buckets))).assert_same(
        {"x": list("abcdefg")}
    )
    assert answer["y"].any(axis=1).all()


def test_strings_are_hashed_whole(fuse, expect_fused):
    texts = [b"a\0b", b"a\0c", b"a", b"\0", b"\xff\xfe", b"x" * 100_000, b"x" * 100_001]
    texts += [np.random.default_rng(size).bytes(size) for size in range(1, 270)]
    expect_fused(fuse(lambda: embedded("x", buckets=997))).assert_same({"x": texts})


def test_more_buckets_than_rows(fuse, expect_fused):
    result = expect_fused(fuse(lambda: safe_lookup(table(10), hashed(100, width=1))))
    requests = [{"x": [[str(number)], [""]]} for number in range(60)]
    assert 0 < assert_alike(result, *requests) < len(requests)


def test_ids_out_of_range(fuse, expect_fused):
    def build():
        ids = [placeholder(name, [None], tf.int64) for name in "ab"]
        return tf.concat([tf.gather(table(10), ids[0]), tf.gather(table(20), ids[1])], 1)

    result = expect_fused(fuse(build))
    result.assert_same({"a": [0, 9], "b": [19, 0]})
    result.assert_both_reject(*({"a": [id_], "b": [0]} for id_ in (10, -1, 2**32, -(2**63))))
    result.assert_both_reject({"a": [0], "b": [20]}, {"a": [0], "b": [-1]})


def test_unequal_batches(fuse, expect_fused):
    result = expect_fused(fuse(lambda: embedded("a", "b")))
    result.assert_both_reject({"a": ["a", "b"], "b": ["a"]}, {"a": ["a"], "b": ["a", "b", ""]})


@pytest.mark.parametrize(("function", "rows"), [(lookup, 2), (safe_lookup, 3)])
def test_trailing_empty_rows(fuse, expect_fused, function, rows):
    result = expect_fused(fuse(lambda: function(table(), sparse_input(), None)))
    assert len(result.assert_same(sparse_request([[], [1], []]))["y"]) == rows
    result.assert_same(sparse_request([[], []]), sparse_request([]))


@pytest.mark.parametrize("function", [lookup, safe_lookup])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_zero_and_negative_weights(fuse, expect_fused, function, combiner):
    def build():
        ids = sparse_input()
        return function(table(), ids, weights_for(ids), combiner=combiner)

    ids = sparse_request([[1, 2], [3], [], [4, 5], [6, 7], [8], [9]])
    weights = [0.5, 2, 0, 1, -1, -2, 0.25, np.nan, 3]
    expect_fused(fuse(build)).assert_same({**ids, "w": weights})


@pytest.mark.parametrize("function", [lookup, safe_lookup])
def test_malformed_sparse_inputs(fuse, expect_fused, function):
    def build():
        ids = sparse_input()
        return function(table(), ids, weights_for(ids), combiner="sum")

    good = {**sparse_request([[1, 2], [3]]), "w": [1, 2, 3]}
    changes = [
        {"x_indices": [[1, 0], [0, 0], [0, 1]]},
        {"x_indices": [[0, 0], [0, 7], [1, 0]]},
        {"x_indices": [[0, 0], [0, 1], [2, 0]]},
        {"x_indices": [[-1, 0], [0, 1], [1, 0]]},
        {"x_indices": [[0, 0], [0, 1], [9, 0]], "x_values": [1, 2, -1]},
        {"x_values": [1, 2], "w": [1, 2]},
        {"x_values": [1, 2, 3, 4], "w": [1, 2, 3, 4]},
        {"x_values": [1, -1, -1], "w": [2]},
        {"x_values": [1, 2, 10]},
        {"w": [2]},
        {"w": [1, 2]},
        {**sparse_request([[1]]), "w": []},
        {**sparse_request([[]]), "w": [1]},
    ]
    result = expect_fused(fuse(build))
    assert 1 < assert_alike(result, good, *({**good, **change} for change in changes)) < 10


def test_keras_hashes_the_empty_string_and_wraps_negative_ids(target, expect_fused, tmp_path):
    layers = [tf.keras.layers.Hashing(10), *(tf.keras.layers.Embedding(10, 4) for _ in range(2))]

    def serve(x, ids):
        return {"y": tf.concat([layers[1](layers[0](x)), layers[2](ids)], 1)}

    specs = [tf.TensorSpec([None], tf.string, "x"), tf.TensorSpec([None], tf.int64, "ids")]
    serve(tf.constant(["a"]), tf.constant([1]))
    weights = [variable.value for layer in layers for variable in layer.weights]
    result = expect_fused(columns.fuse(export_function(serve, specs, tmp_path, *weights), target))
    assert result.assert_same({"x": ["", "a", "b"], "ids": [-1, 9, -10]})["y"].all()
    result.assert_both_reject({"x": ["a"], "ids": [-11]}, {"x": ["a"], "ids": [10]})


@pytest.mark.parametrize("width", [1, 3])
def test_nan_in_row_zero(fuse, expect_fused, width):
    values = floats(10, 4)
    values[0] = np.nan
    result = expect_fused(fuse(lambda: safe_lookup(tf.constant(values), hashed(width=width))))
    result.assert_same({"x": [[str(number)] * width for number in range(40)]})
    assert not result.assert_same({"x": [[""] * width]})["y"].any()


def test_an_interior_node_has_another_user(target, expect_fused, tmp_path):
    def build():
        ids = hashed(width=2)
        rows = safe_lookup(table(), ids)
        return {"ids": ids.values, "rows": rows, "joined": tf.concat([rows, rows * 2], 1)}

    source = export(build, tmp_path)
    expect_fused(columns.fuse(source, target)).assert_same({"x": words(7, 2)})
