import os
import tarfile

import pytest

from opweld.errors import ModelError, UnsafeModelError
from opweld.sources import locate
from opweld.sources.packing import pack
from tests.support.archives import GRAPH, SAVED_MODEL, onnx_with_data, write_files, zip_of

MODEL = {"saved_model.pb": SAVED_MODEL, "variables/v.index": b"v", "assets/é words.txt": b"w"}


def names_in(archive):
    with tarfile.open(archive) as tar:
        return set(tar.getnames())


@pytest.mark.parametrize("given", ["m", "m/2", "m/2/saved_model.pb"])
def test_only_the_saved_model_is_packed(tmp_path, given):
    write_files(tmp_path / "m/1", {"saved_model.pb": SAVED_MODEL})
    write_files(tmp_path / "m/2", MODEL | {".env": b"secret", "assets/.DS_Store": b""})
    archive = pack(tmp_path / given, tmp_path)
    assert names_in(archive) == set(MODEL)
    assert locate(archive, tmp_path / "scratch").kind == "saved_model"


def test_the_same_model_gives_the_same_bytes(tmp_path):
    first, second = write_files(tmp_path / "a", MODEL), write_files(tmp_path / "b", MODEL)
    os.utime(second / "saved_model.pb", (0, 0))
    assert pack(first, tmp_path).read_bytes() == pack(second, tmp_path).read_bytes()


def test_onnx_takes_its_own_data_along(tmp_path):
    model = onnx_with_data(b"weights/a", b"linked", b"../outside", b"missing")
    write_files(tmp_path, {"m/net.onnx": model, "m/weights/a": b"", "m/other": b"", "outside": b""})
    (tmp_path / "m/linked").symlink_to("other")
    assert names_in(pack(tmp_path / "m/net.onnx", tmp_path)) == {"net.onnx", "weights/a", "linked"}


@pytest.mark.parametrize("content", [GRAPH, onnx_with_data(), zip_of(MODEL)], ids=len)
def test_a_single_file_goes_as_it_is(tmp_path, content):
    write_files(tmp_path, {"model": content})
    assert pack(tmp_path / "model", tmp_path) == tmp_path / "model"


def test_an_asset_that_links_out_is_not_uploaded(tmp_path):
    write_files(tmp_path / "m", MODEL)
    (write_files(tmp_path, {"secret": b"x"}) / "m/assets/vocab").symlink_to(tmp_path / "secret")
    with pytest.raises(UnsafeModelError, match="assets/vocab"):
        pack(tmp_path / "m", tmp_path)


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(ModelError, match="holds no model"):
        pack(write_files(tmp_path, {"notes.txt": b"hello"}), tmp_path)
