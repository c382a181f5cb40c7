"""Models that are mostly dense layers."""

from pathlib import Path

import keras
import tensorflow as tf
from keras import layers

from models.example import Example, Random, export, padded_ids, v1


def multi_tower(folder: Path, random: Random) -> Example:
    """A frozen graph that unstacks 12 fields and gives each a small tower of its own."""

    def affine(x: tf.Tensor, units: int) -> tf.Tensor:
        kernel, bias = (random.normal(0, 0.2, size) for size in ((x.shape[1], units), units))
        return tf.matmul(x, kernel.astype("float32")) + bias.astype("float32")

    with tf.Graph().as_default() as graph:
        fields = v1.placeholder(tf.float32, [None, 12, 24], "fields")
        towers = [affine(tf.nn.relu(affine(x, 32)), 8) for x in tf.unstack(fields, axis=1)]
        tf.sigmoid(affine(tf.reduce_sum(tf.stack(towers), 0), 1), name="click")
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return Example(
        ["click:0"],
        lambda batch, missing: {
            "fields:0": random.normal(0, 1 - missing, (batch, 12, 24)).round(2)
        },
        signature=None,
    )


def retrieval(folder: Path, random: Random) -> Example:
    """A user tower, and the 100 best of 5,000 candidates by their dot product with it."""
    user = keras.Input((), dtype="int32", name="user")
    query = layers.Dense(32)(layers.Dense(64, "relu")(layers.Embedding(1000, 32)(user)))
    scores, items = keras.ops.top_k(layers.Dense(5000, use_bias=False)(query), 100)
    export(keras.Model(user, {"scores": scores, "items": items}), folder, random)
    return Example(
        ["scores", "items"],
        lambda batch, missing: {"user": padded_ids(random, (batch, 1), 1000, missing)[:, 0]},
        about={"ranked": {"items": "scores"}},
    )
