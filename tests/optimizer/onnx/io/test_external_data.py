import shutil

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

from opweld.catalogue import CATALOGUE
from opweld.errors import LimitError, ModelError, UnsafeModelError
from opweld.onnx.io import saving
from opweld.onnx.io.external_data import external_tensors
from opweld.onnx.io.loading import read_model
from opweld.sources import Limits
from tests.support.onnx_graphs import load_path, parse, session, write

WEIGHTS = np.arange(512, dtype=np.float32)
PLACES = ["initializer", "attribute", "branch", "function", "function default"]


def model_with(tensor, place):
    """y = x + w, with the tensor `w` kept in `place`."""
    constant = "w = Constant<value = float {0}>()"
    body = {
        "initializer": "{ y = Add(x, w) }",
        "attribute": f"{{ {constant} y = Add(x, w) }}",
        "branch": """<bool p = {1}> { y = If(p) <
            then_branch = a () => (float[512] r) { r = Add(x, w) },
            else_branch = b () => (float[512] q) { q = Neg(x) }> }""",
        "function": f"{{ y = local.F(x) }} function F (v) => (u) {{ {constant} u = Add(v, w) }}",
        "function default": """{ y = local.F(x) } function F <k: tensor = float {0}> (v) => (u)
            { w = Constant<value: tensor = @k>() u = Add(v, w) }""",
    }[place]
    proto = parse("g (float[512] x) => (float[512] y) " + body)
    slot = {
        "initializer": lambda: proto.graph.initializer.add(),
        "attribute": lambda: proto.graph.node[0].attribute[0].t,
        "branch": lambda: proto.graph.node[0].attribute[0].g.initializer.add(),
        "function": lambda: proto.functions[0].node[0].attribute[0].t,
        "function default": lambda: proto.functions[0].attribute_proto[0].t,
    }[place]()
    slot.CopyFrom(tensor)
    return proto


def write_external(folder, location, place="initializer", **entries):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[512], data_location=1)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "weights").mkdir(parents=True)
    WEIGHTS.tofile(folder / "weights/w.bin")
    (folder / "model.onnx").write_bytes(model_with(tensor, place).SerializeToString())
    return folder / "model.onnx"


def optimize_and_move(path, tmp_path):
    model = load_path(path)
    CATALOGUE["canonicalize"].apply(model)
    model.save(tmp_path / "out")
    shutil.rmtree(path.parent)
    result = (tmp_path / "out").rename(tmp_path / "moved") / "model.onnx"
    (y,) = session(result).run(None, {"x": np.ones(512, np.float32)})
    np.testing.assert_array_equal(y, WEIGHTS + 1)
    return result


@pytest.mark.parametrize("place", PLACES)
def test_round_trip(tmp_path, place):
    optimize_and_move(write_external(tmp_path / "in", "weights/w.bin", place), tmp_path)


@pytest.mark.parametrize("place", PLACES[:3])
def test_a_model_too_large_for_one_file_gets_external_data(tmp_path, monkeypatch, place):
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 2000)
    path = write(model_with(numpy_helper.from_array(WEIGHTS, "w"), place), tmp_path / "in")
    result = optimize_and_move(path, tmp_path)
    assert len(external_tensors(onnx.load(result, load_external_data=False))) == 1
    assert result.stat().st_size < WEIGHTS.nbytes


def test_weights_past_2_gb_are_rewritten_without_being_read(tmp_path):
    proto = parse("""g (int64[N] i) => (float[N,1024] y)
        { a = Gather(w, i) b = Gather(w, i) y = Add(a, b) }""")
    table = proto.graph.initializer.add(
        name="w", data_type=1, dims=[600_000, 1024], data_location=1
    )
    table.external_data.add(key="location", value="w.bin")
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with (tmp_path / "w.bin").open("wb") as sparse_file:
        sparse_file.truncate(600_000 * 4096)
    memory = psutil.Process().memory_info().rss
    model = load_path(tmp_path / "model.onnx")
    CATALOGUE["canonicalize"].apply(model)
    assert model.op_counts() == {"Gather": 1, "Add": 1}
    assert psutil.Process().memory_info().rss - memory < 2**29
    assert not [f for f in psutil.Process().open_files() if f.path == str(tmp_path / "w.bin")]


def test_a_small_external_tensor_can_be_a_shape(tmp_path):
    proto = parse("g (float[4] x) => (float[2,2] y) { y = Reshape(x, s) }")
    proto.graph.initializer.append(numpy_helper.from_array(np.int64([2, 2]), "s"))
    path = write(proto, tmp_path / "in", save_as_external_data=True, size_threshold=0)
    result = load_path(path).save(tmp_path / "out").path
    assert session(result).run(None, {"x": np.ones(4, np.float32)})[0].shape == (2, 2)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "location", ["../other.bin", "{outside}/other.bin", "link", "up/other.bin"]
)
def test_a_path_that_leaves_the_folder_is_refused(tmp_path, place, location):
    WEIGHTS.tofile(tmp_path / "other.bin")
    path = write_external(tmp_path / "in", location.format(outside=tmp_path), place)
    (tmp_path / "in/link").symlink_to(tmp_path / "other.bin")
    (tmp_path / "in/up").symlink_to(tmp_path)
    with pytest.raises(UnsafeModelError, match="leaves the model's folder"):
        load_path(path)


def test_a_link_within_the_folder_is_followed(tmp_path):
    path = write_external(tmp_path / "in", "link")
    (tmp_path / "in/link").symlink_to("weights/w.bin")
    optimize_and_move(path, tmp_path)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("gone.bin", {}, "'gone.bin' is missing"),
        ("weights", {}, "'weights' is missing"),
        ("weights/w.bin", {"offset": 4}, "'weights/w.bin' is cut short"),
        ("weights/w.bin", {"offset": -4}, "wrong offset or length"),
        ("weights/w.bin", {"length": 8}, "wrong offset or length"),
        ("pointer", {}, "Git LFS pointer"),
        ("hard", {}, "hard link"),
        ("circle", {}, "'circle' is missing"),
    ],
)
def test_a_bad_reference_names_the_file(tmp_path, location, entries, message):
    path = write_external(tmp_path, location, **entries)
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "circle").symlink_to("circle")
    (tmp_path / "hard").hardlink_to(shutil.copy(tmp_path / "weights/w.bin", tmp_path / "copy"))
    with pytest.raises(ModelError, match=message):
        load_path(path)


def test_the_size_limit(tmp_path):
    with pytest.raises(LimitError, match="unpacked_bytes"):
        read_model(write_external(tmp_path, "weights/w.bin"), Limits(unpacked_bytes=2047))
