import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld.errors import ModelError, UnsafeModelError
from opweld.sources import locate
from opweld.sources.packing import pack
from tests.support.archives import GRAPH, SAVED_MODEL, onnx_with_data, tar_of, write_files, zip_of

MODEL = {"saved_model.pb": SAVED_MODEL, "variables/v.index": b"v", "assets/é words.txt": b"w"}


def names_in(archive):
    with tarfile.open(fileobj=archive) as tar:
        return set(tar.getnames())


@pytest.mark.parametrize("given", ["m", "m/2", "m/2/saved_model.pb"])
def test_only_the_saved_model_is_packed(tmp_path, given):
    write_files(tmp_path / "m/1", {"saved_model.pb": SAVED_MODEL})
    write_files(tmp_path / "m/2", MODEL | {".env": b"secret", "assets/.DS_Store": b""})
    assert names_in(pack(tmp_path / given, tmp_path)) == set(MODEL)
    write_files(tmp_path, {"upload": pack(tmp_path / given, tmp_path).read()})
    assert locate(tmp_path / "upload", tmp_path / "scratch").kind == "saved_model"


def test_a_servers_settings_in_the_root_go_along(tmp_path):
    extra = {"batching_params.pbtxt": b"", "fingerprint.pb": b"", "copy.zip": bytes(2**24 + 1)}
    folder = write_files(tmp_path / "m", MODEL | extra)
    (folder / "linked").symlink_to(write_files(tmp_path, {"secret": b"x"}) / "secret")
    assert names_in(pack(folder, tmp_path)) == {*MODEL, "batching_params.pbtxt"}


def test_the_same_model_gives_the_same_bytes(tmp_path):
    first, second = write_files(tmp_path / "a", MODEL), write_files(tmp_path / "b", MODEL)
    os.utime(second / "saved_model.pb", (0, 0))
    assert pack(first, tmp_path).read() == pack(second, tmp_path).read()


@given(sizes=st.lists(st.integers(0, 12_000), min_size=1, max_size=4), start=st.integers(0, 20_000))
def test_the_bytes_are_those_of_tarfile_from_any_start(tmp_path_factory, sizes, start):
    files = {f"assets/{n}{'é' * 40 * n}": os.urandom(size) for n, size in enumerate(sizes)}
    files["saved_model.pb"] = SAVED_MODEL
    folder = write_files(tmp_path_factory.mktemp("model"), files)
    packed = pack(folder, folder)
    packed.seek(start)
    assert packed.read() == tar_of(files, "w")[start:]


def test_a_file_that_shrinks_while_it_is_sent(tmp_path):
    packed = pack(write_files(tmp_path, MODEL), tmp_path)
    (tmp_path / "saved_model.pb").write_bytes(b"")
    with pytest.raises(ModelError, match=r"saved_model\.pb' changed"):
        packed.read()


def test_onnx_takes_its_own_data_along(tmp_path):
    model = onnx_with_data(b"weights/a", b"linked", b"../outside", b"missing")
    write_files(tmp_path, {"m/net.onnx": model, "m/weights/a": b"", "m/other": b"", "outside": b""})
    (tmp_path / "m/linked").symlink_to("other")
    assert names_in(pack(tmp_path / "m/net.onnx", tmp_path)) == {"net.onnx", "weights/a", "linked"}


@pytest.mark.parametrize("content", [GRAPH, onnx_with_data(), zip_of(MODEL)], ids=len)
def test_a_single_file_goes_as_it_is(tmp_path, content):
    write_files(tmp_path, {"model": content})
    with pack(tmp_path / "model", tmp_path) as packed:
        assert (packed.name, packed.read()) == (tmp_path / "model", content)


def test_an_asset_that_links_out_is_not_uploaded(tmp_path):
    write_files(tmp_path / "m", MODEL)
    (write_files(tmp_path, {"secret": b"x"}) / "m/assets/vocab").symlink_to(tmp_path / "secret")
    with pytest.raises(UnsafeModelError, match="assets/vocab"):
        pack(tmp_path / "m", tmp_path)


def test_a_folder_without_a_model(tmp_path):
    with pytest.raises(ModelError, match="holds no model"):
        pack(write_files(tmp_path, {"notes.txt": b"hello"}), tmp_path)
