"""What ONNX Runtime enforces and believes about shapes, and what we may therefore prove."""

import numpy as np
import pytest

from tests.support.onnx_graphs import Optimized, load, parse


def matrices(**rows):
    random = np.random.default_rng(0)
    return {name: random.normal(size=(n, 2)).astype(np.float32) for name, n in rows.items()}


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(item) t = Expand(user, s)",
        "s = Shape(item) z = ConstantOfShape(s) t = Add(user, z)",
        "s = Shape(item) o = Expand(one, s) t = Mul(o, user)",
        "a = Add(user, item) s = Shape(a) t = Expand(user, s)",
    ],
)
def test_axes_of_one_name_may_differ(nodes):
    text = f"""g (float[batch,2] user, float[batch,2] item) => (float[batch,4] y)
        <float one = {{1}}> {{ {nodes} y = Concat<axis = 1>(t, item) }}"""
    requests = [matrices(user=1, item=5), matrices(user=3, item=3), matrices(user=2, item=3)]
    assert Optimized(parse(text)).agrees_on(requests) == 2


def test_a_slice_to_the_size_of_a_namesake_stays():
    text = """g (float[batch,2] a, float[batch,2] b) => (float[?,2] y) <int64[2] z = {0, 0}>
        { s = Shape(b) y = Slice(a, z, s) }"""
    assert Optimized(parse(text)).agrees_on([matrices(a=5, b=2)]) == 1


def test_sizes_that_a_concat_compares_are_equal():
    text = """g (float[N,2] a, float[M,2] b) => (float[N,4] y, float[N,2] z)
        { y = Concat<axis = 1>(a, b) s = Shape(b) e = Expand(a, s) z = Neg(e) }"""
    result = Optimized(parse(text))
    assert result.ops == {"Concat": 1, "Neg": 1}
    assert result.agrees_on([matrices(a=3, b=3), matrices(a=1, b=3)]) == 1


def test_a_broadcast_size_is_the_same_each_time():
    text = """g (float[N,2] a, float[M,2] b) => (float[N,2] y)
        { p = Add(a, b) q = Mul(b, p) s = Shape(p) e = Expand(q, s) y = Neg(e) }"""
    result = Optimized(parse(text))
    assert "Expand" not in result.ops
    assert result.agrees_on([matrices(a=1, b=3), matrices(a=3, b=1)]) == 2


STALE = """g (float[N,2] x) => (float[1,2] y) <int64[2] t = {-1, 2}, float[1,2] r, float[1,2] f>
    { r = Relu(x) %s }"""


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("f = Reshape(r, t) y = Reshape(f, t)", 2),
        ("f = Reshape(r, t) y = Neg(f)", 2),
        ("s = Shape(r) f = Reshape(r, s) y = Neg(f)", 4),
        ("s = Shape(r) f = Expand(x, s) y = Identity(f)", 3),
    ],
)
def test_stale_shapes_refuse_what_they_refused(nodes, left):
    result = Optimized(parse(STALE % nodes))
    assert result.ops.total() == left
    assert result.agrees_on([matrices(x=1), matrices(x=3)]) >= 1


def test_a_stale_shape_is_reported():
    assert "'r' is declared as [1,2]" in load(parse(STALE % "y = Neg(r)")).notes[0]


def test_float16_is_rounded_where_it_was():
    text = """g (float[N,2] x) => (float[N,2] y) <float[2] one = {1, 1}> {
        h = Cast<to = 10>(x) o = Cast<to = 10>(one) m = Mul(h, o) y = Cast<to = 1>(m) }"""
    assert Optimized(parse(text)).agrees_on([matrices(x=50)]) == 1
