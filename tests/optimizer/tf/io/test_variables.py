import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.ops import control_flow_util

from opweld.backend import Source
from opweld.tf.graph import checkpoint
from opweld.tf.graph.weights import weight_of
from opweld.tf.io import variables
from tests.support.graphs import export, export_function, placeholder, rewrite, tf1


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(variables, "LARGEST_CONSTANT_BYTES", 0)
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 64)


def build_lookup(resource):
    partitioner = tf1.fixed_size_partitioner(2)
    table = tf1.get_variable("table", [9, 4], use_resource=resource, partitioner=partitioner)
    kernel = tf1.get_variable("kernel", [4, 2], use_resource=resource)
    tf1.get_variable("kernel/Adam", [4, 2], use_resource=resource)
    return {"y": tf1.nn.embedding_lookup(table, placeholder("ids", [None], tf.int64)) @ kernel}


@pytest.mark.parametrize("resource", [False, True])
def test_small_weights_become_constants(tmp_path, resource):
    result = rewrite(export(lambda: build_lookup(resource), tmp_path), "canonicalize")
    assert not result.model.graph.find(*variables.VARIABLE_OPS)
    result.assert_same({"ids": [0, 8, 3]})
    result.assert_both_reject({"ids": [10]})


@pytest.mark.parametrize("resource", [False, True])
def test_large_weights_stay_in_the_checkpoint_without_slots(tmp_path, all_large, resource):
    result = rewrite(export(lambda: build_lookup(resource), tmp_path), "canonicalize")
    kernel = weight_of(result.model.graph.find("MatMul")[0].inputs[1])
    saved = str(result.saved.path / "variables" / "variables")
    (seal, _), *kept = tf.train.list_variables(saved)
    assert seal.startswith("[opweld: ")
    assert kept == [("kernel", [4, 2]), ("table", [9, 4])]
    assert np.array_equal(kernel.load(), tf.train.load_variable(saved, "kernel"))
    result.assert_same({"ids": [0, 8, 3]})


def test_a_weight_past_protobufs_limit_is_never_read(tmp_path):
    def build():
        table = tf1.get_variable("huge", [1 << 26, 16], collections=["restored only"])
        return {"y": tf.gather(table, placeholder("ids", [None], tf.int64))}

    with tf.Graph().as_default():
        outputs = build()
        saver = tf1.train.Saver(tf1.get_collection("restored only"))
        signature = tf1.saved_model.predict_signature_def(
            {"ids": tf1.get_default_graph().get_tensor_by_name("ids:0")}, outputs
        )
        meta = saver.export_meta_graph()
    meta.signature_def["serving_default"].CopyFrom(signature)
    (tmp_path / "saved_model.pb").write_bytes(SavedModel(meta_graphs=[meta]).SerializeToString())
    # There is no checkpoint at all, so reading the 4 GB table would fail.
    result = rewrite(Source("saved_model", tmp_path), "canonicalize", scratch=tmp_path)
    assert weight_of(result.model.graph.find("ResourceGather")[0].inputs[0]).nbytes == 1 << 32


@pytest.mark.parametrize("resource", [False, True])
def test_an_assign_stays_ahead_of_a_gather(tmp_path, resource):
    def build():
        table = tf1.get_variable("table", initializer=[0.0, 10.0], use_resource=resource)
        ids = placeholder("ids", [None], tf.int32)
        with tf.control_dependencies([tf1.assign_add(table, [1.0, 1.0])]):
            return {"y": tf.gather(table, tf.identity(ids))}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert result.assert_same({"ids": [0]}, {"ids": [1]})["y"] == 12


@pytest.mark.parametrize("functional", [False, True], ids=["switch-merge", "if-while"])
@pytest.mark.parametrize("resource", [False, True])
def test_weights_are_frozen_inside_control_flow(tmp_path, monkeypatch, functional, resource):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", functional)

    def build():
        table = tf1.get_variable("table", [3, 2], use_resource=resource)

        def step(i, y):
            return i + 1, tf.cond(i > 0, lambda: y + tf.gather(table, i), lambda: y * table[0])

        return {"y": tf.while_loop(lambda i, _: i < 3, step, [0, placeholder("x", [2])])[1]}

    result = rewrite(export(build, tmp_path), "canonicalize")
    assert not result.model.graph.find(*variables.VARIABLE_OPS)
    result.assert_same({"x": [1, 2]})


def test_a_variable_written_inside_a_loop_stays(tmp_path):
    total, step = tf.Variable(0.0), tf.Variable(2.0)

    def serve(n):
        def body(i):
            total.assign_add(step)
            return [i + 1]

        tf.while_loop(lambda i: i < n, body, [0])
        return {"total": total.read_value()}

    source = export_function(serve, [tf.TensorSpec([], tf.int32)], tmp_path, total, step)
    result = rewrite(source, "canonicalize")
    assert result.ops["VarHandleOp"] == 1
    assert result.assert_same({"n": 2}, {"n": 3})["total"] == 10


def test_a_mutable_table_is_restored(tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    table.insert(["a"], tf.constant([7], tf.int64))
    specs = [tf.TensorSpec([None], tf.string)]
    source = export_function(lambda word: {"id": table.lookup(word)}, specs, tmp_path, table)
    assert list(rewrite(source, "canonicalize").assert_same({"word": ["a", "b"]})["id"]) == [7, -1]


def test_two_results_load_side_by_side_in_python(tmp_path, all_large):
    def result_for(value):
        def build():
            return {"y": placeholder("x", []) * tf1.get_variable("w", initializer=value)}

        return tf.saved_model.load(str(rewrite(export(build, tmp_path), "canonicalize").saved.path))

    loaded = [result_for(2.0), result_for(3.0)]
    assert [model.signatures["serving_default"](x=tf.ones([]))["y"] for model in loaded] == [2, 3]
