"""Each Kunpeng pass emits its op within that op's contract, and says why where it does not."""

import platform

import pytest
import tensorflow as tf
from typer.testing import CliRunner

import opweld
from opweld import Config
from opweld.pipeline.plan import make_plan
from opweld_service.cli import app
from tests.support.columns import (
    assert_alike,
    fc,
    hashed,
    lookup,
    randomized,
    safe_lookup,
    shards,
    sparse_input,
    sparse_ops,
    sparse_request,
    table,
    words,
)
from tests.support.graphs import export, export_function, floats, placeholder, rewrite

LARGE = 300_000
REQUESTS = [{"a": words(n), "b": words(n, seed=1)} for n in (20, 1, 0)] + [{"a": [""], "b": [""]}]


def kunpeng(source, *passes):
    return rewrite(source, *passes, target="kunpeng")


def fused(result):
    return {op: count for op, count in result.ops.items() if op.startswith("KP")}


@pytest.fixture(scope="module")
def wide_deep(tmp_path_factory):
    """Two columns on each side. One of the deep tables stays a resource variable."""

    def build():
        features = {name: placeholder(name, [None], tf.string) for name in "ab"}
        hashes = [
            fc.categorical_column_with_hash_bucket(*item) for item in [("a", 7), ("b", LARGE)]
        ]
        deep = fc.input_layer(features, [fc.embedding_column(column, 4) for column in hashes])
        wide = fc.linear_model(features, hashes, units=2)
        return {"deep": tf.nn.softmax(deep), "wide": wide}

    return export(randomized(build), tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("name", "op", "count", "attrs"),
    [
        ("dnn_sparse", "KPFusedSparseEmbedding", 2, {"num_buckets"}),
        ("linear_sparse", "KPFusedSparseEmbedding", 2, {"num_buckets"}),
        ("dnn_hash_bucket", "KPFusedDnnEmbeddingWithHashBucket", 4, {"num_buckets"}),
        ("embed", "KPFusedEmbedding", 4, {"combiner", "T_weight"}),
        (
            "embed_hash_bucket",
            "KPFusedEmbeddingWithHashBucket",
            4,
            {"num_buckets", "combiner", "T_weight"},
        ),
        (
            "lookup_embedding_hash",
            "KPLookupEmbeddingByHash",
            4,
            {"num_buckets", "combiner", "T_weight"},
        ),
        ("softmax", "KPSoftmax", 1, {"T"}),
    ],
)
def test_each_pass_alone(wide_deep, name, op, count, attrs):
    result = kunpeng(wide_deep, name)
    assert fused(result) == {op: count}, result.misses
    for node in result.model.graph.find(op):
        assert {key for key in node.attrs if not key.startswith("_")} == attrs
    # The linear side refuses the empty batch.
    assert assert_alike(result, *REQUESTS) == 3


def test_combiners_and_table_types(wide_deep):
    nodes = kunpeng(wide_deep, "embed_hash_bucket").model.graph.find(
        "KPFusedEmbeddingWithHashBucket"
    )
    assert {(n.attr("num_buckets"), n.attr("combiner"), n.attr("T_weight")) for n in nodes} == {
        (7, 0, tf.float32),
        (7, 1, tf.float32),
        (LARGE, 0, tf.float32),
        (LARGE, 1, tf.resource),
    }


def test_the_sparse_passes_take_a_side_each(wide_deep):
    result = kunpeng(wide_deep, "dnn_sparse", "linear_sparse")
    assert not result.ops["SparseFillEmptyRows"]
    assert result.ops["SparseSegmentSum"] == result.ops["SparseSegmentMean"] == 2
    assert "not on the deep side" in result.misses
    assert assert_alike(result, *REQUESTS) == 3


def test_passes_run_as_named():
    def steps(passes):
        return make_plan(Config(target="kunpeng", passes=passes), "tensorflow").steps

    assert steps(None)[-3:] == ("embed_hash_bucket", "embed", "softmax")
    assert steps(["embed", "linear_sparse", "embed"])[-2:] == ("embed", "linear_sparse")
    assert steps(["linear_sparse", "embed"])[-3:] == ("canonicalize", "linear_sparse", "embed")


def weighted():
    ids = hashed(width=1)
    return safe_lookup(table(), ids, ids.with_values(tf.cast(ids.values, tf.float32)))


def unpruned():
    ids = hashed(width=1)
    filled, empty = tf.sparse.fill_empty_rows(ids.with_values(ids.values - 1), 0)
    rows = lookup(table(), filled, None)
    return tf.compat.v1.where(empty, tf.zeros_like(rows), rows)


OUTSIDE = {
    "weights": weighted,
    "sqrtn": lambda: safe_lookup(table(), hashed(width=1), combiner="sqrtn"),
    "default id": lambda: safe_lookup(table(), hashed(width=1), default_id=5),
    "max_norm": lambda: safe_lookup(table(), hashed(width=1), max_norm=1.0),
    "partitioned": lambda: safe_lookup(shards(2), hashed(width=1)),
    "not a safe lookup": lambda: lookup(table(), hashed(width=1), None),
    "does not prune negative ids": unpruned,
}


@pytest.mark.parametrize("reason", OUTSIDE)
def test_a_column_outside_every_contract_stays(reason, tmp_path):
    result = kunpeng(
        export(lambda: {"y": OUTSIDE[reason]()}, tmp_path), "embed_hash_bucket", "embed"
    )
    assert not fused(result)
    assert reason in result.misses


ONLY_EMBED = {
    "one string for each row": (3, {}),
    'not just ""': (1, {"missing": "NA"}),
    "more buckets": (1, {"buckets": 11}),
}


@pytest.mark.parametrize("reason", ONLY_EMBED)
def test_embed_takes_what_the_hashing_ops_cannot(reason, tmp_path):
    width, options = ONLY_EMBED[reason]
    source = export(lambda: {"y": safe_lookup(table(), hashed(width=width, **options))}, tmp_path)
    result = kunpeng(source, "embed_hash_bucket", "embed")
    assert fused(result) == {"KPFusedEmbedding": 1}
    assert reason in result.misses
    assert assert_alike(result, *({"x": words(3, width, seed=seed)} for seed in range(9)))


@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_embed_prunes_and_checks_its_ids(combiner, tmp_path):
    source = export(
        lambda: {"y": safe_lookup(table(), sparse_input(), combiner=combiner)}, tmp_path
    )
    result = kunpeng(source, "embed")
    assert set(result.ops) == {"Placeholder", "Const", "EnsureShape", "KPFusedEmbedding"}
    answer = result.assert_same(sparse_request([]), sparse_request([[1, -1, 9], [-5], [], [0]]))
    assert answer["y"].any(axis=1).tolist() == [True, False, False, True]
    good = sparse_request([[1, 2], [3]])
    changes = [
        {"x_indices": [[1, 0], [0, 0], [0, 1]]},
        {"x_indices": [[0, 0], [0, 1], [9, 0]], "x_values": [1, 2, -1]},
        {"x_values": [1, 2]},
        {"x_values": [1, 2, 3, 4]},
        {"x_values": [1, 2, 10]},
        {"x_indices": [[0, 0], [0, 1], [2, 0]]},
        {"x_indices": [[-1, 0], [0, 1], [1, 0]]},
        {"x_shape": [-1, 2]},
    ]
    assert assert_alike(result, *({**good, **change} for change in changes)) == 3


def test_embed_restores_leading_dimensions(tmp_path):
    result = kunpeng(
        export(lambda: {"y": safe_lookup(table(), sparse_input(rank=3))}, tmp_path), "embed"
    )
    assert not sparse_ops(result)
    request = {"x_indices": [[0, 0, 1], [1, 2, 0]], "x_values": [1, 2], "x_shape": [2, 3, 2]}
    assert result.assert_same(request)["y"].shape == (2, 3, 4)


def test_a_float_table_is_not_read_whole_beside_a_gather(tmp_path):
    def build():
        shared = table(LARGE)
        return {
            "y": safe_lookup(shared, hashed(width=1)),
            "z": tf.gather(shared, placeholder("i", [2], tf.int32)),
        }

    result = kunpeng(export(build, tmp_path), "dnn_hash_bucket")
    assert not fused(result)
    assert "could copy it" in result.misses


def test_softmax_takes_only_float32(tmp_path):
    source = export(lambda: {"y": tf.nn.softmax(placeholder("x", [None, 3], tf.float64))}, tmp_path)
    result = kunpeng(source, "softmax")
    assert not fused(result)
    assert "float64" in result.misses


def test_the_annc_command_fuses_a_tensorflow_2_export(tmp_path):
    (tmp_path / "words.txt").write_text("a\ndd\n")
    index = tf.lookup.TextFileIndex
    listed = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(
            str(tmp_path / "words.txt"), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        ),
        -1,
    )
    vectors = tf.Variable(floats(LARGE, 4))

    def serve(x):
        text = tf.sparse.from_dense(x[:, None])
        ids = [tf.strings.to_hash_bucket_fast(text.values, LARGE), listed.lookup(text.values)]
        rows = [tf.nn.safe_embedding_lookup_sparse(vectors, text.with_values(v)) for v in ids]
        return {"y": tf.nn.softmax(tf.concat(rows, 1))}

    source = export_function(
        serve, [tf.TensorSpec([None], tf.string, "x")], tmp_path, listed, vectors
    )
    out = tmp_path / "out"
    done = CliRunner().invoke(
        app, ["optimize", "-I", str(source.path), "-O", str(out), "--no-benchmark"]
    )

    assert done.exit_code == 0, done.output
    library = f"lib/{platform.machine()}/libopweld_kunpeng.so"
    for name in ("saved_model.pb", "variables/variables.index", "assets/words.txt", library):
        assert (out / name).is_file()
    report = opweld.Report.model_validate_json((out / "report.json").read_bytes())
    assert report.verification.status == "equal"
    assert {"KPFusedEmbeddingWithHashBucket", "KPFusedEmbedding", "KPSoftmax"} <= set(
        report.ops_after
    )
    assert "opweld's own kernels, not on a Kunpeng build" in report.warnings[0]
    assert "Do not load libopweld_kunpeng.so" in report.warnings[0]
