import numpy as np
import pytest

from tests.support.onnx_graphs import Optimized, draw_feeds, parse, with_weights

NORM = "BatchNormalization({}, gamma, beta, mean, variance)"
SWAP = "Transpose<perm = [0, 2, 1]>"


def folded(shape, nodes, variance=(0.5, 1, 2, 1e-3)):
    model = parse(f"g (float{shape} x) => (float{shape} y) {{ {nodes} }}")
    vectors = dict.fromkeys(("b", "gamma", "beta", "mean"), (4,))
    with_weights(model, w=(4, 4), variance=np.float32(variance), **vectors)
    result = Optimized(model, "fold_batch_norm")
    assert result.agrees_on([draw_feeds(model, {"N": n}, n) for n in (1, 4, 5)]) == 3
    return result


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ("[N,4]", f"p = Gemm<transB = 1>(x, w, b) y = {NORM.format('p')}"),
        ("[N,4]", f"p = Gemm<alpha = 2.0, beta = 0.5>(x, w, b) y = {NORM.format('p')}"),
        ("[N,4]", f"p = Gemm(x, w) y = {NORM.format('p')}"),
        ("[N,4]", f"p = MatMul(x, w) q = Add(b, p) y = {NORM.format('q')}"),
        ("[N,4]", f"n = {NORM.format('x')} y = Gemm<transB = 1>(n, w, b)"),
        ("[N,4]", f"n = {NORM.format('x')} y = MatMul(n, w)"),
        ("[N,4,4]", f"p = MatMul(x, w) q = Add(p, b) t = {SWAP}(q) y = {NORM.format('t')}"),
        ("[N,4,4]", f"n = {NORM.format('x')} t = {SWAP}(n) y = MatMul(t, w)"),
    ],
)
def test_folded(shape, nodes):
    assert "BatchNormalization" not in folded(shape, nodes).ops


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ("[N,4,4]", f"p = MatMul(x, w) y = {NORM.format('p')}"),
        ("[N,4,4]", f"n = {NORM.format('x')} y = MatMul(n, w)"),
        ("[N,4]", f"p = MatMul(x, w) n = {NORM.format('p')} y = Mul(n, p)"),
        ("[N,4]", f"p = MatMul(x, w) r = Relu(p) y = {NORM.format('r')}"),
        ("[N,4]", f"p = Gemm(x, w, x) y = {NORM.format('p')}"),
    ],
)
def test_kept(shape, nodes):
    assert folded(shape, nodes).ops["BatchNormalization"] == 1


def test_a_negative_variance_spoils_only_its_own_channel():
    result = folded("[N,4]", f"p = MatMul(x, w) y = {NORM.format('p')}", variance=(1, 1, -1, 1))
    assert "not be finite" in result.reasons
