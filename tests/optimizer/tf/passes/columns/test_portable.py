"""What the portable target merges, and that merging changes no answer and no error."""

import numpy as np
import pytest
import tensorflow as tf

from opweld.tf.passes.columns.portable import stores
from tests.support import columns
from tests.support.columns import (
    assert_alike,
    fc,
    hashed,
    integers,
    safe_lookup,
    shards,
    sparse_input,
    sparse_request,
    table,
    weights_for,
    words,
)
from tests.support.graphs import export, floats, placeholder, tf1
from tests.support.serving import newer_than_2_15

LARGE = 300_000


@pytest.fixture
def portable(tmp_path):
    def fuse(build, frozen=False):
        source = export(columns.randomized(lambda: {"y": build()}), tmp_path, frozen)
        result = columns.fuse(source, "portable")
        assert not {op for op in result.ops if op.endswith("FillEmptyRows")}, result.misses
        assert frozen or not newer_than_2_15(source.path, result.saved.path)
        return result

    return fuse


def one_value(name, rows, width=4, **options):
    values = floats(rows, width, seed=ord(name))
    return safe_lookup(tf1.Variable(values), hashed(rows, name, 1), **options)


def texts(names, batch=50):
    return {name: words(batch, 1, seed=ord(name)) for name in names}


def variable_bytes(result):
    return sum(np.prod(n.attr("shape")) * 4 for n in result.model.graph.find("VarHandleOp"))


def test_both_sides_share_one_hash_and_gather_once_each(portable):
    def build():
        features = {name: placeholder(name, [None], tf.string) for name in ("c1", "c10", "c2")}
        hashes = [
            fc.categorical_column_with_hash_bucket(*c)
            for c in zip(features, (997, 64, 1), strict=True)
        ]
        features |= {name: placeholder(name, [None]) for name in ("n1", "n10", "n2")}
        numeric = [fc.numeric_column(name) for name in ("n1", "n10", "n2")]
        deep = fc.input_layer(features, numeric + [fc.embedding_column(c, 4) for c in hashes])
        wide = fc.linear_model(features, numeric + hashes)
        return deep + wide

    result = portable(build)
    counts = {
        op: result.ops[op] for op in ("Fingerprint", "GatherV2", "Pack", "MatMul", "ExpandDims")
    }
    assert counts == {"Fingerprint": 1, "GatherV2": 2, "Pack": 2, "MatMul": 1, "ExpandDims": 0}
    # Half of all hashes have the top bit set, which a signed remainder would get wrong.
    many = [str(number) for number in range(200)]
    numbers = {name: floats(200, seed=len(name)) for name in ("n1", "n10", "n2")}
    result.assert_same({"c1": many, "c10": many[::-1], "c2": words(200), **numbers})


def test_mixed_widths_keep_their_order(portable):
    def build():
        parts = [one_value(name, 9 + at, (2, 3)[at % 2]) for at, name in enumerate("abcde")]
        return tf.concat([*parts[:2], placeholder("x", [None, 2]), *parts[2:]], 1)

    result = portable(build)
    assert (result.ops["Fingerprint"], result.ops["GatherV2"]) == (1, 2)
    result.assert_same(*({**texts("abcde", n), "x": floats(n, 2)} for n in (50, 1, 0)))


def test_an_id_never_reaches_the_next_table(portable):
    def build():
        ids = [placeholder(name, [None], tf.int64) for name in "abcd"]
        return tf.stack([tf.gather(table(10 + at), each) for at, each in enumerate(ids)], 1)

    result = portable(build)
    assert result.ops["GatherV2"] == 1
    good = {"a": [9], "b": [0], "c": [11], "d": [12]}
    result.assert_same(good)
    result.assert_both_reject(*({**good, "b": [id_]} for id_ in (11, -1, -11, 2**63 - 1, -(2**63))))


def test_sequences_keep_their_dimensions(portable):
    def build():
        ids = [placeholder(name, [None, None], tf.string) for name in "abcd"]
        hashes = [tf.strings.to_hash_bucket_fast(each, 7 + at) for at, each in enumerate(ids)]
        return tf.concat([tf.gather(table(), each) for each in hashes], 2)

    result = portable(build)
    assert result.ops["GatherV2"] == 1
    for shape in [(3, 5), (0, 2), (2, 0)]:
        result.assert_same({name: words(*shape, seed=ord(name)) for name in "abcd"})


@pytest.mark.parametrize("strategy", ["mod", "div"])
@pytest.mark.parametrize("width", [1, 3])
def test_shards_and_max_norm_are_applied_ahead_of_time(portable, strategy, width):
    def build():
        options = {"partition_strategy": strategy, "max_norm": 1.5, "default_id": 4}
        return safe_lookup(shards(3), hashed(11, width=width), **options)

    result = portable(build)
    assert not result.ops["DynamicPartition"] and not result.ops["Sqrt"]
    result.assert_same({"x": [[str(n)] * width for n in range(60)]}, {"x": words(30, width)})


@pytest.mark.parametrize("frozen", [False, True])
def test_large_tables_are_merged_once(portable, frozen):
    result = portable(lambda: tf.concat([one_value(name, LARGE) for name in "ab"], 1), frozen)
    assert result.ops["ResourceGather"] + result.ops["GatherV2"] == 1
    assert variable_bytes(result) == (0 if frozen else (2 * LARGE + 1) * 16)
    result.assert_same(texts("ab"))


def test_a_store_has_a_largest_size(portable, monkeypatch):
    monkeypatch.setattr(stores, "LARGEST_STORE_BYTES", 400)
    sizes = {"a": 10, "b": 12, "c": 100, "d": 11}
    result = portable(lambda: tf.concat([one_value(*item) for item in sizes.items()], 1))
    assert result.ops["GatherV2"] == 3
    result.assert_same(texts(sizes))


def test_a_large_table_that_is_read_elsewhere_is_not_copied(portable):
    def build():
        values = floats(LARGE, 4)
        values[0] = np.nan
        shared = tf1.Variable(values)
        single, bag = (safe_lookup(shared, hashed(LARGE, *each)) for each in [("a", 1), ("x", 3)])
        return tf.concat([single, one_value("b", 10), bag], 1)

    result = portable(build)
    assert variable_bytes(result) == LARGE * 16
    assert not result.ops["ReadVariableOp"]
    assert not np.isnan(result.assert_same({**texts("ab"), "x": words(50, 3)})["y"]).any()


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_a_bag_is_one_segment_op(tmp_path, combiner):
    source = export(lambda: {"y": safe_lookup(table(), hashed(), combiner=combiner)}, tmp_path)
    result = columns.fuse(source, "portable")
    assert not {"SparseFillEmptyRows", "SparseReshape", "Unique", "GreaterEqual"} & set(result.ops)
    result.assert_same(*({"x": words(*shape)} for shape in [(9, 4), (0, 2), (3, 0)]))


@pytest.mark.parametrize("default_id", [None, 2])
def test_weighted_ragged_and_sparse_bags(portable, default_id):
    def build():
        sparse = sparse_input()
        ragged = tf.RaggedTensor.from_row_splits(
            sparse.values, placeholder("splits", [None], tf.int64)
        )
        weights = weights_for(sparse)
        pairs = [(sparse, weights), (ragged, ragged.with_values(weights.values))]
        return tf.concat([safe_lookup(table(), *pair, default_id=default_id) for pair in pairs], 1)

    request = {**sparse_request([[1, -1], [], [3, 4], [5], []]), "splits": [0, 2, 2, 4, 5, 5]}
    portable(build).assert_same({**request, "w": [2, 1, 0.5, 3, -1]})


def test_vocabularies_buckets_and_indicators(portable):
    def build():
        features = {name: placeholder(name, [None], tf.string) for name in "ab"}
        features |= {"n": placeholder("n", [None, 1]), "i": placeholder("i", [None], tf.int64)}
        features["j"] = features["i"]
        categories = [
            *(fc.categorical_column_with_vocabulary_list(name, ["a", "dd"]) for name in "ab"),
            fc.categorical_column_with_vocabulary_list("i", [3, 5], num_oov_buckets=2),
            fc.categorical_column_with_hash_bucket("j", 9, tf.int64),
            fc.bucketized_column(fc.numeric_column("n"), [-1, 0, 1]),
        ]
        deep = [*map(fc.indicator_column, categories[:3]), categories[-1]]
        deep += [fc.embedding_column(column, 2 + at) for at, column in enumerate(categories)]
        return fc.input_layer(features, deep)

    result = portable(build)
    assert not result.ops["Where"] and not result.ops["SparseToDense"]
    request = {"a": words(40), "b": words(40, seed=1), "n": floats(40, 1), "i": integers(-2, 7, 40)}
    assert assert_alike(result, request) == 1


def test_a_result_is_left_alone_the_second_time(portable):
    first = portable(lambda: tf.concat([one_value(name, 9 + ord(name)) for name in "ab"], 1))
    second = columns.fuse(first.saved, "portable")
    assert second.ops == first.ops
    second.assert_same(texts("ab"))
