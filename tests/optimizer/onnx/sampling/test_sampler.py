"""Generated requests, run on ONNX Runtime."""

import numpy as np
import pytest

from opweld.backend import RejectedError, Source
from opweld.config import Config
from opweld.errors import ModelError
from opweld.measure.probes import _bad_shapes
from opweld.onnx import backend
from tests.support.onnx_bags import SPELLINGS, Spelling, bag_model
from tests.support.onnx_features import SIZES, one_matrix
from tests.support.onnx_graphs import answer, load, load_path, parse, served, write

NAME = "serving_default"
TABLE = "float[5] w = {1, 2, 3, 4, 5}"


@pytest.fixture
def serve(tmp_path):
    def start(text):
        path = write(parse(text), tmp_path)
        return backend.sampler(load_path(path)), backend.serve(Source("onnx", path), Config())

    return start


@pytest.mark.parametrize(
    ("constants", "nodes", "rows"),
    [
        ("int64 c = {0}", "y = Gather(w, i)", 5),
        ("int64 c = {2}", "j = Add(i, c) y = Gather(w, j)", 3),
        ("int64 c = {0}", "j = Cast<to = 6>(i) k = Transpose(j) y = Gather(w, k)", 5),
        ("float[2] v = {1, 2}", "a = Gather(w, i) b = Gather(v, i) y = Add(a, b)", 2),
        ("int64[1] c = {-1}", "j = Unsqueeze(i, c) y = GatherND(w, j)", 5),
        ("int64 c = {0}", "y = local.F(w, i) } function F (t, j) => (r) { r = Gather(t, j)", 5),
        (
            "bool p = {1}",
            """y = If(p) <then_branch = a () => (float[?,?] r) { r = Gather(w, i) },
                          else_branch = b () => (float[?,?] q) { q = Cast<to = 1>(i) }>""",
            5,
        ),
    ],
)
def test_indices_fill_their_range(serve, constants, nodes, rows):
    text = f"g (int64[N,M] i) => (float[?,?] y) <{TABLE}, {constants}> {{ {nodes} }}"
    sampler, runtime = serve(text)
    seen = set()
    for sample in sampler.checks(NAME):
        runtime.run(NAME, sample.feeds)
        seen.update(sample.feeds["i"].flat)
    assert seen == set(range(rows))


@pytest.mark.parametrize(
    "nodes",
    [
        "n = Shape<start = 1>(x) p = Slice(w, zeros, n) y = Add(x, p)",
        "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) p = Gather(w, r) y = Add(x, p)",
        "y = Add(x, w)",
        "t = MatMul(x, w) y = Unsqueeze(t, zeros)",
    ],
)
def test_sizes_stay_within_what_the_weights_allow(serve, nodes):
    constants = f"{TABLE}, int64[1] zeros = {{0}}, int64 zero = {{0}}, int64 one = {{1}}"
    sampler, runtime = serve(f"g (float[N,M] x) => (float[?,?] y) <{constants}> {{ {nodes} }}")
    for sample in sampler.checks(NAME):
        runtime.run(NAME, sample.feeds)
    assert sampler.typical(NAME, 128)["x"].shape == (128, 5)


def test_symbols_are_equal_where_their_names_are(serve):
    sampler, _ = serve("""g (float[T,batch] a, float[batch,U,3] b, float[batch,"T + 1"] c)
        => (float[T,batch] y) { y = Neg(a) }""")
    sizes = set()
    for sample in sampler.checks(NAME):
        a, b, c = (sample.feeds[name].shape for name in "abc")
        assert (b[0], b[2], c) == (a[1], 3, (a[1], a[0] + 1))
        sizes.add((*a, b[1]))
    assert any(len(set(size)) == 3 for size in sizes)
    assert sampler.typical(NAME, 128)["a"].shape[1] == 128


def test_samples_are_seeded_and_sometimes_override_defaults(serve):
    sampler, _ = serve(f"g (float[5] x, float[5] w) => (float[5] y) <{TABLE}> {{ y = Add(x, w) }}")
    first, second = ([sample.feeds for sample in sampler.checks(NAME)] for _ in range(2))
    np.testing.assert_equal(first, second)
    assert {tuple(feeds) for feeds in first} == {("x",), ("x", "w")}


def test_strings_come_from_the_vocabulary_and_stay_bytes(serve):
    sampler, runtime = serve("""g (string[N] x) => (string[N] y) {
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["één"], values_strings = ["ü"]>(x) }""")
    assert runtime.run(NAME, sampler.typical(NAME, 2))["y"].tolist() == ["ü".encode()] * 2
    with pytest.raises(RejectedError, match="utf-8"):
        runtime.run(NAME, {"x": np.array([b"\xff"], object)})


def test_sequences_and_maps_become_arrays(serve):
    sampler, runtime = serve("""g (seq(float[2]) s) => (seq(map(int64, float)) y, seq(float[2]) t) {
        x = ConcatFromSequence<axis = 0, new_axis = 1>(s) t = Identity(s)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(x) }""")
    feeds = sampler.typical(NAME, 3)
    expected = {"y/keys": [[4, 7]] * 3, "y/values": feeds["s"], "t": feeds["s"]}
    np.testing.assert_equal(runtime.run(NAME, feeds), expected)


def test_a_profile_counts_the_kernels_of_one_request(serve):
    sampler, runtime = serve("g (float[N] x) => (float[N] y) { a = Sin(x) b = Sin(a) y = Cos(b) }")
    profile = runtime.profile(NAME, sampler.typical(NAME, 4))
    assert {entry.op: entry.count for entry in profile} == {"Sin": 2, "Cos": 1}


def test_an_op_with_no_kernel_is_named(serve):
    with pytest.raises(ModelError, match="Foo"):
        serve("g (float x) => (float y) { y = a.Foo(x) }")


@pytest.mark.parametrize("spelling", [s for s in SPELLINGS if s.mode == "sum"], ids=str)
def test_bags_get_offsets_that_cover_their_ids(spelling):
    model = bag_model(spelling)
    sampler, running = backend.sampler(load(model)), served(model)
    for feeds in (sample.feeds for sample in sampler.checks(NAME)):
        assert answer(running, feeds)
    feeds = sampler.typical(NAME, 128)
    assert len(running.run(None, feeds)[0]) == 128
    assert set(feeds["ids_0"].flat) == set(range(9))
    if spelling.form != "matrix":
        ends = [] if spelling.form == "closed" else [len(feeds["ids_0"])]
        lengths = np.diff([*feeds["offsets_0"], *ends])
        assert (lengths.min(), lengths.sum()) == (0, len(feeds["ids_0"]))
        assert lengths.max() > 3


def test_each_column_of_a_matrix_fills_its_own_table():
    x = backend.sampler(load(one_matrix())).typical(NAME, 256)["x"]
    assert [set(column) for column in x.T[:5]] == [set(range(rows)) for rows in SIZES]
    assert (x[:, 5:] % 1).all()


def test_sequences_are_padded_from_their_length_on(serve):
    sampler, _ = serve(f"""g (int64[B,6] ids, int64[B] length) => (float[B,1] y, bool[B,6] mask)
        <{TABLE}, int64 zero = {{0}}, int64 one = {{1}}, int64[2] column = {{-1, 1}}> {{
        mask = Equal(ids, zero) e = Gather(w, ids) last = Sub(length, one)
        c = Reshape(last, column) y = GatherElements<axis = 1>(e, c) }}""")
    feeds = sampler.typical(NAME, 128)
    assert set(feeds["length"]) == set(range(1, 7))
    ended = np.arange(6) >= feeds["length"][:, None]
    assert not feeds["ids"][ended].any()
    assert feeds["ids"][~ended].mean() > 1


def test_hints_name_thresholds_tables_and_sizes(serve):
    sampler, _ = serve(f"""g (float[N] x, int64[N] i, int64[1] n)
        => (bool[N] a, float[N] b, float[?] c) <{TABLE}, float t = {{2.5}}>
        {{ a = Less(x, t) b = Gather(w, i) c = ConstantOfShape(n) }}""")
    hints = sampler.hints(NAME)
    assert (hints["x"].thresholds, hints["i"].rows, hints["n"].is_size) == ([2.5], 5, True)


def test_bfloat16_goes_in_and_comes_out(serve):
    sampler, runtime = serve("""g (bfloat16[N,2] x) => (bfloat16[N,2] y, float[N,2] z)
        { f = Cast<to = 1>(x) z = Neg(f) y = Cast<to = 16>(z) }""")
    for feeds in (sample.feeds for sample in sampler.checks(NAME)):
        np.testing.assert_array_equal(runtime.run(NAME, feeds)["y"], -feeds["x"], strict=True)
    assert runtime.profile(NAME, feeds)


def test_a_profile_counts_each_turn_of_a_loop_and_its_time_once(tmp_path):
    path = write(bag_model(Spelling()), tmp_path)
    feeds = backend.sampler(load_path(path)).typical(NAME, 200)
    profile = backend.serve(Source("onnx", path), Config()).profile(NAME, feeds)
    assert {entry.op: entry.count for entry in profile}["ReduceSum"] == 200
    assert all(entry.count == sum(node.runs for node in entry.nodes) for entry in profile)


def test_enough_samples_have_the_batch_size_that_stale_shapes_demand(serve):
    sampler, _ = serve("g (float[N] x) => (float[6] y) { y = Neg(x) }")
    assert [len(sample.feeds["x"]) for sample in sampler.checks(NAME)].count(6) == 4


@pytest.mark.parametrize(("form", "is_tried"), [("offsets", True), ("closed", False)])
def test_no_probe_leaves_one_table_without_bags(form, is_tried):
    sampler = backend.sampler(load(bag_model(Spelling(form=form))))
    variants = _bad_shapes(np.array([0, 2, 5]), sampler.hints(NAME)["offsets_0"])
    assert ((1,) in {variant.shape for _, variant in variants}) == is_tried
