"""A narrowed model must equal the original with its tables rounded."""

import numpy as np
import pytest
import tensorflow as tf

from opweld.catalogue import CATALOGUE
from opweld.plans import tables as layout
from opweld.tf.graph.weights import weight_of
from opweld.tf.passes import tables
from tests.support.graphs import export, export_function, floats, placeholder, rewrite, tf1
from tests.support.narrow_tables import rounded

IDS = {"ids": [3, 0, 36, 3], "bag": [[1, 2, -1], [-1, -1, -1], [36, 0, 5], [7, -1, 7]]}


def narrowed(source, storage_of, target, *passes, like=None):
    """`like` is the model to hold the result to."""
    result = rewrite(source, "canonicalize", target=target)
    storages = {table.name: storage_of(table) for table in tables.find(result.model)}
    tables.mark(result.model, {name: storage for name, storage in storages.items() if storage})
    for name in passes:
        CATALOGUE[name].apply(result.model, target)
    result.narrowed = tables.store(result.model, source.path.parent)
    result.source = like or source
    return result


def stored(result):
    """The number of values in the model's weights, by dtype."""
    nodes = result.model.graph.find("Const", "VarHandleOp", "VariableV2")
    counts = dict.fromkeys(("float32", "float16", "int8"), 0)
    for weight in (weight_of(node[0]) for node in nodes):
        if weight.dtype.name in counts:
            counts[weight.dtype.name] += int(np.prod(weight.shape))
    return counts


def lookups(storages):
    """Six plain lookups, a bag, and a bag from two shards. A table's width tells which it is."""

    def table(name, rows, width, seed=0):
        values = rounded(floats(rows, width, seed=seed), storages.get(width))
        return tf1.get_variable(name, initializer=values)

    def build():
        ids, bag = placeholder("ids", [None], tf.int64), placeholder("bag", [None, 3], tf.int64)
        where = tf.where(bag >= 0)
        sparse = tf.SparseTensor(where, tf.gather_nd(bag, where), tf.shape(bag, tf.int64))
        parts = [tf.gather(table(f"plain{n}", 37, 19, n), ids) for n in range(5)]
        parts.append(tf.gather(table("other", 37, 8), ids))
        parts.append(tf.nn.safe_embedding_lookup_sparse(table("bag", 37, 33), sparse))
        shards = [table("first", 19, 5), table("second", 18, 5)]
        parts.append(tf1.nn.safe_embedding_lookup_sparse(shards, sparse, combiner="sum"))
        return {"y": tf.concat(parts, 1)}

    return build


@pytest.mark.parametrize(
    ("target", "passes", "frozen"),
    [
        ("native", ["fuse_columns"], False),
        ("portable", ["fuse_columns"], False),
        ("portable", [], True),
    ],
)
@pytest.mark.parametrize(
    "storages",
    [{19: "int8", 8: "float16", 33: "int8", 5: "int8"}, {19: "float16", 33: "float16"}],
    ids=["int8", "float16"],
)
def test_rows_are_widened_as_they_are_read(tmp_path, target, passes, frozen, storages):
    source, like = (export(lookups(given), tmp_path, frozen) for given in ({}, storages))
    result = narrowed(source, lambda t: storages.get(t.shape[1]), target, *passes, like=like)
    assert len(result.narrowed) == 4 + len(storages)
    counts = stored(result)
    for storage in set(storages.values()):
        widths = [
            width * (5 if width == 19 else 1) for width, s in storages.items() if s == storage
        ]
        assert counts[storage] >= 37 * sum(widths)
    assert counts["float32"] < 37 * 19
    assert any(op.startswith("Opweld") for op in result.ops) == (target == "native")
    result.assert_same(IDS)
    result.assert_both_reject(IDS | {"ids": [3, 0, 37, 3]}, IDS | {"bag": [[37, 0, 0]] * 4})


def test_tables_that_are_merged_for_one_gather_keep_their_own_storage(tmp_path):
    def build():
        ids = placeholder("ids", [None], tf.int64)
        return {"y": tf.concat([tf.gather(floats(30 + n, 8), ids) for n in range(6)], 1)}

    result = narrowed(
        export(build, tmp_path), lambda t: t.shape[0] < 34 and "int8", "portable", "fuse_columns"
    )
    counts = stored(result)
    assert counts["int8"] == (1 + 30 + 31 + 32 + 33) * 8
    assert counts["float32"] >= (34 + 35) * 8


@pytest.mark.parametrize("target", ["native", "portable"])
def test_large_tables_stay_in_the_checkpoint_and_the_floats_leave_it(tmp_path, target, monkeypatch):
    monkeypatch.setattr(layout, "_LARGEST_STORE_BYTES", 10 << 20)

    def model(storage):
        own = [tf.Variable(rounded(floats(60_000, 64, seed=n), storage)) for n in range(3)]

        def serve(ids):
            return {"y": tf.concat([tf.nn.embedding_lookup(table, ids) for table in own], 1)}

        return export_function(serve, [tf.TensorSpec([None], tf.int64, "ids")], tmp_path, *own)

    result = narrowed(model(None), lambda _: "int8", target, "fuse_columns", like=model("int8"))
    result.assert_same({"ids": [0, 59_999, 12_345]})
    size = sum(file.stat().st_size for file in result.saved.path.rglob("*") if file.is_file())
    assert 3 * 60_000 * 68 < size < 3 * 60_000 * 69
    assert not result.ops["ReadVariableOp"] or not result.ops["ResourceGather"]


def test_a_table_that_is_also_read_whole_says_so(tmp_path):
    def build():
        table = tf1.get_variable("tied", initializer=floats(20, 8))
        rows = tf.gather(table, placeholder("ids", [None], tf.int64))
        return {"y": tf.matmul(rows, table, transpose_b=True), "n": placeholder("x", [None]) + 1}

    result = narrowed(export(build, tmp_path), lambda _: "int8", "native")
    [table] = tables.find(result.model)
    assert (table.obstacle, table.outputs) == ("MatMul reads it whole", {("serving_default", "y")})
    assert not result.narrowed
    result.assert_same({"ids": [1, 2], "x": [1.0]})
