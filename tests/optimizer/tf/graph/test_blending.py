import numpy as np
import tensorflow as tf

from tests.support.graphs import export, floats, placeholder, rewrite


def towers():
    slices = tf.unstack(placeholder("x", [3, None, 4]))
    return {"y": tf.stack([x @ tf.Variable(floats(4, 2, seed=n)) for n, x in enumerate(slices)])}


def test_each_request_takes_the_graph_for_its_size(tmp_path):
    source = export(towers, tmp_path)
    result = rewrite(source, "batch_siblings", target="portable")
    result.model = result.model.blended(rewrite(source, "canonicalize").model, "x", 3 * 4 * 4)
    for batch, products in {4: 1, 5: 3}.items():
        request = {"x": floats(3, batch, 4)}
        result.assert_same(request)
        ran = result.runtimes[1].profile("serving_default", request)
        assert sum(entry.count for entry in ran if "MatMul" in entry.op) == products
    result.assert_both_reject({"x": floats(1, 1, 4)})


def test_a_model_with_state_is_not_doubled(tmp_path):
    def build():
        table = tf.Variable(np.zeros((1 << 19, 4), np.float32))
        return {"y": tf.gather(table, placeholder("x", [None], tf.int32))}

    model = rewrite(export(build, tmp_path), "canonicalize").model
    assert model.blended(model, "x", 1) is None
