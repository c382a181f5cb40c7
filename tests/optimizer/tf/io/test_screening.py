import pytest
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from opweld import Config
from opweld.errors import LimitError, ModelError, UnsafeModelError
from opweld.sources import Limits, locate
from opweld.tf import backend
from opweld.tf.io.loading import read_export
from opweld.tf.io.screening import screen
from tests.support.shared import SHARED, needs_shared

v1 = tf.compat.v1
TEXT = tf.TensorSpec([], tf.string)


def read(folder):
    return SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]


def reaching(build, entry="signature"):
    """A meta graph in which `entry` reaches what `build` makes of a string input."""
    meta_graph = MetaGraphDef()
    with tf.Graph().as_default() as graph:
        request = v1.placeholder(tf.string, [], name="request")
        with tf.control_dependencies([build(request)]):
            tf.constant(1, name="done")
    meta_graph.graph_def.CopyFrom(graph.as_graph_def())
    if entry == "signature":
        meta_graph.signature_def["serve"].inputs["x"].name = "request:0"
        meta_graph.signature_def["serve"].outputs["y"].name = "done:0"
    elif entry == "sparse output":
        meta_graph.signature_def["serve"].outputs["y"].coo_sparse.values_tensor_name = "done:0"
    elif entry == "init signature":
        meta_graph.signature_def["__saved_model_init_op"].outputs["op"].name = "done"
    elif entry == "restore":
        meta_graph.saver_def.restore_op_name = "done"
        meta_graph.saver_def.filename_tensor_name = "request:0"
    else:
        meta_graph.collection_def[entry].node_list.value.append("done")
    return meta_graph


def write(path):
    return tf.io.write_file(path, "x", name="writer")


@tf.function(autograph=False)
def write_two_calls_down(path):
    return tf.function(lambda: (write(path), path)[1], autograph=False)()


def restore(path):
    return tf.raw_ops.RestoreV2(
        prefix=path, tensor_names=["v"], shape_and_slices=[""], dtypes=[tf.float32]
    )[0]


def load_vocabulary(path):
    table = tf.raw_ops.HashTableV2(key_dtype=tf.string, value_dtype=tf.int64)
    return tf.raw_ops.InitializeTableFromTextFileV2(
        table_handle=table, filename=path, key_index=-2, value_index=-1
    )


@pytest.mark.parametrize(
    "entry",
    ["signature", "sparse output", "init signature", "restore", "legacy_init_op"],
)
def test_every_entry_is_screened(entry):
    with pytest.raises(UnsafeModelError, match=r"WriteFile \(node 'writer'\), which writes files"):
        screen(reaching(write, entry))


def test_what_nothing_reaches_is_not_judged():
    screen(reaching(write, "train_op"))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (tf.io.read_file, "ReadFile.*comes from a request input"),
        (lambda x: tf.io.read_file(x + ".txt"), "ReadFile.*named by Add"),
        (lambda x: load_vocabulary("/data/words.txt"), "'/data/words.txt', which is not in"),
        (restore, "RestoreV2.*request input"),
        (lambda x: tf.raw_ops.InplaceUpdate(x=["a"], i=[0], v=[x]), "InplaceUpdate"),
        (tf.io.matching_files, "MatchingFiles.*reads files"),
        (lambda x: tf.py_function(len, [x], tf.int32), "EagerPyFunc.*runs Python"),
        (lambda x: v1.py_func(len, [x], tf.int64, stateful=False), "PyFuncStateless"),
        (lambda x: tf.print(x, output_stream="file://log.txt"), "PrintV2.*file://log.txt"),
        (lambda x: tf.raw_ops.DebugIdentity(input=x), "DebugIdentity"),
        (lambda x: tf.data.Dataset.range(3).cache(x).cardinality(), "CacheDataset"),
        (lambda x: tf.raw_ops.ImmutableConst(dtype=1, shape=[], memory_region_name="f"), "Immut"),
        (lambda x: tf.io.decode_proto(x, "M", [], [], descriptor_source="f")[0], "DecodeProto"),
        (write_two_calls_down, "WriteFile.*in function"),
        (lambda x: tf.cond(tf.equal(x, ""), lambda: write(x), tf.no_op), "WriteFile"),
    ],
)
def test_harmful_ops_are_named(build, message):
    with pytest.raises(UnsafeModelError, match=message):
        screen(reaching(build))


def test_harmless_stateful_ops_pass():
    def build(x):
        counter = v1.Variable(0.0)
        return tf.group(tf.print(x), counter.assign_add(tf.random.normal([])), tf.Assert(True, [x]))

    screen(reaching(build))


def test_restore_reads_only_the_fed_checkpoint():
    screen(reaching(tf.function(restore), "restore"))
    with pytest.raises(UnsafeModelError, match="'/other/ckpt', which is not the model's check"):
        screen(reaching(lambda x: tf.function(restore)(tf.constant("/other/ckpt")), "restore"))


def test_a_name_that_a_loop_carries_is_not_trusted():
    def build(x):
        def body(path):
            return [restore(path), path + "/../other"][1]

        return tf.while_loop(lambda path: True, body, [x])[0]

    meta_graph = reaching(build, "restore")
    meta_graph.graph_def.node.add(name="", op="Identity", input=["request"])
    with pytest.raises(UnsafeModelError, match="RestoreV2"):
        screen(meta_graph)


def with_asset(entry, filename="words.txt"):
    meta_graph = reaching(lambda x: load_vocabulary(tf.constant("/old/w", name="path")), entry)
    meta_graph.asset_file_def.add(filename=filename).tensor_info.name = "path:0"
    return meta_graph


def test_an_asset_tensor_counts_only_where_it_is_fed():
    screen(with_asset("saved_model_main_op"))
    with pytest.raises(UnsafeModelError, match="/old/w"):
        screen(with_asset("signature"))


@pytest.mark.parametrize("filename", ["../../words.txt", "/data/words.txt"])
def test_asset_names_stay_inside(filename):
    with pytest.raises(UnsafeModelError, match=f"{filename}' lies outside assets/"):
        screen(with_asset("saved_model_main_op", filename))


@pytest.fixture(scope="module")
def tf2_export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf2")
    (folder / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.label = tf.Variable("restored from the checkpoint")
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1), -1
    )
    serve = tf.function(lambda x: (module.table[x], module.label.assign(x)))
    tf.saved_model.save(module, str(folder / "model"), serve.get_concrete_function(TEXT))
    return folder / "model"


def test_tf2_vocabulary_passes_beside_other_string_variables(tf2_export):
    screen(read(tf2_export))


def test_nothing_else_may_write_an_assets_variable(tf2_export):
    meta_graph = read(tf2_export)
    for node in meta_graph.graph_def.node:
        if node.op == "VarHandleOp":
            node.attr["shared_name"].s = b"one variable"
    with pytest.raises(UnsafeModelError, match="InitializeTableFromTextFileV2"):
        screen(meta_graph)


def test_an_export_fed_at_its_training_input_passes():
    def build(x):
        batch = v1.data.make_one_shot_iterator(tf.data.TextLineDataset("train.csv")).get_next()
        return tf.identity(batch)

    meta_graph = reaching(build)
    with pytest.raises(UnsafeModelError, match="TextLineDataset"):
        screen(meta_graph)
    meta_graph.signature_def["serve"].inputs["x"].name = "IteratorGetNext:0"
    screen(meta_graph)


def calling(bodies):
    """A graph that calls "f0". `bodies` gives each function's ops, or functions to call."""
    meta_graph = MetaGraphDef()
    meta_graph.signature_def["serve"].outputs["y"].name = "call:0"
    meta_graph.graph_def.node.add(name="call", op="f0")
    for name, ops in bodies.items():
        function = meta_graph.graph_def.library.function.add()
        function.signature.name = name
        for index, op in enumerate(ops):
            function.node_def.add(name=f"n{index}", op=op)
    return meta_graph


def test_a_function_that_grappler_may_swap_in_is_screened():
    meta_graph = calling({"f0": ["NoOp"], "other": ["WriteFile"]})
    screen(meta_graph)
    for function in meta_graph.graph_def.library.function:
        function.attr["api_implements"].s = b"gru"
    with pytest.raises(UnsafeModelError, match="in function 'other'"):
        screen(meta_graph)


def test_unknown_ops_are_named():
    with pytest.raises(ModelError, match="does not have: 'Mystery', 'VendorMatMul'"):
        screen(calling({"f0": ["VendorMatMul", "Mystery"]}))


def test_a_harmless_twin_does_not_hide_a_node():
    meta_graph = reaching(write)
    meta_graph.graph_def.node.add(name="writer", op="NoOp")
    with pytest.raises(ModelError, match="used twice"):
        screen(meta_graph)


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        ({"f0": ["f1"], "f1": ["f0"]}, "calls itself"),
        ({f"f{n}": [f"f{n + 1}"] for n in range(2000)}, "64 levels of nesting"),
        ({f"f{n}": [f"f{n + 1}"] * 2 for n in range(50)}, "inlined.*10,000 nodes"),
        ({"f0": ["NoOp"], "dead": ["NoOp"] * 10_000}, "10,000 nodes"),
    ],
)
def test_limits(bodies, message):
    with pytest.raises(LimitError, match=message):
        screen(calling(bodies), Limits(graph_nodes=10_000))


def test_loading_screens_within_the_given_limits(tf2_export, tmp_path):
    frozen = tmp_path / "model.pb"
    frozen.write_bytes(reaching(write).graph_def.SerializeToString())
    with pytest.raises(UnsafeModelError, match="WriteFile"):
        backend.load(locate(frozen, tmp_path), Config(outputs=["done"]), tmp_path)
    with pytest.raises(LimitError, match="nesting"):
        backend.load(locate(tf2_export, tmp_path), Config(), tmp_path, limits=Limits(nesting=1))


@needs_shared
def test_real_models_pass(tmp_path):
    models = [*SHARED.glob("models/*/model*"), *SHARED.glob("public/*/model*")]
    assert models
    for model in models:
        screen(read_export(locate(model, tmp_path), Config()).meta)
