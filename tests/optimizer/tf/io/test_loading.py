import shutil

import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from opweld.backend import Source
from opweld.config import Config
from opweld.errors import ConfigError, ModelError
from opweld.tf import backend
from opweld.tf.graph.tables import table_contents
from tests.support.graphs import export, export_function, floats, placeholder, rewrite, strings, tf1


def build_chain():
    hidden = tf.tanh(placeholder("x", [None, 2]), "hidden")
    return {"y": tf.identity(hidden) * 1.0, "top": tf.math.top_k(hidden).indices}


def edit(source, change):
    file = source.path / "saved_model.pb"
    saved = SavedModel.FromString(file.read_bytes())
    change(saved)
    file.write_bytes(saved.SerializeToString())
    return source


def saved_meta(result):
    return SavedModel.FromString((result.saved.path / "saved_model.pb").read_bytes()).meta_graphs[0]


def test_signatures_survive_unchanged(tmp_path):
    def serve(x):
        return {"same": x, "a": tf.tanh(x), "b": tf.tanh(x)}

    for source in (
        export(build_chain, tmp_path),
        export_function(serve, [tf.TensorSpec([None, 2])], tmp_path),
    ):
        result = rewrite(source, "canonicalize")
        assert saved_meta(result).signature_def == result.model.export.meta.signature_def
        assert not (result.saved.path / "fingerprint.pb").exists()
        result.assert_same({"x": floats(3, 2)})


def test_an_interior_tensor_can_be_an_input(tmp_path):
    def build():
        scale = tf.constant(2.0, name="scale")
        return {"y": placeholder("x", []) * tf.exp(scale)}

    def add_signature(saved):
        signatures = saved.meta_graphs[0].signature_def
        signatures["scaled"].CopyFrom(signatures["serving_default"])
        signatures["scaled"].inputs["scale"].CopyFrom(signatures["scaled"].inputs["x"])
        signatures["scaled"].inputs["scale"].name = "scale:0"

    result = rewrite(edit(export(build, tmp_path), add_signature), "canonicalize")
    result.assert_same({"x": 1})
    assert result.assert_same({"x": 3, "scale": 0}, signature="scaled")["y"] == 3


def test_frozen_outputs_are_inferred_or_named(tmp_path):
    source = export(build_chain, tmp_path, frozen=True)
    assert "top:0, y:0" in rewrite(source).model.notes[0]
    result = rewrite(source, "canonicalize", outputs=["hidden", "TopKV2:1"])
    assert list(result.assert_same({"x": floats(3, 2)})) == ["TopKV2:1", "hidden:0"]
    with pytest.raises(ConfigError, match="did you mean 'hidden'"):
        rewrite(source, outputs=["hiden:0"])
    with pytest.raises(ConfigError, match="has 1 outputs"):
        rewrite(source, outputs=["hidden:3"])


@pytest.mark.parametrize("frozen", [False, True])
def test_text_protos(tmp_path, frozen):
    source = export(build_chain, tmp_path, frozen)
    file = source.path if frozen else source.path / "saved_model.pb"
    message = (tf1.GraphDef if frozen else SavedModel).FromString(file.read_bytes())
    file.unlink()
    file.with_suffix(".pbtxt").write_text(text_format.MessageToString(message), "utf-8-sig")
    source = Source(source.kind, file.with_suffix(".pbtxt") if frozen else source.path)
    rewrite(source, "canonicalize").assert_same({"x": floats(3, 2)})


def test_a_truncated_graph_is_named(tmp_path):
    source = export(build_chain, tmp_path, frozen=True)
    source.path.write_bytes(source.path.read_bytes()[:-40])
    with pytest.raises(ModelError, match=r"model\.pb is not a TensorFlow GraphDef"):
        rewrite(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda node: node.input.append("nowhere"), "nowhere"),
        (lambda node: node.input.append("x:7"), "x:7"),
        (lambda node: node.ClearField("attr"), "hidden"),
        (lambda node: node.ClearField("input"), "hidden"),
        (lambda node: node.input.append("^y"), "cycle"),
        (lambda node: setattr(node, "name", "x"), "'x' is defined twice"),
        (lambda node: setattr(node, "op", "IndicatorMatMul"), "IndicatorMatMul"),
    ],
)
def test_a_malformed_graph_is_named(tmp_path, change, message):
    source = export(build_chain, tmp_path, frozen=True)
    graph_def = tf1.GraphDef.FromString(source.path.read_bytes())
    change(next(node for node in graph_def.node if node.name == "hidden"))
    source.path.write_bytes(graph_def.SerializeToString())
    with pytest.raises(ModelError, match=message):
        rewrite(source, "canonicalize")


@pytest.mark.parametrize("frozen", [False, True])
def test_table_initializers_are_kept(tmp_path, frozen):
    def build():
        entries = tf.lookup.KeyValueTensorInitializer(["b", "a"], [5, 7])
        table = tf.lookup.StaticHashTable(entries, -1)
        return {"id": table.lookup(placeholder("word", [None], tf.string))}

    result = rewrite(export(build, tmp_path, frozen), "canonicalize")
    assert result.model.export.initializers == ["init_all_tables"]
    assert list(*result.assert_same({"word": ["a", "c"]}).values()) == [7, -1]


def test_assets_outlive_the_input(tmp_path):
    vocabulary = tmp_path / "words.txt"
    vocabulary.write_text("b\na\n")
    entries = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
    table = tf.lookup.StaticHashTable(entries, -1)
    specs = [tf.TensorSpec([None], tf.string)]
    source = export_function(lambda word: {"id": table.lookup(word)}, specs, tmp_path, table)
    (source.path / "assets.extra").mkdir()
    (source.path / "assets.extra" / "notes").write_text("kept")

    result = rewrite(source, "canonicalize")
    handle = result.model.graph.find("LookupTableFindV2")[0].inputs[0]
    keys, values = table_contents(handle, result.model.assets)
    assert (list(keys), list(values)) == ([b"a", b"b"], [1, 0])
    moved = Source("saved_model", result.saved.path.rename(tmp_path / "moved"))
    shutil.rmtree(source.path)
    vocabulary.unlink()
    served = backend.serve(moved, Config())
    assert served.run("serving_default", {"word": strings(["a"])})["id"] == 1
    assert (moved.path / "assets.extra" / "notes").read_text() == "kept"


def test_other_tags_and_signature_names(tmp_path):
    def rename(saved):
        meta = saved.meta_graphs[0]
        meta.meta_info_def.tags[:] = ["transform"]
        meta.signature_def["predict"].CopyFrom(meta.signature_def.pop("serving_default"))
        meta.signature_def["empty"].method_name = "nothing"

    source = edit(export(build_chain, tmp_path), rename)
    result = rewrite(source, "canonicalize")
    assert saved_meta(result).meta_info_def.tags == ["transform"]
    assert sorted(saved_meta(result).signature_def) == ["empty", "predict"]
    result.assert_same({"x": floats(1, 2)}, signature="predict")
    assert list(saved_meta(rewrite(source, signatures=["predict"])).signature_def) == ["predict"]
    with pytest.raises(ConfigError, match="did you mean 'predict'"):
        rewrite(source, signatures=["predicts"])
    with pytest.raises(ModelError, match=r"It has \['transform'\]"):
        rewrite(source, tags=["serve"])
    with pytest.raises(ModelError, match="no signature with outputs"):
        rewrite(source, signatures=["empty"])


def test_saving_is_deterministic_and_repeatable(tmp_path):
    weights = tf.Variable(floats(2, 2))
    source = export_function(
        lambda x: {"y": x @ weights}, [tf.TensorSpec([None, 2])], tmp_path, weights
    )
    first, second = (rewrite(source, "canonicalize") for _ in range(2))
    assert saved_meta(first) == saved_meta(second)
    again = rewrite(first.saved, "canonicalize")
    assert again.ops == first.ops
    again.assert_same({"x": floats(3, 2)})
