import gzip
import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from opweld.backend import Source
from opweld.errors import RequestsError
from opweld.traffic import reading
from tests.support import onnx_graphs
from tests.support import traffic as files
from tests.support.graphs import export, export_function, placeholder
from tests.support.traffic import feeds, load, traffic

COLUMNS = {
    "note": ["a", "b", "c"],
    "city": ["Oslo", "", 'São "P", x'],
    "age": [31.5, 58.0, -0.25],
    "id": [7, 2**53 + 1, -1],
}
FEEDS = {
    "age": [[31.5], [58.0], [-0.25]],
    "city": [b"Oslo", b"", 'São "P", x'.encode()],
    "id": [7, 2**53 + 1, -1],
}
LISTS = [files.write_csv, files.write_parquet, files.write_examples]
WRITERS = [*LISTS, files.write_npz, partial(files.write_examples, compression="GZIP")]


def echo(folder, **inputs):
    def build():
        return {f"{k}_out": tf.identity(placeholder(k, *spec)) for k, spec in inputs.items()}

    return load(export(build, folder))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return echo(folder, age=([None, 1],), city=([None], tf.string), id=([None], tf.int64))


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    def build():
        features = {
            "age": tf.io.FixedLenFeature([], tf.float32),
            "id": tf.io.FixedLenFeature([], tf.int64, -1),
            "tags": tf.io.VarLenFeature(tf.string),
        }
        parsed = tf.io.parse_example(placeholder("examples", [None], tf.string), features)
        return {**parsed, "tags": parsed["tags"].values}

    return load(export(build, tmp_path_factory.mktemp("parser")))


def text(tmp_path, content):
    path = tmp_path / "day.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("write", WRITERS)
def test_columns_meet_inputs_by_name_whatever_the_file_is_called(write, model, tmp_path):
    path = write(tmp_path / "requests", COLUMNS)
    assert feeds(path, model) == [FEEDS]
    assert traffic(path, model).ignored == ["note"]


@pytest.mark.parametrize("write", WRITERS)
def test_a_missing_column_and_a_bad_cell_are_named(write, model, tmp_path):
    renamed = {key.replace("city", "citty"): column for key, column in COLUMNS.items()}
    with pytest.raises(RequestsError, match=r"has no column 'city' \(is it 'citty'\?\)"):
        feeds(write(tmp_path / "r", renamed), model)
    long = {"age": [1.0] * 2500, "city": ["x"] * 2500, "id": [1.0] * 2499 + [1.5]}
    with pytest.raises(RequestsError, match=r"row 2500.*column 'id': '?1.5'? is not an integer"):
        feeds(write(tmp_path / "r", long), model)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffage,city,id\r\n1.5,Oslo,7\r\n2,Köln,8\r\n",
        "age;city;id\n1,5;Oslo;7\n2;Köln;8\n;;\n;;\n",
        "sep=;\nage;city;id\n1.5;Oslo;7\n2;Köln;8",
        "age\tcity\tid\r\n1.5\tOslo\t7\r\n2\tKöln\t8\r\n".encode("utf-16"),
        "Traffic, Monday,\n\nAge,City,ID,\n1.50,Oslo,7.0,\n\n 2 ,Köln,+8,\n",
        'age, city, id\r1.5, "Oslo", 7\r2e0, Köln, 8\r',
        ",id,city,age\n0,7,Oslo,1.5\n1,8,Köln,2\n",
        gzip.compress("age,city,id\n1.5,Oslo,7\n2,Köln,8\n".encode()),
    ],
    ids=range(8),
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_rows(content, model, tmp_path):
    expected = {"age": [[1.5], [2]], "city": [b"Oslo", "Köln".encode()], "id": [7, 8]}
    assert feeds(text(tmp_path, content), model) == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('age,city,id\n1,"a\nb",1\n\nold,x,2', "row 2 (line 5), column 'age': 'old' is not a num"),
        ("age,city,id\n,x,2", "row 1 (line 2), column 'age': it is empty"),
        ("age,city,id\n1e60,x,2", "1e+60 is too large for float32"),
        ("age,city,id\n1,x,1.23457E+11", "'1.23457E+11' is not an integer"),
        ("age,city,id\n1,x\n", "row 1 (line 2): it has 2 cells, and the header has 3"),
        ("age,city,id\n1,5,x,2\n", "it has 4 cells"),
        ('age,city,id\n1,"x,2\n', "a quote is never closed"),
        ("age;city;id\n7.688;x;2\n0;x;2", "'7.688' may be a fraction or thousands"),
        ("age;city;id\n0,5;x;2\n7.688;x;2", "'7.688' has '.' in a file whose decimal mark is ','"),
        ("age,city,id,age\n1,x,2,3", "two columns named 'age'"),
        ("age,city,id\n", "holds no rows"),
        ("1,x,2\n", "has no column 'age', 'city', 'id'. Its columns are '1', 'x', '2'"),
        ("age,city,id\n1,Köln,2".encode("cp1252"), "line 2 is not UTF-8"),
        (gzip.compress(b"age,city,id\n" + b"1,x,2\n" * 9999)[:-9], "cut short or damaged"),
        (b"PAR1\x15" + bytes(range(99)), "not valid Parquet"),
        (b"PK\x03\x04 and no more", "cut short or damaged"),
        (b"\x7fELF\x02\x01\x01\0\0", "is not JSON, CSV, Parquet, TFRecord or .npz"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_with_its_cause(content, message, model, tmp_path):
    with pytest.raises(RequestsError, match=re.escape(message)):
        feeds(text(tmp_path, content), model)


@pytest.mark.parametrize("compression", ["", "GZIP"])
@pytest.mark.parametrize("lost", [3, 9, 40])
def test_a_record_file_that_is_cut_short_is_refused(compression, lost, model, tmp_path):
    path = files.write_examples(tmp_path / "r", COLUMNS, compression)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(RequestsError, match="cut short"):
        feeds(path, model)


def test_pickled_arrays_are_never_loaded(model, tmp_path):
    path = files.write_npz(tmp_path / "r", COLUMNS | {"city": np.array(["a", "b", "c"], object)})
    with pytest.raises(RequestsError, match=r"'city'.*astype\(str\)"):
        feeds(path, model)


@pytest.mark.parametrize("write", LISTS)
def test_rows_become_examples(write, parser, tmp_path):
    columns = {"age": [31.0, 2.5], "id": [None, 4], "tags": [["a", "b"], []]}
    labelled = write(tmp_path / "r", columns | {"y": [1, 0]})
    [batch] = traffic(labelled, parser, label="y").batches(8)
    kept = columns | {"y": [1, 0]} if write is files.write_examples else columns
    assert batch.sample.feeds["examples"].tolist() == files.examples(kept)
    assert batch.labels.tolist() == [True, False]


def test_only_a_feature_without_a_default_must_be_there(parser, tmp_path):
    read = traffic(text(tmp_path, "age,tag\n31,a|b\n"), parser)
    assert next(read.batches(8)).sample.feeds["examples"].tolist() == files.examples(
        {"age": [31.0]}
    )
    assert "has no column 'tags' (is it 'tag'?), 'id'" in read.warnings[0]
    with pytest.raises(RequestsError, match="has no column 'age'"):
        feeds(text(tmp_path, "id\n31\n"), parser)


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    def serve(tags, seen, history):
        return {"a": tf.sparse.to_dense(tags), "b": seen.to_tensor(), "c": history != -1}

    specs = [
        tf.SparseTensorSpec([None, None], tf.string),
        tf.RaggedTensorSpec([None, None], tf.int64),
        tf.TensorSpec([None, 3], tf.int32, "history"),
    ]
    return load(export_function(serve, specs, tmp_path_factory.mktemp("lists")))


@settings(max_examples=25, deadline=None)
@given(
    st.sampled_from(LISTS),
    st.lists(st.lists(st.integers(0, 99), max_size=3), min_size=1, max_size=6).filter(any),
)
def test_list_columns_feed_sparse_ragged_and_padded_inputs(lists, tmp_path_factory, write, rows):
    words = [[f"w {n}" for n in row] for row in rows]
    path = write(tmp_path_factory.mktemp("r") / "r", {"tags": words, "seen": rows, "history": rows})
    expected = []
    for start in range(0, len(rows), 4):
        part = rows[start : start + 4]
        expected.append(
            {
                "tags": [[at, n] for at, row in enumerate(part) for n in range(len(row))],
                "tags_1": [f"w {n}".encode() for row in part for n in row],
                "tags_2": [len(part), max(1, *map(len, part))],
                "seen": [n for row in part for n in row],
                "seen_1": np.cumsum([0, *map(len, part)]).tolist(),
                "history": [[*row, -1, -1, -1][:3] for row in part],
            }
        )
    assert feeds(path, lists, 4) == expected


@pytest.mark.parametrize(
    ("tags", "ids"),
    [("a|b", "1|2"), ("['a', 'b']", "1 2"), ("['a' 'b']", "[1 2]"), ("[a, b]", "1,2")],
)
def test_lists_in_text(tags, ids, lists, tmp_path):
    columns = {"tags": [tags], "seen": [ids], "history": [ids]}
    [fed] = feeds(files.write_csv(tmp_path / "r", columns), lists)
    assert (fed["tags_1"], fed["seen"], fed["history"]) == ([b"a", b"b"], [1, 2], [[1, 2, -1]])


def test_a_list_is_never_cut(lists, tmp_path):
    with pytest.raises(RequestsError, match="'history': it has 4 values, and the model takes 3"):
        feeds(text(tmp_path, "tags,seen,history\na,1,1 2 3 4"), lists)


def test_a_vector_may_come_as_numbered_columns_and_a_short_one_is_reported(tmp_path):
    model = echo(tmp_path, x=([None, 2],))
    assert feeds(text(tmp_path, "x_1,x_0\n2,1\n"), model) == [{"x": [[1, 2]]}]
    read = traffic(text(tmp_path, "x\n1 2\n3\n"), model)
    assert next(read.batches(8)).sample.feeds["x"].tolist() == [[1, 2], [3, 0]]
    assert "row 2 (line 3), column 'x': it has 1 of 2 values" in read.warnings[0]


def test_a_request_ends_where_an_input_of_the_whole_request_changes(tmp_path):
    model = echo(tmp_path, user=([1], tf.int32), item=([None], tf.int32))
    expected = [{"user": [1], "item": [5, 6]}, {"user": [2], "item": [7]}]
    assert feeds(text(tmp_path, "user,item\n1,5\n1,6\n2,7"), model) == expected
    assert feeds(files.write_npz(tmp_path / "r", expected[0]), model) == expected[:1]


def test_a_fixed_batch_is_filled_up(tmp_path):
    first, last = traffic(text(tmp_path, "x\n1\n2\n3"), echo(tmp_path, x=([2],))).batches(100)
    assert (first.rows.tolist(), last.rows.tolist()) == ([1, 2], [3])
    assert last.sample.feeds["x"].tolist() == [3, 3]


def test_prediction_logs_are_requests(model, tmp_path):
    sent = FEEDS | {"id": np.array(FEEDS["id"]), "y": [1, 0, 1]}
    logs = [files.predict_log(sent), files.predict_log(sent, "other"), files.predict_log(sent)]
    read = traffic(files.write_records(tmp_path / "r", logs, "GZIP"), model, label="y")
    _, batch = read.batches(100)
    assert {key: array.tolist() for key, array in batch.sample.feeds.items()} == FEEDS
    assert (batch.request, batch.rows.tolist(), batch.labels.sum()) == (3, [4, 5, 6], 2)
    assert "other signatures: 'other'" in read.warnings[0]


def test_onnx_inputs_take_records_too(tmp_path):
    graph = "g (float[N, 2] x) => (float[N, 2] y) { y = Relu(x) }"
    model = load(Source("onnx", onnx_graphs.write(onnx_graphs.parse(graph), tmp_path)))
    path = files.write_examples(tmp_path / "r", {"x": [[1.0, 2.0]]})
    assert feeds(path, model) == [{"x": [[1, 2]]}]


def numbered(count):
    return {"age": np.zeros(count), "city": np.full(count, "x"), "id": np.arange(1, count + 1)}


def test_the_halves_share_no_row_and_miss_none(model, tmp_path):
    read = traffic(files.write_parquet(tmp_path / "r", numbered(5001)), model)
    for half in (0, 1):
        ids = np.concatenate([b.sample.feeds["id"] for b in read.batches(100, half)])
        assert ids.tolist() == list(range(1 + half, 5002, 2))


def test_the_sample_comes_from_all_over_the_file_and_says_its_size(model, tmp_path, monkeypatch):
    path = files.write_parquet(tmp_path / "r", numbered(12_800))
    read = traffic(path, model)
    ids = np.concatenate([sample.feeds["id"] for sample in read.sample()])
    assert len(set(ids)) == 2048 and ids.min() < 3000 and ids.max() > 10_000
    assert read.notes[0].startswith("Used a sample of 2,048 rows from the 12,800 rows of r.")
    monkeypatch.setattr(reading, "SAMPLED_FROM_ROWS", 2560)
    read.sample()
    assert "from the first 2,560 rows" in read.notes[-1]


def test_a_short_file_gives_enough_samples(model, tmp_path):
    samples = traffic(files.write_csv(tmp_path / "r", numbered(6)), model).sample()
    assert [sample.feeds["id"].tolist() for sample in samples] == [[1], [2], [3], [4, 5, 6]]


@pytest.mark.parametrize("write", [files.write_csv, files.write_npz])
def test_memory_does_not_grow_with_the_rows(write, model, tmp_path):
    peaks = []
    for count in (10_000, 60_000):
        read = traffic(write(tmp_path / "r", numbered(count)), model)
        tracemalloc.start()
        assert sum(len(batch.rows) for batch in read.batches(512)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 400_000


def test_ids_with_offsets_never_take_the_column_of_another_input(tmp_path):
    names = "item_ids", "item_offsets", "item"

    def build():
        ids, splits, item = (placeholder(name, [None], tf.int64) for name in names)
        return {"y": tf.RaggedTensor.from_row_splits(ids, splits).to_tensor(), "z": item + 1}

    model = load(export(build, tmp_path))
    fed = feeds(text(tmp_path, "item,item_ids\n5,1 2\n6,\n"), model)
    assert fed == [{"item": [5, 6], "item_ids": [1, 2], "item_offsets": [0, 2, 2]}]
    with pytest.raises(RequestsError, match="has no column 'item_ids'"):
        feeds(text(tmp_path, "item\n5\n"), model)


def test_rows_may_lie_along_a_later_axis(tmp_path):
    def build():
        fields = placeholder("fields", [2, None])
        return {"each": fields + 1, "sum": tf.reduce_sum(fields, 0)}

    model = load(export(build, tmp_path))
    fed = feeds(text(tmp_path, "fields\n1 2\n3 4\n5 6"), model)
    assert fed == [{"fields": [[1, 3, 5], [2, 4, 6]]}]
