import gzip
import pickle
import tarfile
import zipfile
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld.errors import LimitError, ModelError, OpweldError, UnsafeModelError
from opweld.sources import Limits, locate
from opweld.sources.archives import unpack_arriving
from tests.support.archives import (
    GRAPH,
    NODE,
    ONNX,
    SAVED_MODEL,
    link,
    tar_of,
    tar_zst_of,
    write_files,
    zip_of,
)
from tests.support.shared import SHARED, needs_shared

PACKERS = pytest.mark.parametrize(
    "pack",
    [zip_of, tar_of, partial(tar_of, mode="w"), partial(tar_of, mode="w:xz"), tar_zst_of],
    ids=["zip", "tar.gz", "tar", "tar.xz", "tar.zst"],
)
MODEL = {"saved_model.pb": SAVED_MODEL, "variables/variables.index": b"index"}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def upload(tmp_path):
    def locate_bytes(content, **limits):
        (tmp_path / "upload").write_bytes(content)
        return locate(tmp_path / "upload", tmp_path / "scratch", Limits(**limits))

    return locate_bytes


def under(prefix, files):
    return {prefix + name: content for name, content in files.items()}


@pytest.mark.parametrize("given_path", ["", "m", "m/10", "m/10/saved_model.pb"])
def test_saved_model_is_found_and_the_highest_version_wins(tmp_path, given_path):
    write_files(tmp_path, under("m/9/", MODEL) | under("m/10/", MODEL) | {"m/config.pbtxt": b"a:1"})
    source = locate(tmp_path / given_path, tmp_path / "scratch")
    assert (source.kind, source.path) == ("saved_model", tmp_path / "m/10")


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (GRAPH, "frozen_graph"),
        (gzip.compress(GRAPH), "frozen_graph"),
        (b'\xef\xbb\xbf# exported\r\n\r\nnode {\r\n name: "x" }', "frozen_graph"),
        (ONNX, "onnx"),
        (SAVED_MODEL, "saved_model"),
        (b"saved_model_schema_version: 1\nmeta_graphs {}", "saved_model"),
    ],
    ids=["graph", "gzip", "text graph", "onnx", "saved model", "text saved model"],
)
def test_a_nameless_file_is_known_by_its_content(upload, content, kind):
    source = upload(content)
    assert source.kind == kind
    assert source.path.is_file() or any(source.path.glob("saved_model.pb*"))


@PACKERS
@pytest.mark.parametrize("wrapper", ["", "./", "export/my model/1700000000/"])
def test_archives_with_wrappers_and_litter(upload, pack, wrapper):
    litter = {"__MACOSX/saved_model.pb": b"x", wrapper + "variables/._variables.index": b"x"}
    source = upload(pack(under(wrapper, MODEL | {"assets/graph.pb": GRAPH}) | litter))
    assert source.kind == "saved_model"
    assert [path.name for path in (source.path / "variables").iterdir()] == ["variables.index"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_zip_with_accents_and_no_utf8_flag(upload, encoding):
    name = "größen.txt".encode(encoding)
    stand_in = b"x" * len(name)
    content = zip_of(MODEL | {f"assets/{stand_in.decode()}": b"words"}).replace(stand_in, name)
    assert (upload(content).path / "assets/größen.txt").read_bytes() == b"words"


@pytest.mark.parametrize("versions", [["9"], ["9", "8"]])
@pytest.mark.parametrize("unfinished", ["temp-10", "temp-b'10'"])
def test_an_export_in_progress_is_no_version(tmp_path, versions, unfinished):
    for name in (*versions, unfinished):
        write_files(tmp_path / name, MODEL)
    assert locate(tmp_path, tmp_path / "scratch").path == tmp_path / "9"


@pytest.mark.parametrize("opening", [GRAPH, SAVED_MODEL, ONNX], ids=["graph", "saved", "onnx"])
@pytest.mark.parametrize("size", [2**31 - 1, 3 * 2**30])
def test_a_graph_that_protobuf_cannot_hold(tmp_path, opening, size):
    with (tmp_path / "model").open("wb") as file:
        file.write(opening)
        file.truncate(size)
    with pytest.raises(LimitError, match=r"2 GiB.*external data"):
        locate(tmp_path / "model", tmp_path, Limits(graph_bytes=2**40))


def test_zip_with_backslashes(upload):
    source = upload(zip_of({"m\\saved_model.pb": SAVED_MODEL, "m\\assets\\": b""}))
    assert source.path.name == "m"


@PACKERS
def test_onnx_keeps_its_external_data(upload, pack):
    source = upload(pack({"m/net.onnx": ONNX, "m/net.onnx.data": GRAPH}))
    assert (source.kind, source.path.with_suffix(".onnx.data").read_bytes()) == ("onnx", GRAPH)


def test_links_inside_the_archive_work(upload):
    links = {"assets/soft": link("a"), "assets/hard": link("assets/a", tarfile.LNKTYPE)}
    given_twice = {"./assets/a": link("assets/a", tarfile.LNKTYPE)}
    source = upload(tar_of(MODEL | {"assets/a": b"words"} | links | given_twice))
    assert [path.read_bytes() for path in (source.path / "assets").iterdir()] == [b"words"] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        ("node {}".encode("utf-16"), "UTF-16"),
        (b"hello", "not a SavedModel"),
        (LFS, "git lfs pull"),
        (zip_of({"saved_model.pb": LFS}), "git lfs pull"),
        (zip_of(MODEL | {"variables/variables.data": LFS}), "variables.data' is a Git LFS"),
        (zip_of({"saved_model.pb": b""}), "'saved_model.pb' is empty"),
        (zip_of({}), "empty"),
        (b"\x89HDF\r\n\x1a\n", r"\.export\("),
        (zip_of(dict.fromkeys(["config.json", "metadata.json", "model.weights.h5"], "")), "Keras"),
        (tar_of({"m.h5": b"\x89HDF\r\n\x1a\n"}), "Keras"),
        (zip_of({"net/data.pkl": b"", "net/version": b"3"}), "torch.onnx.export"),
        (pickle.dumps({}, 2), "torch.onnx.export"),
        (zip_of({"m.tar.gz": tar_of(MODEL)}), "archive inside an archive"),
        (zip_of({"ckpt.index": b"x"}), "checkpoint"),
        (zip_of(MODEL, zipfile.ZIP_BZIP2), "Deflate"),
        (zip_of(under("a/", MODEL) | {"b.onnx": ONNX}), "2 models .*a/saved_model.pb.*b.onnx"),
        (zip_of({"a": b"", "a/b": b""}), "cannot be unpacked"),
        (GRAPH[:-3], "truncated"),
        (SAVED_MODEL[:-3], "truncated"),
        (ONNX[:-3], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_cause(upload, content, cause):
    with pytest.raises(ModelError, match=cause):
        upload(content)


def test_missing_path(tmp_path):
    with pytest.raises(ModelError, match="nowhere' does not exist"):
        locate(tmp_path / "nowhere", tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        *(zip_of(MODEL)[:-30], tar_of(MODEL)[:-4], tar_of(MODEL)[:60], tar_of(MODEL, "w")[:1024]),
        *(tar_of(MODEL, "w:xz")[:-4], tar_of(MODEL, "w:xz")[:40] + bytes(99)),
        *(tar_zst_of(MODEL)[:-4], tar_zst_of(MODEL)[:4] + b"\xff" * 99),
    ],
    ids=["zip", "checksum", "tar.gz", "between members", "xz", "bad xz", "zst", "bad zst"],
)
def test_truncated_archives(upload, content):
    with pytest.raises(ModelError, match="truncated"):
        upload(content)


@PACKERS
def test_paths_that_leave(upload, pack, tmp_path):
    for name in ("../../escaped", "a/../../../escaped", str(tmp_path / "escaped")):
        with pytest.raises(UnsafeModelError, match="escaped' leaves the archive"):
            upload(pack(MODEL | {name: b"x"}))
    assert not (tmp_path / "escaped").exists()


def test_links_that_leave(upload, tmp_path):
    outside = write_files(tmp_path / "outside", {"secret": b"x"})
    for members in (
        {"a": link(outside)},
        {"a": link("../../outside/secret", tarfile.LNKTYPE)},
        {"a": link(outside), "a/planted": link("secret")},
        {"b": link("d/up/../../outside"), "d/up": link("..")},
    ):
        with pytest.raises(UnsafeModelError, match="leaves the archive"):
            upload(tar_of(MODEL | members))
    with pytest.raises(ModelError):
        upload(tar_of({"a": link(outside), "a/planted": b"x"}))
    assert [path.name for path in outside.iterdir()] == ["secret"]


@pytest.mark.parametrize("name", ["assets/vocab", "assets/._vocab"])
def test_asset_that_links_out_of_a_folder(tmp_path, name):
    write_files(tmp_path, under("m/", MODEL | {"assets/a": b""}) | {"secret": b"x"})
    (tmp_path / "m" / name).symlink_to(tmp_path / "secret")
    with pytest.raises(UnsafeModelError, match=name):
        locate(tmp_path / "m", tmp_path)


@PACKERS
@pytest.mark.parametrize(
    ("members", "limit"),
    [
        ({"zeros": bytes(100_000)}, {"unpacked_bytes": 50_000}),
        ({str(n): b"" for n in range(20)}, {"files": 10}),
        ({"a/" * 10 + "b": b""}, {"nesting": 5}),
        ({"m.pb": GRAPH}, {"graph_bytes": 10}),
        ({"m.pb": NODE * 100}, {"graph_nodes": 99}),
        ({"m.pbtxt": b"node {}\n" * 100}, {"graph_nodes": 99}),
        (MODEL, {"graph_nodes": 2}),
        ({"m.onnx": ONNX}, {"graph_nodes": 2}),
    ],
)
def test_limits(upload, pack, members, limit, tmp_path):
    with pytest.raises(LimitError, match=next(iter(limit))):
        upload(pack(members), **limit)
    assert not any(tmp_path.rglob("zeros"))


@pytest.mark.parametrize("pack", [tar_of, partial(tar_of, mode="w:xz"), tar_zst_of])
def test_a_bomb_of_many_members_is_stopped_early(upload, tmp_path, pack):
    with pytest.raises(LimitError, match="over 200 times its size"):
        upload(pack({f"zeros{n}": bytes(2**20) for n in range(9)}), unpacked_bytes=8 * 2**20)
    assert len(list(tmp_path.rglob("zeros*"))) == 2


@given(step=st.integers(1, 5000), size=st.integers(0, 200_000), cut=st.integers(1, 60))
def test_a_tar_gz_unpacks_from_pieces_of_any_size(tmp_path_factory, step, size, cut):
    files = {"._litter": bytes(size), "a/b": b"ab" * size}
    content, folder = tar_of(files), tmp_path_factory.mktemp("out")

    def unpack(data):
        pieces = (data[at : at + step] for at in range(0, len(data), step))
        unpack_arriving(pieces, len(data), folder, Limits())

    unpack(content)
    assert (folder / "a/b").read_bytes() == files["a/b"]
    with pytest.raises(ModelError, match="truncated"):
        unpack(content[:-cut])


def test_a_huge_tar_header_is_not_read(upload):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**32
    with pytest.raises(LimitError):
        upload(gzip.compress(header.tobuf() + bytes(4096)))


@given(
    original=st.sampled_from([zip_of(MODEL), tar_of(MODEL, "w")[:3072], SAVED_MODEL, GRAPH, ONNX]),
    edits=st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_damage_gives_a_model_or_an_expected_error(upload, original, edits):
    content = bytearray(original)
    for at, byte in edits:
        content[at % len(content)] = byte
    try:
        assert upload(bytes(content)).path.exists()
    except OpweldError as error:
        assert str(error)


@needs_shared
def test_real_models(tmp_path):
    for model in [*SHARED.glob("models/*/model*"), *SHARED.glob("public/*/model*")]:
        source = locate(model.parent, tmp_path)
        assert source.path == model
        assert source.kind == ("saved_model" if model.is_dir() else "frozen_graph")
