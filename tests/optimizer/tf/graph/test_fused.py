import pytest
import tensorflow as tf

from opweld.backend import RejectedError
from tests.support.graphs import export, floats, placeholder, rewrite


def towers(fields):
    layers = [tf.tanh(x @ floats(8, 3, seed=n)) for n, x in enumerate(tf.unstack(fields))]
    return tf.stack(layers)


def test_a_fused_op_checks_the_shape_that_a_rewrite_assumed(tmp_path):
    source = export(lambda: {"y": towers(placeholder("fields", [4, None, 8]))}, tmp_path)
    result = rewrite(source, "batch_siblings", "dense")
    result.assert_same({"fields": floats(4, 5, 8)})
    result.assert_both_reject({"fields": floats(1, 1, 8)})
    assert b"EnsureShape" not in (result.saved.path / "saved_model.pb").read_bytes()
    with pytest.raises(RejectedError, match=r"shape \[1,1,8\], but the model declares \[4,-1,8\]"):
        result.runtimes[1].run("serving_default", {"fields": floats(1, 1, 8)})
    rewrite(result.saved, "dense").assert_both_reject({"fields": floats(1, 1, 8)})


def test_an_output_that_needs_no_fused_op_keeps_a_check_of_its_own(tmp_path):
    def build():
        fields = placeholder("fields", [4, None, 8])
        return {"y": towers(fields), "z": tf.stack([tf.sign(x) for x in tf.unstack(fields)])}

    result = rewrite(export(build, tmp_path), "batch_siblings", "dense")
    result.assert_same({"fields": floats(4, 5, 8)})
    assert b"EnsureShape" in (result.saved.path / "saved_model.pb").read_bytes()
