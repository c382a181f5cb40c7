"""A model whose table stays in the checkpoint, and the C++ program that serves it."""

import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from opweld.kernels import toolchain
from tests.support.graphs import export, floats, placeholder, tf1
from tests.support.shared import REPOSITORY

TENSORFLOW = Path(tf.__file__).parent
TEXTS = [b"a", b"", b"unknown", b"dd"]
_SOURCE = REPOSITORY / "tests/runtimes/loader.cc"


def export_ranker(folder, seed=0):
    """Maps strings `x` to floats `y`. Another seed is the same model, retrained."""
    (folder / "words.txt").write_text("a\ndd\nNA\n")
    fc = tf1.feature_column

    def build():
        tf1.set_random_seed(seed)
        x = placeholder("x", [None], tf.string)
        listed = fc.categorical_column_with_vocabulary_file("listed", str(folder / "words.txt"))
        hashed = [fc.categorical_column_with_hash_bucket(f"c{n}", n) for n in (7, 300_000)]
        features = {column.key: x for column in (listed, *hashed)}
        deep = fc.input_layer(features, [fc.embedding_column(c, 4) for c in (listed, *hashed)])
        hidden = tf.nn.relu(deep @ tf1.get_variable("hidden", initializer=floats(12, 9, seed=seed)))
        return {"y": tf.nn.softmax(hidden @ floats(9, 3))}

    return export(build, folder)


def build_loader(out, tensorflow=TENSORFLOW, objects=(), compiler=()):
    """`tensorflow` is the folder of any release's package."""
    libraries = [tensorflow / f"libtensorflow_{name}.so.2" for name in ("cc", "framework")]
    flags = ["-rdynamic", "-pthread", f"-Wl,-rpath,{tensorflow}", "-Wl,--allow-shlib-undefined"]
    flags.append("-Wl,--no-as-needed")
    if compiler:
        command = [*compiler, "-std=c++17", f"-I{TENSORFLOW}/include", _SOURCE]
        subprocess.run([*command, *flags, *objects, *libraries, "-o", out], check=True)
        return out
    unit = toolchain.Unit(_SOURCE, platform.machine(), ("-std=c++17",), TENSORFLOW / "include")
    inputs = [*toolchain.compile_units([unit]), *objects, *libraries]
    toolchain.run_compiler(platform.machine(), [*flags, *inputs, "-o", out])
    return out


def run_loader(command, versions, preload=None):
    """Each version's answer to `TEXTS`. Raises `RuntimeError` if the program fails."""
    meta = SavedModel.FromString((versions[0] / "saved_model.pb").read_bytes()).meta_graphs[0]
    signature = meta.signature_def["serving_default"]
    names = signature.inputs["x"].name, signature.outputs["y"].name
    # Binding at once shows a missing symbol even where no request would call it.
    preloading = {"LD_PRELOAD": str(preload), "LD_BIND_NOW": "1"} if preload else {}
    environment = os.environ | preloading
    arguments = [*command, *names, b",".join(TEXTS), *versions]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=200)
    if done.returncode:
        raise RuntimeError(f"the loader failed with code {done.returncode}: {done.stderr[-3000:]}")
    return [np.float32(line.split()) for line in done.stdout.splitlines()]
