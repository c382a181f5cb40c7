import pytest
import tensorflow as tf

from tests.support.graphs import export, export_function, floats, placeholder, rewrite, tf1


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_the_seed_of_dropout_that_is_off_is_not_advanced(tmp_path):
    keras = pytest.importorskip("keras")
    layer = keras.layers.GRU(4, dropout=0.2, recurrent_dropout=0.2)
    layer(floats(1, 2, 3))
    specs, variables = [tf.TensorSpec([None, 2, 3], name="x")], [v.value for v in layer.variables]
    source = export_function(lambda x: {"y": layer(x)}, specs, tmp_path, *variables)
    result = rewrite(source, "canonicalize")
    assert result.contexts["canonicalize"].rewrites["unobserved writes removed"]
    assert not [op for op in result.ops if "Var" in op]
    result.assert_same({"x": floats(5, 2, 3)})


def test_a_write_stays_if_its_value_reaches_an_output_through_another_variable(tmp_path):
    def build():
        x, first, second = (
            placeholder("x", []),
            *(tf1.Variable(1.0, use_resource=True) for _ in "ab"),
        )
        with tf.control_dependencies([second.assign(first.assign_add(x) * 2, read_value=False)]):
            return {"y": second.read_value()}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert [result.assert_same({"x": 1})["y"] for _ in range(2)] == [4, 6]


def test_what_a_dropped_write_waited_for_still_runs(tmp_path):
    def build():
        x, seen, unseen = (
            placeholder("x", []),
            *(tf1.Variable(1.0, use_resource=True) for _ in "ab"),
        )
        before = seen.read_value()
        with tf.control_dependencies([before, tf.Assert(x > 0, [x])]):
            write = unseen.assign(seen.assign_add(x), read_value=False)
        with tf.control_dependencies([write]):
            return {"y": before + 0.5}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert not result.ops["AssignVariableOp"]
    assert [result.assert_same({"x": 1})["y"] for _ in range(2)] == [1.5, 2.5]
    result.assert_both_reject({"x": -1})
