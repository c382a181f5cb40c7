"""Generated requests, run on ONNX Runtime."""

import numpy as np
import pytest

from opweld.backend import RejectedError, Source
from opweld.config import Config
from opweld.errors import ModelError
from opweld.onnx import backend
from tests.support.onnx_graphs import load_path, parse, write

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
