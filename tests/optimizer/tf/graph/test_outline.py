import tensorflow as tf

from opweld.tf.graph.outline import outline
from tests.support.graphs import export, floats, placeholder, rewrite


def test_an_outlined_block_is_compiled_and_gives_the_same(tmp_path):
    def build():
        left, right = tf.split(placeholder("x", [None, 4]), 2, axis=1)
        return {"y": tf.tanh(left * 2.0 + right), "z": tf.exp(left)}

    result = rewrite(export(build, tmp_path), "canonicalize")
    graph = result.model.graph
    [split], ends = graph.find("Split"), [node[0] for node in graph.find("Tanh", "Exp")]
    for old, new in zip(ends, outline(split.outputs, ends, "block"), strict=True):
        graph.replace(old, new)
    result.model.prune()

    assert not graph.find("Tanh", "Exp", "Mul")
    assert len(result.model.graphs()) == 2
    assert result.model.uncompiled_graphs() == [result.model.graph]
    request = {"x": floats(3, 4)}
    result.assert_same(request)
    ran = {entry.op for entry in result.runtimes[1].profile("serving_default", request)}
    assert "Tanh" not in ran
