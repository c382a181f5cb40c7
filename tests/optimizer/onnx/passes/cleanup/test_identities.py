import numpy as np
import pytest

from tests.support.onnx_graphs import ops_after, parse, rewritten, session

END = 2**63 - 1


def ops_between(source, constants, nodes, result=None, name="remove_identities", **versions):
    """What is left of `nodes`, which lead from `x` to `t`."""
    last = "Not" if source.startswith("bool") else "Neg"
    held = f"<{constants}>" if constants else ""
    text = f"g ({source} x) => ({result or source} y) {held} {{ {nodes} y = {last}(t) }}"
    ops = ops_after(text, name, **versions)
    return ops - type(ops)([last])


@pytest.mark.parametrize(
    ("source", "constants", "nodes"),
    [
        ("float[N,2]", "float c = {0}", "t = Add(x, c)"),
        ("float[N,2]", "float[2] c = {0, 0}", "t = Add(c, x)"),
        ("float[N,2]", "float[1,1] c = {0}", "t = Sub(x, c)"),
        ("float[N,2]", "float[1,2] c = {1, 1}", "t = Mul(c, x)"),
        ("float", "float c = {1}", "t = Mul(x, c)"),
        ("int64[N]", "int64[1] c = {1}", "t = Div(x, c)"),
        ("bool[N,M,2]", "bool[2] c = {1, 1}", "t = And(x, c)"),
        ("bool[N]", "bool c = {1}", "t = And(c, x)"),
        ("bool[N]", "bool c = {0}", "t = Or(c, x)"),
        ("float[N]", "", "c = Constant<value_float = 1.0>() t = Div(x, c)"),
        ("float[N,M]", "", "s = Shape(x) c = ConstantOfShape(s) t = Add(x, c)"),
        (
            "float[N,M]",
            "int64 i = {1}",
            "s = Shape(x) f = CastLike(i, x) c = Expand(f, s) t = Mul(c, x)",
        ),
        ("float[N,M]", "", "t = Transpose<perm = [0, 1]>(x)"),
        ("float[N,M]", "", "u = Identity(x) t = Cast<to = 1>(u)"),
        ("float[N,3]", "int64[2] s = {1, 3}", "t = Expand(x, s)"),
        ("float[N,3]", "int64[1] s = {1}", "t = Expand(x, s)"),
        ("float[N,M]", "", "s = Shape(x) t = Expand(x, s)"),
        ("float[N,3]", "int64[2] s = {-1, 3}", "t = Reshape(x, s)"),
        ("float[N,M]", "int64[2] s = {0, -1}", "t = Reshape(x, s)"),
        ("float[?,?]", "", "s = Shape(x) t = Reshape(x, s)"),
        ("float[N,3]", f"int64[1] b = {{0}}, int64[1] e = {{{END}}}", "t = Slice(x, b, e)"),
        (
            "float[N,3]",
            "int64[1] b = {-3}, int64[1] e = {3}, int64[1] a = {-1}",
            "t = Slice(x, b, e, a)",
        ),
        ("float[N,M]", "int64[2] b = {0, 0}", "e = Shape(x) t = Slice(x, b, e)"),
    ],
)
def test_removed(source, constants, nodes):
    assert ops_between(source, constants, nodes) == {}


@pytest.mark.parametrize(
    ("source", "constants", "nodes", "result"),
    [
        ("float", "float[1] c = {1}", "t = Mul(x, c)", "float[1]"),
        ("float", "float[2] c = {0, 0}", "t = Add(x, c)", "float[2]"),
        ("float[3]", "int64[2] s = {1, 1}", "t = Expand(x, s)", "float[1,3]"),
        ("float[N]", "float c = {0}", "t = Sub(c, x)", None),
        ("float[N]", "float c = {1}", "t = Div(c, x)", None),
        ("float[N]", "float c = {0}", "t = Mul(x, c)", None),
        ("float[N]", "float c = {1e-9}", "t = Add(x, c)", None),
        ("float[N]", "float c = {1.0000001}", "t = Mul(x, c)", None),
        ("float[2]", "float[2] c = {0, 1}", "t = Add(x, c)", None),
        ("bool[N]", "bool c = {0}", "t = And(x, c)", None),
        ("bool[N]", "bool c = {1}", "t = Or(x, c)", None),
        ("float[3,3]", "", "t = Transpose<perm = [1, 0]>(x)", None),
        ("float[N,N]", "", "t = Transpose(x)", None),
        ("float[2,3]", "int64[2] s = {3, 2}", "t = Reshape(x, s)", "float[3,2]"),
        ("float[N]", "int64[1] b = {0}, int64[1] e = {2}", "t = Slice(x, b, e)", "float[?]"),
        ("float[N]", "int64[1] b = {0}, int64[1] e = {-1}", "t = Slice(x, b, e)", "float[?]"),
        ("float[3]", "int64[1] b = {-1}, int64[1] e = {-9}", "t = Slice(x, b, e, , b)", None),
        ("float[3]", "int64[1] b = {0}, int64[1] e = {2}", "t = Slice(x, b, e, b, e)", "float[1]"),
    ],
)
def test_kept(source, constants, nodes, result):
    assert ops_between(source, constants, nodes, result, "canonicalize").total() == 1


def test_a_symbolic_dimension_may_be_one_and_grow():
    text = "g (float[N] x) => (float[2] y) <float[2] c = {0, 0}> { y = Add(x, c) }"
    assert ops_after(text, requests=[{"x": np.ones(1, np.float32)}]) == {"Add": 1}


def test_slice_bounds_in_attributes():
    nodes = "t = Slice<starts = [0], ends = [9], axes = [1]>(x)"
    assert ops_between("float[N,3]", "", nodes, opset=9) == {}


def test_stale_annotations_prove_nothing():
    text = """g (float[N] x) => (float[2] y) <float[2] c = {1, 1}, float[2] t>
        { t = Relu(x) y = Mul(t, c) }"""
    assert ops_after(text, requests=[{"x": np.ones(1, np.float32)}]) == {"Relu": 1, "Mul": 1}


@pytest.mark.parametrize("symbol", ["batch", "?", "None", "-1"])
def test_names_do_not_make_dimensions_equal(symbol):
    proto = parse("g (float[N] x, float[N] z) => (float[M] y) { s = Shape(z) y = Expand(x, s) }")
    for info in proto.graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = symbol
    assert rewritten(proto)[1] == {"Shape": 1, "Expand": 1}


def test_the_sign_of_zero_is_not_kept_as_the_docs_state():
    text = "g (float x) => (float y) <float z = {0}, float o = {1}> { t = Add(x, z) y = Div(o, t) }"
    result, ops = rewritten(parse(text))
    assert ops == {"Div": 1}
    assert session(result).run(None, {"x": np.array(-0.0, np.float32)}) == [-np.inf]


def test_output_names_survive():
    text = """g (float[N] x) => (float[N] a, float[N] b, float[N] c) <float one = {1}> {
        t = Relu(x) a = Identity(t) b = Mul(t, one) c = Mul(x, one) }"""
    assert ops_after(text) == {"Relu": 1, "Identity": 2}


def test_an_output_can_take_a_name_that_an_earlier_branch_uses():
    text = """g (float[N] x, bool p) => (float[N] y, float[N] z) {
        t = Relu(x)
        z = If(p) <then_branch = a () => (float[N] y) { y = Neg(t) },
                   else_branch = b () => (float[N] y) { y = Abs(t) }>
        y = Identity(t) }"""
    result, ops = rewritten(parse(text))
    assert "Identity" not in ops
    outputs = session(result).run(None, {"x": np.float32([2]), "p": np.array(True)})
    assert outputs == [[2], [-2]]


def test_inside_branches():
    text = """g (float[N,2] x, bool p) => (float[N,2] y) <float[2] zero = {0, 0}> {
        y = If(p) <then_branch = a () => (float[N,2] r) { t = Add(x, zero) r = Neg(t) },
                   else_branch = b () => (float[N,2] s) { s = Sub(x, zero) }> }"""
    assert ops_after(text) == {"If": 1, "Neg": 1, "Identity": 1}


LOOP = """g (float[1] x) => (float[?] y)
    <int64 n = {3}, bool go = {1}, int64[1] b = {0}, int64[1] e = {1}> {
    y = Loop(n, go, x) <body = step (int64 i, bool c, float[?] v) => (bool d, float[?] w) {
        d = Identity(c) t = Slice(v, b, e) w = %s }> }"""


def test_inside_a_loop_whose_shape_stays():
    assert "Slice" not in ops_after(LOOP % "Add(t, v)")


def test_a_carried_shape_may_change():
    assert "Slice" in ops_after(LOOP % "Concat<axis = 0>(t, v)")


def test_inside_a_scan():
    text = """g (float[2] s, float[N,2] x) => (float[2] y) <float[2] one = {1, 1}> {
        y = Scan<num_scan_inputs = 1, body = step (float[2] a, float[2] row) => (float[2] b) {
            t = Mul(row, one) b = Add(a, t) }>(s, x) }"""
    assert ops_after(text) == {"Scan": 1, "Add": 1}


@pytest.mark.parametrize(("second", "left"), [("float[M,2]", 0), ("float[M,1]", 1)])
def test_a_function_is_rewritten_only_as_all_its_calls_allow(second, left):
    text = f"""g (float[N,2] x, {second} z) => (float[N,2] a, float[M,2] b)
        {{ a = local.F(x) b = local.F(z) }}
        function F (v) => (w) {{
            c = Constant<value = float[2] {{1, 1}}>() t = Mul(v, c) w = Neg(t) }}"""
    assert ops_after(text)["Mul"] == left


def test_an_attribute_from_the_caller_is_unknown():
    text = """g (float[N] x) => (float[N] y) { y = local.F<k = 3.0>(x) }
        function F <k: float = 1.0> (v) => (w) {
            c = Constant<value_float: float = @k>() w = Mul(v, c) }"""
    assert ops_after(text)["Mul"] == 1


def test_a_namesake_from_another_domain_is_kept():
    text = "g (float[N] x) => (float[N] y) <float c = {0}> { t = a.Add(x, c) y = a.Identity(t) }"
    assert rewritten(parse(text))[1] == {"a::Add": 1, "a::Identity": 1}
