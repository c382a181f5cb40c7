import onnx
import onnxruntime
import pytest

import opweld
from opweld.errors import ConfigError, LimitError, ModelError
from opweld.onnx.io.loading import read_model
from opweld.onnx.io.saving import checker_complaint
from opweld.sources import Limits
from tests.support.onnx_graphs import load, load_path, parse, rewritten, session, write

RELU = "g (float[N] x) => (float[N] y) { t = Relu(x) y = Identity(t) }"


def test_the_opset_the_metadata_and_the_symbols_are_kept():
    original = parse(RELU, opset=13, ir_version=8)
    original.producer_name, original.model_version, original.doc_string = "exporter", 7, "Über"
    original.graph.doc_string = original.graph.output[0].doc_string = "scores"
    onnx.helper.set_model_props(original, {"labels": "a,b"})
    result, ops = rewritten(original)
    assert ops == {"Relu": 1}
    for proto in (original, result):
        proto.graph.ClearField("node")
    assert result == original


@pytest.mark.parametrize("content", [b"", b"\xff" * 40, parse(RELU).SerializeToString()[:30]])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=r"m\.onnx is not a valid ONNX model"):
        load_path(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("{ y = Relu(nowhere) }", "nowhere"),
        ("{ y = Frobnicate(x) }", "Frobnicate"),
        ("{ y = Add(x) }", "onnx.checker"),
        ("{ y = Reshape<allowzero = 1.5>(x, x) }", "allowzero"),
        ("{ y = If(x) }", "onnx.checker"),
        ("{ t = Relu(y) y = Relu(t) }", "cycle"),
        ("{ y = local.F(x) } function F (v) => (w) { w = local.F(v) }", "circle"),
    ],
)
def test_an_invalid_graph_is_refused_with_its_cause(rest, message):
    with pytest.raises(ModelError, match=message):
        load(parse("g (float[N] x) => (float[N] y) " + rest))


@pytest.mark.parametrize("declared", ["float[]", "float[N]", "float[N,7]"])
def test_a_missing_or_wrong_output_shape_is_mended(declared):
    proto = parse(f"g (float[N,2] x) => ({declared} y) <float[9,9] t> {{ t = Relu(x) y = Neg(t) }}")
    assert "were mended" in load(proto).notes[0]
    assert session(rewritten(proto)[0]).get_outputs()[0].shape[1:] == [2]


def test_an_old_model_that_does_not_list_its_initializers():
    proto = parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }", 9, ir_version=3)
    assert list(load(proto).signature.inputs) == ["x"]
    assert [entry.name for entry in session(rewritten(proto)[0]).get_inputs()] == ["x"]


def test_a_map_output_survives():
    proto = parse("""g (float[N,2] x) => (seq(map(int64, float)) y)
        { t = Identity(x) y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(t) }""")
    result, ops = rewritten(proto)
    assert ops == {"ai.onnx.ml::ZipMap": 1}
    assert session(result).run(None, {"x": [[1.0, 2.0]]}) == [[{4: 1.0, 7: 2.0}]]


def test_the_long_name_of_the_default_domain():
    proto = parse(RELU)
    for entry in (proto.opset_import[0], *proto.graph.node):
        entry.domain = "ai.onnx"
    assert rewritten(proto)[1] == {"Relu": 1}


def test_a_sparse_initializer_is_refused_rather_than_lost():
    proto = parse(RELU)
    proto.graph.sparse_initializer.add().values.name = "w"
    with pytest.raises(ModelError, match="sparse tensor 'w'"):
        load(proto)


def calls(depth, width):
    def body(callee):
        return " ".join(f"t{n} = {callee}(v)" for n in range(width))

    callees = ["Relu", *(f"local.F{level}" for level in range(depth))]
    functions = [f"function F{n} (v) => (t0) {{ {body(callees[n])} }}" for n in range(depth)]
    return parse(f"g (float x) => (float y) {{ y = {callees[-1]}(x) }} {' '.join(functions)}")


@pytest.mark.parametrize(("depth", "width", "limit"), [(40, 2, "graph_nodes"), (70, 1, "nesting")])
def test_calls_count_towards_the_limits(depth, width, limit):
    with pytest.raises(LimitError, match=limit):
        load(calls(depth, width))


def test_the_deepest_nesting_allowed_is_rewritten():
    assert rewritten(calls(Limits().nesting, 1))[1]["Relu"] == 1


@pytest.mark.parametrize("limit", ["graph_nodes", "nesting", "graph_bytes"])
def test_branches_count_towards_the_limits(tmp_path, limit):
    text = """g (float x, bool p) => (float y) {
        y = If(p) <then_branch = a () => (float r) { r = Relu(x) },
                   else_branch = b () => (float q) { q = Neg(x) }> }"""
    with pytest.raises(LimitError, match=limit):
        read_model(write(parse(text), tmp_path), Limits(**{limit: 0 if limit == "nesting" else 2}))


def test_settings_for_other_formats(tmp_path):
    path = write(parse(RELU), tmp_path)
    assert "tags" in load_path(path, tags=["serve"]).notes[0]
    with pytest.raises(ConfigError, match="serving_default"):
        load_path(path, signatures=["predict"])


def test_random_outputs_are_traced_through_calls_and_branches():
    text = """g (float[2] x, bool p) => (float[2] a, float[2] b, float[2] c, float[2] d) {
        a, t = local.F(x) b = Neg(t) d = Dropout(x)
        c = If(p) <then_branch = u () => (float[2] r) { r = Relu(x) },
                   else_branch = v () => (float[2] q) { q = Bernoulli(x) }> }
        function F (v) => (plain, noisy) { plain = Neg(v) noisy = RandomNormalLike(v) }"""
    found = load(parse(text)).random_outputs("serving_default")
    assert found == {"b": "RandomNormalLike", "c": "Bernoulli"}


def test_rewriting_a_copy_leaves_the_model_alone():
    model = load(parse("g (float x) => (float y) { unused = Neg(x) y = Relu(x) }"))
    copy = model.copy()
    copy.prune()
    assert (copy.op_counts(), model.op_counts()) == ({"Relu": 1}, {"Neg": 1, "Relu": 1})


def test_a_model_that_only_the_runtime_accepts(tmp_path):
    text = """g (float[N,2] x) => (float[N,2] y) <float[2] scale = {1, 2}, float one = {1}>
        { m = Mul(x, one) y = SimplifiedLayerNormalization(m, scale) }"""
    report = opweld.optimize(write(parse(text), tmp_path), tmp_path / "out", {"benchmark": False})
    assert report.ops_after == {"SimplifiedLayerNormalization": 1}
    assert report.verification.status == "equal"


def test_a_model_that_the_runtime_saved(tmp_path):
    text = """g (float[N,2] x) => (float[N,2] y) <float two = {2}, float tiny = {1e-5},
            float[2] scale = {1, 2}> {
        m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes = [-1]>(s)
        e = Add(v, tiny) d = Sqrt(e) n = Div(c, d) t = Mul(n, scale) y = Add(t, scale) }"""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(parse(text, opset=13).SerializeToString(), options)
    assert checker_complaint(tmp_path / "saved.onnx")
    report = opweld.optimize(tmp_path / "saved.onnx", tmp_path / "out", {"benchmark": False})
    assert report.verification.status == "equal"
