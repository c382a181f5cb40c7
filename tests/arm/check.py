"""`make test-arm`: optimizes a model here, and serves it in the aarch64 wheel under qemu.

python -m tests.arm.check FOLDER        FOLDER is what scripts/arm_root.sh filled
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import opweld
from opweld.kernels.toolchain import SOURCES
from opweld.measure.compare import compare
from opweld.tf import backend
from tests.support.graphs import export, floats, placeholder, strings, tf1
from tests.support.recurrent import Cell, birnn, lengths, request, sequences

TARGETS = ("native", "kunpeng")


def layer(x, units):
    return tf.nn.bias_add(x @ (floats(x.shape[-1], units) / 4), floats(units))


def recommender():
    """Between them, its parts need every op of the native target."""
    words = {name: placeholder(name, [None], tf.string) for name in ("city", "item")}
    hashed = [tf.feature_column.categorical_column_with_hash_bucket(name, 50) for name in words]
    columns = [tf.feature_column.embedding_column(column, 6) for column in hashed]
    history = tf.concat(birnn(Cell(19), Cell(8, 1, True), sequences(), lengths())[0], 2)
    features = [tf1.feature_column.input_layer(words, columns), tf.reduce_max(history, 1)]
    logits = layer(tf.tanh(layer(tf.nn.relu(layer(tf.concat(features, 1), 37)), 16)), 5)
    return {
        "history": history,
        "attention": tf.nn.softmax(placeholder("scores", [None, None])),
        "probabilities": tf.nn.softmax(logits),
        "class_ids": tf.expand_dims(tf.argmax(logits, 1), -1),
    }


def draw_request(rows):
    words = strings([f"word {row}" * (row % 9) for row in range(1, rows + 1)])
    row_lengths = np.arange(3, 3 + rows, dtype=np.int32) % 13
    return request(row_lengths, 12, city=words, item=words[::-1], scores=floats(rows, 21))


def native_ops():
    texts = (path.read_text() for path in SOURCES.rglob("*.cc"))
    return {name for text in texts for name in re.findall(r'"(Opweld\w+)"', text)}


def optimize(source, work):
    """Returns the ops of our own that the outputs use."""
    used = set()
    for target in TARGETS:
        config = opweld.Config(target=target, benchmark=False)
        opweld.optimize(source.path, work / target, config)
        graph = (work / target / "model/saved_model.pb").read_bytes()
        nodes = SavedModel.FromString(graph).meta_graphs[0].graph_def.node
        used |= {n.op for n in nodes if n.op.startswith(("Opweld", "KP"))}
    return used


def answer_on_arm(arm, work, requests):
    (work / "requests.pickle").write_bytes(pickle.dumps(requests))
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", arm / "root"]
    script = [arm / "root/usr/bin/python3", Path(__file__).with_name("serve.py"), work, *TARGETS]
    environment = os.environ | {"PYTHONPATH": str(arm / "site"), "TF_CPP_MIN_LOG_LEVEL": "3"}
    subprocess.run([*emulator, *script], env=environment, check=True)
    return pickle.loads((work / "answers.pickle").read_bytes())


def main(arm, work):
    source, config = export(recommender, work), opweld.Config()
    used = optimize(source, work)
    if missing := native_ops() - used:
        sys.exit(f"The model does not need {', '.join(sorted(missing))}; extend it.")
    requests = [draw_request(rows) for rows in (1, 7, 64)]
    original = backend.serve(source, config)
    for target, answers in answer_on_arm(arm, work, requests).items():
        for feeds, got in zip(requests, answers, strict=True):
            for key, want in original.run("serving_default", feeds).items():
                if problem := compare(want, got[key], config.rtol, config.atol).problem:
                    sys.exit(f"On aarch64, the {target} target's output {key} {problem}")
    print(f"The same outputs on aarch64, from {', '.join(sorted(used))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
