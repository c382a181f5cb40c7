"""Each target's result, as the server that it is meant for would open it."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import opweld
from opweld.kernels.toolchain import run_compiler
from opweld.passes import ALL_TARGETS
from tests.support import columns
from tests.support.columns import fc
from tests.support.graphs import export, placeholder
from tests.support.serving import TENSORFLOW, newer_than_2_15, serve_in_cpp

TEXTS = [b"a", b"", b"unknown", b"dd"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Has a table that stays a variable, an asset, and a lookup table."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "words.txt").write_text("a\ndd\nNA\n")

    def build():
        x = placeholder("x", [None], tf.string)
        listed = fc.categorical_column_with_vocabulary_file("listed", str(folder / "words.txt"))
        hashed = [fc.categorical_column_with_hash_bucket(f"c{n}", n) for n in (7, 300_000)]
        features = {column.key: x for column in (listed, *hashed)}
        deep = fc.input_layer(features, [fc.embedding_column(c, 4) for c in (listed, *hashed)])
        return {"y": tf.nn.softmax(deep)}

    return export(build, folder)


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_the_cpp_loader_opens_the_result(source, target, tmp_path):
    result = columns.fuse(source, target)
    assert not columns.sparse_ops(result)
    moved = shutil.move(result.saved.path, tmp_path / "1")
    assert (moved / "assets/words.txt").exists()
    assert (moved / "variables/variables.index").exists()
    np.testing.assert_allclose(serve_in_cpp(moved, TEXTS), serve_in_cpp(source.path, TEXTS), 1e-5)


def test_portable_needs_no_compiler_and_nothing_newer_than_2_15(source, tmp_path):
    cache, out = tmp_path / "cache", tmp_path / "out"
    bare = {**os.environ, "PATH": "", "CXX": "", "OPWELD_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", "opweld_service", "optimize", source.path, "--no-benchmark"]

    def optimize(*flags):
        return subprocess.run(
            [*command, "-o", out, *flags], env=bare, capture_output=True, text=True
        )

    refused = optimize()
    assert refused.returncode == 1
    assert "--target portable" in " ".join(refused.stderr.split())
    done = optimize("--target", "portable")
    assert done.returncode == 0, done.stderr
    report = opweld.Report.model_validate_json((out / "report.json").read_bytes())
    assert (report.verification.status, report.libraries) == ("equal", [])
    assert "SparseFillEmptyRows" not in report.ops_after
    assert not newer_than_2_15(source.path, out / "model")


_SERVER = """
#include <cstdio>
#include "tensorflow/c/c_api.h"
int main(int, char** arguments) {
  TF_Status* status = TF_NewStatus();
  const char* tag = "serve";
  TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), nullptr, arguments[1], &tag, 1,
                               TF_NewGraph(), nullptr, status);
  std::puts(TF_Message(status));
  return TF_GetCode(status);
}
"""


def test_a_server_with_the_ops_linked_in_opens_a_native_result(source, tmp_path):
    ops, main, server = tmp_path / "opweld_ops.o", tmp_path / "main.cc", tmp_path / "server"
    subprocess.run([sys.executable, "-m", "opweld.tf.kernels", ops], check=True)
    main.write_text(_SERVER)
    libraries = [TENSORFLOW / f"libtensorflow_{name}.so.2" for name in ("cc", "framework")]
    flags = [f"-I{TENSORFLOW}/include", f"-Wl,-rpath,{TENSORFLOW}", "-Wl,--allow-shlib-undefined"]
    run_compiler(platform.machine(), ["-std=c++17", *flags, main, ops, *libraries, "-o", server])
    result = columns.fuse(source)
    assert result.ops["OpweldColumns"]
    done = subprocess.run([server, result.saved.path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
