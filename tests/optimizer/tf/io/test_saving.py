import shutil

import pytest
import tensorflow as tf

from opweld.config import Config
from opweld.errors import LimitError, ModelError
from opweld.tf import backend
from opweld.tf.io import saving
from tests.support.graphs import export, floats, placeholder, rewrite, tf1


def trained(folder, seed, rows):
    def build():
        table = tf1.get_variable("table", initializer=floats(rows, 4, seed=seed))
        bias = tf1.get_variable("bias", initializer=floats(4, seed=seed))
        return {"y": tf.gather(table, placeholder("x", [None], tf.int32)) + bias}

    return export(build, folder)


@pytest.mark.parametrize("rows", [5, 300_000], ids=["all frozen", "some frozen"])
def test_other_variables_do_not_load_into_a_result(rows, tmp_path):
    result, retrained = (rewrite(trained(tmp_path, seed, rows), "canonicalize") for seed in (1, 2))
    result.assert_same({"x": [1]})
    loaded = tf.saved_model.load(result.saved.path)
    assert loaded.signatures["serving_default"](x=tf.constant([1]))["y"].shape == (1, 4)
    rewrite(result.saved, "canonicalize").assert_same({"x": [1]})
    for other in (retrained.source, retrained.saved):
        shutil.rmtree(result.saved.path / "variables")
        shutil.copytree(other.path / "variables", result.saved.path / "variables")
        with pytest.raises(ModelError, match="optimize the retrained export instead"):
            backend.serve(result.saved, Config())
        with pytest.raises(tf.errors.NotFoundError, match="optimize the retrained export instead"):
            tf.saved_model.load(result.saved.path)


def test_a_servers_files_in_the_root_are_kept(tmp_path):
    source = trained(tmp_path, 0, 5)
    kept = {"batching_params.pbtxt": b"max_batch_size { value: 8 }\r\n", "notes.txt": b"\xff"}
    for name, data in (kept | {"fingerprint.pb": b"x", ".DS_Store": b"x"}).items():
        (source.path / name).write_bytes(data)
    (tmp_path / "secret").write_text("x")
    (source.path / "link").symlink_to(tmp_path / "secret")
    root = rewrite(source, target="portable").saved.path
    files = {file.name: file.read_bytes() for file in root.iterdir() if file.is_file()}
    assert files.pop("saved_model.pb") and files == kept


def test_a_graph_past_the_limit_of_protobuf_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_LARGEST_MESSAGE_BYTES", 100)
    with pytest.raises(LimitError, match="the rewritten graph reaches 2 GiB"):
        rewrite(trained(tmp_path, 0, 5)).model.save(tmp_path / "out")
