import numpy as np
import pytest
from onnx import numpy_helper

from opweld.onnx.graph.rewriting import Editor
from opweld.onnx.passes.cleanup.duplicates import MergeDuplicates
from opweld.passes import PassContext
from tests.support.onnx_graphs import assert_same, load, ops_after, parse, rewritten


def twins(first, second=None, constants="float c = {2}", functions=""):
    return f"""g (float[N,4] x, bool p) => (float[N,4] y) <{constants}>
        {{ s = {first} t = {second or first} y = Sub(s, t) }} {functions}"""


def test_whole_chains_merge_in_one_sweep():
    chains = [
        f"{side}{n + 1} = Sin({f'{side}{n}' if n else 'x'})" for side in "ab" for n in range(300)
    ]
    model = load(
        parse(f"g (float[N] x) => (float[N] y) {{ {' '.join(chains)} y = Add(a300, b300) }}")
    )
    Editor(model.ir_model, PassContext()).sweep([MergeDuplicates])
    assert model.op_counts() == {"Sin": 300, "Add": 1}


def test_many_twins_with_one_reader():
    names = [f"t{n}" for n in range(50)]
    nodes = " ".join(f"{name} = Relu(x)" for name in names)
    text = f"g (float[N] x) => (float[?] y) {{ {nodes} y = Concat<axis = 0>({', '.join(names)}) }}"
    assert ops_after(text, "merge_duplicates") == {"Relu": 1, "Concat": 1}


@pytest.mark.parametrize(
    "node",
    [
        "RandomUniformLike(x)",
        "RandomNormalLike<seed = 1.0>(x)",
        "Bernoulli(x)",
        "Dropout(x, c, p)",
        "a.Foo(x)",
    ],
)
def test_random_and_unknown_ops_are_not_merged(node):
    assert rewritten(parse(twins(node)))[1].total() == 3


def test_dropout_outside_training_is_pure():
    assert ops_after(twins("Dropout(x)")) == {"Dropout": 1, "Sub": 1}


@pytest.mark.parametrize(("first", "second"), [("a.Foo(x)", "b.Foo(x)"), ("Relu(x)", "a.Relu(x)")])
def test_domains_are_told_apart(first, second):
    assert rewritten(parse(twins(first, second)))[1].total() == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Softmax<axis = 0>(x)", "Softmax<axis = 1>(x)"),
        ("LeakyRelu<alpha = 0.0>(x)", "LeakyRelu<alpha = -0.0>(x)"),
        ("Elu(x)", "Elu<alpha = 2.0>(x)"),
        ("Clip(x, c)", "Clip(x, , c)"),
        ("Sub(x, c)", "Sub(c, x)"),
    ],
)
def test_near_twins_are_not_merged(first, second):
    assert ops_after(twins(first, second)).total() == 3


@pytest.mark.parametrize("first", ["s", "s, , d", "s, e, d"])
def test_twins_that_differ_in_an_omitted_output(first):
    text = f"""g (float[N,2] x, float[2] w) => (float[N,2] y) {{
        {first} = LayerNormalization(x, w) t, mean = LayerNormalization(x, w)
        y = Sum(s, t, mean) }}"""
    assert ops_after(text)["LayerNormalization"] == 2


def test_twins_that_are_both_outputs():
    text = "g (float[N] x) => (float[N] a, float[M] b) { a = Relu(x) b = Relu(x) }"
    assert ops_after(text) == {"Relu": 1, "Identity": 1}


@pytest.mark.parametrize(("last", "left"), [(2.0, 1), (3.0, 2)])
def test_constants_are_compared_in_full(last, left):
    proto = parse(
        "g (float[2000] x) => (float[2000] y) { s = Mul(x, a) t = Mul(x, b) y = Add(s, t) }"
    )
    for name, end in (("a", 2.0), ("b", last)):
        proto.graph.initializer.append(
            numpy_helper.from_array(np.float32([2] * 1999 + [end]), name)
        )
    result, ops = rewritten(proto, "merge_duplicates")
    assert ops["Mul"] == len(result.graph.initializer) == left
    assert_same(proto, result)


SYMBOLIC_TARGET = "h = Shape(x) n = Gather(h, zero) v = Concat<axis = 0>(n, rest)"


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("op", "source", "rest", "other", "left"),
    [
        ("Reshape", "N,2,2", 4, "{-1, 4}", 1),
        ("Reshape", "N,2,2", 4, "{0, -1}", 1),
        ("Reshape", "N,M,2", -1, "{0, -1}", 1),
        ("Reshape", "N,2,2", 4, "{4, -1}", 2),
        ("Reshape", "N,M,2", -1, "{-1, 2}", 2),
        ("Expand", "N,1", 4, "{1, 4}", 1),
        ("Expand", "N,1", 4, "{1, 3}", 2),
    ],
)
def test_equal_output_shapes_from_different_operands(op, source, rest, other, left, opset):
    text = f"""g (float[{source}] x) => (float[?,?] a, float[?,?] b)
        <int64[1] zero = {{0}}, int64[1] rest = {{{rest}}}, int64[2] w = {other}>
        {{ {SYMBOLIC_TARGET} a = {op}(x, v) b = {op}(x, w) }}"""
    assert ops_after(text, "merge_duplicates", opset=opset)[op] == left


def test_a_product_of_dimensions_equals_the_inferred_one():
    text = """g (float[N,M,2] x) => (float[?,2] a, float[?,2] b) <int64[2] w = {-1, 2}> {
        n = Shape<end = 1>(x) m = Shape<start = 1, end = 2>(x) k = Shape<start = 2>(x)
        rows = Mul(m, n) v = Concat<axis = 0>(rows, k) a = Reshape(x, v) b = Reshape(x, w) }"""
    assert ops_after(text)["Reshape"] == 1


def test_a_target_that_turns_out_zero_keeps_the_dimension():
    text = """g (float[N,4] x) => (int64[1] y) <int64[1] rest = {-1}> {
        n = Shape<end = 1>(x) v = Concat<axis = 0>(rest, n) t = Reshape(x, v)
        y = Shape<end = 1>(t) }"""
    requests = [{"x": np.ones((rows, 4), np.float32)} for rows in (0, 3)]
    assert "Reshape" in ops_after(text, requests=requests)


def test_a_branch_reuses_what_precedes_it_but_not_the_other_branch():
    text = """g (float[N] x, bool p) => (float[N] y) {
        s = Sin(x)
        z = If(p) <then_branch = a () => (float[N] r) { u = Sin(x) v = Cos(x) r = Add(u, v) },
                   else_branch = b () => (float[N] q) { q = Cos(x) }>
        c = Cos(x) y = Sum(s, z, c) }"""
    ops = ops_after(text)
    assert (ops["Sin"], ops["Cos"]) == (1, 3)


def branch(op):
    return f"""If(p) <then_branch = a () => (float[N,4] r) {{ r = {op}(x) }},
                      else_branch = b () => (float[N,4] q) {{ q = Neg(x) }}>"""


def test_twin_conditionals_merge_if_their_bodies_are_equal_and_pure():
    assert ops_after(twins(branch("Sin")))["If"] == 1
    assert ops_after(twins(branch("Sin"), branch("Cos")))["If"] == 2
    assert rewritten(parse(twins(branch("RandomUniformLike"))))[1]["If"] == 2


def test_inside_a_loop():
    text = """g (float[N] x) => (float[N] y) <int64 n = {3}, bool go = {1}> {
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[N] v) => (bool d, float[N] w) {
            d = Identity(c) s = Sin(v) t = Sin(v) w = Add(s, t) }> }"""
    assert ops_after(text)["Sin"] == 1


def test_calls_are_as_pure_as_their_functions():
    function = "function F (v) => (w) {{ s = {0}(v) t = {0}(v) w = Add(s, t) }}"
    pure = ops_after(twins("local.F(x)", functions=function.format("Sin")))
    assert (pure["local::F"], pure["Sin"]) == (1, 1)
    _, random = rewritten(parse(twins("local.F(x)", functions=function.format("Bernoulli"))))
    assert (random["local::F"], random["Bernoulli"]) == (2, 2)
