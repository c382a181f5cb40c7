import numpy as np
import pytest

from tests.support.onnx_graphs import assert_same, ops_after, parse, rewritten


def test_a_constant_expression_keeps_its_value_and_its_name():
    text = (
        "g () => (float y) <float five = {5}, float one = {1}> { t = Mul(five, one) y = Sqrt(t) }"
    )
    assert ops_after(text, "fold_constants") == {}
    assert ops_after(text) == {}


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("t = Sub(one, x) u = Add(t, tiny) v = Log(u) y = Neg(v)", 4),
        ("t = Add(x, tiny) y = Log(t)", 2),
        ("t = Sub(one, one) y = Mul(x, t)", 1),
    ],
)
def test_nothing_is_reassociated_or_approximated(nodes, left):
    text = (
        f"g (float[3] x) => (float[3] y) <float one = {{1}}, float tiny = {{1e-9}}> {{ {nodes} }}"
    )
    assert ops_after(text, requests=[{"x": np.float32([1, 0, np.inf])}]).total() == left


@pytest.mark.parametrize("node", ["RandomUniform<shape = [1]>()", "Bernoulli(c)", "a.Foo(c)"])
def test_random_and_unknown_ops_are_not_folded(node):
    text = f"g () => (float[1] y) <float[1] c = {{0.5}}> {{ t = {node} y = Neg(t) }}"
    assert rewritten(parse(text))[1].total() == 2


@pytest.mark.parametrize("node", ["ConstantOfShape(s)", "Tile(c, s)", "Expand(c, s)"])
def test_huge_constants_are_not_folded(node):
    text = "g () => (float[?] y) <float[1] c = {2}, int64[1] s = {%d}> { y = %s }"
    assert rewritten(parse(text % (10**12, node)))[1].total() == 1
    assert rewritten(parse(text % (100, node)), max_bytes=399)[1].total() == 1
    assert rewritten(parse(text % (100, node)), max_bytes=400)[1].total() == 0


def test_a_huge_weight_is_not_read_to_fold_a_small_result():
    values = ",".join("2" * 17)
    text = f"g () => (float[1] y) <float[17] w = {{{values}}}> {{ y = ReduceSum(w) }}"
    assert rewritten(parse(text), max_bytes=4)[1] == {"ReduceSum": 1}
    assert rewritten(parse(text), max_bytes=5)[1] == {}


def test_many_constants_cannot_add_up_to_a_huge_model():
    nodes = " ".join(f"t{n} = ConstantOfShape<value = float[1] {{{n}}}>(s)" for n in range(100))
    names = ", ".join(f"t{n}" for n in range(100))
    text = f"g () => (float[4] y) <int64[1] s = {{4}}> {{ {nodes} y = Sum({names}) }}"
    assert rewritten(parse(text), max_bytes=16)[1]["ConstantOfShape"] == 36


def test_an_initializer_that_is_an_input_stays_overridable():
    text = """g (float[2] x, float[2] k, float[2] unused) => (float[2] y)
        <float[2] k = {1, 1}, float[2] same = {1, 1}, float[2] unused = {1, 1}>
        { t = Mul(x, k) u = Neg(k) v = Neg(same) y = Sum(t, u, v) }"""
    x = np.float32([2, 3])
    ops = ops_after(text, requests=[{"x": x}, {"x": x, "k": x, "unused": x}])
    assert ops == {"Mul": 1, "Neg": 1, "Sum": 1}


def test_quantized_weights_stay_quantized():
    text = """g (float[2] x) => (float[2] y) <int8[2] q = {1, 2}, float s = {0.5}>
        { w = DequantizeLinear(q, s) y = Mul(x, w) }"""
    assert "DequantizeLinear" in ops_after(text)


def test_a_node_that_fails_is_left_to_fail_when_it_runs():
    text = """g (float x, bool p) => (float y) <float[2] c = {1, 2}, int64 i = {7}> {
        y = If(p) <then_branch = a () => (float r) { r = Gather(c, i) },
                   else_branch = b () => (float q) { q = Neg(x) }> }"""
    requests = [{"x": np.array(1, np.float32), "p": np.array(False)}]
    assert "Gather" in ops_after(text, requests=requests)


def test_fixed_dimensions_and_reshape_targets():
    text = """g (float[N,M,6] x) => (float[N,M,2,3] y) <int64[1] two = {2}> {
        front = Shape<end = 2>(x) width = Shape<start = 2>(x) third = Div(width, two)
        target = Concat<axis = 0>(front, two, third) y = Reshape(x, target) }"""
    assert ops_after(text, "fold_constants") == {"Reshape": 1}


def test_inside_functions_and_branches():
    text = """g (float x, bool p) => (float y) { y = local.F(x, p) }
        function F (v, p) => (w) {
            c = Constant<value_float = 4.0>()
            w = If(p) <then_branch = a () => (float r) { r = Sqrt(c) },
                       else_branch = b () => (float q) { n = Neg(c) q = Mul(v, n) }> }"""
    assert ops_after(text) == {"local::F": 1, "If": 1, "Mul": 1}


@pytest.mark.parametrize("opset", [8, 9])
def test_old_models_gain_no_inputs(opset):
    text = """g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> {
        c = Constant<value = float {4}>() r = Sqrt(c) y = Sum(x, r, w) }"""
    original = parse(text, opset, ir_version=3)
    result, ops = rewritten(original)
    assert (result.ir_version, ops["Sqrt"]) == (3, opset == 8)
    assert_same(original, result)


@pytest.mark.parametrize(("width", "left"), [(1, "Add"), (2, "Neg")])
def test_a_condition_on_fixed_sizes_is_resolved(width, left):
    text = f"""g (float[N,{width}] x) => (float[N,{width}] y) <int64[1] one = {{1}}> {{
        s = Shape<start = 1>(x) p = Equal(s, one)
        y = If(p) <then_branch = a () => (float[N,?] r) <float k = {{3}}> {{ r = Add(x, k) }},
                   else_branch = b () => (float[N,?] q) {{ q = Neg(x) }}> }}"""
    assert ops_after(text) == {left: 1}
