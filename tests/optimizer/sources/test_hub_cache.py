import hashlib
import itertools
import os
import tarfile

import pytest

from opweld.errors import UnsafeModelError
from opweld.sources import locate
from opweld.sources.packing import pack
from tests.support.archives import SAVED_MODEL, onnx_with_data, write_files

SAVED = {"saved_model.pb": SAVED_MODEL, "variables/v.index": b"v", "assets/words": b"w"}
SAVED["batching_params.pbtxt"] = b"batch"
ONNX = {"onnx/net.onnx": onnx_with_data(b"net.data"), "onnx/net.data": b"weights"}


def cached(cache, files, shared=False):
    """A snapshot. With `shared`, its blobs are in turn links into the store of the whole cache."""
    repo = cache / "models--org--name"
    for name, content in files.items():
        digest = hashlib.sha256(content).hexdigest()
        chain = [repo / "snapshots/0123" / name, repo / "blobs" / digest]
        chain += [cache / "blobs" / digest[:2] / digest] * shared
        write_files(chain[-1].parent, {digest: content})
        for link, target in itertools.pairwise(chain):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(target, link.parent))
    return repo / "snapshots/0123"


def plain_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("given", ["", "saved_model.pb", "../.."])
def test_a_saved_model_is_opened_and_packed(tmp_path, given, shared):
    path = cached(tmp_path / "hub", SAVED | {".gitattributes": b"hello"}, shared) / given
    assert plain_files(locate(path, tmp_path / "scratch").path) == SAVED
    write_files(tmp_path, {"upload": pack(path, tmp_path).read()})
    assert plain_files(locate(tmp_path / "upload", tmp_path / "scratch").path) == SAVED


@pytest.mark.parametrize("given", ["", "onnx/net.onnx"])
def test_onnx_brings_its_data(tmp_path, given):
    source = locate(cached(tmp_path / "hub", ONNX) / given, tmp_path / "scratch")
    assert plain_files(source.path.parent) == {name[5:]: data for name, data in ONNX.items()}


def test_a_link_to_anywhere_else_is_still_refused(tmp_path):
    snapshot = cached(tmp_path / "hub", SAVED)
    (snapshot / "assets/vocab").symlink_to(write_files(tmp_path, {"secret": b"x"}) / "secret")
    with pytest.raises(UnsafeModelError, match="assets/vocab"):
        locate(snapshot, tmp_path / "scratch")


def test_an_archive_gets_no_such_allowance(tmp_path):
    cached(tmp_path / "hub", SAVED)
    with tarfile.open(tmp_path / "hub.tar", "w") as tar:
        tar.add(tmp_path / "hub", "hub")
    with pytest.raises(UnsafeModelError, match="assets/words"):
        locate(tmp_path / "hub.tar", tmp_path / "scratch")
