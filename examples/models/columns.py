"""Models that spend their time on feature columns."""

import base64
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from models.example import Example, Random, export, v1

COUNTS = [f"count_{n}" for n in range(13)]
BUCKETS = {f"category_{n}": (100, 500, 1000, 2000)[n % 4] for n in range(26)}


def click_log(random: Random, batch: int, missing: float) -> dict[str, np.ndarray]:
    """Rows like Criteo's: 13 counts, and 26 skewed categories in which "" means missing."""
    rows = {name: np.log1p(random.poisson(3, batch)).round(3) for name in COUNTS}
    for name in BUCKETS:
        words = [f"{rank * 2654435761 % 2**32:08x}" for rank in random.zipf(1.3, batch).tolist()]
        rows[name] = np.where(random.random(batch) < missing, "", words)
    return rows


def wide_deep(folder: Path, random: Random) -> Example:
    """Wide & deep on 13 numeric and 26 hashed feature columns."""
    columns = tf.feature_column
    numeric = [columns.numeric_column(name) for name in COUNTS]
    hashed = [columns.categorical_column_with_hash_bucket(*item) for item in BUCKETS.items()]
    embedded = [columns.embedding_column(column, 8) for column in hashed]
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = {name: v1.placeholder(tf.float32, [None], name) for name in COUNTS}
        inputs |= {name: v1.placeholder(tf.string, [None], name) for name in BUCKETS}
        wide = v1.feature_column.linear_model(inputs, numeric + hashed)
        deep = v1.feature_column.input_layer(inputs, numeric + embedded)
        for name, units in {"hidden_0": 128, "hidden_1": 64, "deep_logit": 1}.items():
            kernel = v1.get_variable(f"{name}/kernel", [deep.shape[1], units])
            deep = tf.nn.bias_add(deep @ kernel, v1.get_variable(f"{name}/bias", [units]))
            deep = tf.nn.relu(deep) if units > 1 else deep
        logit = wide + deep
        outputs = {"logit": logit, "click": tf.sigmoid(logit)}
        values = {
            v.initializer.inputs[1]: random.normal(0, 0.1, v.shape) for v in v1.global_variables()
        }
        session.run(v1.global_variables_initializer(), values)
        v1.saved_model.simple_save(session, str(folder / "model"), inputs, outputs)
    return Example(list(outputs), lambda batch, missing: click_log(random, batch, missing))


def keras_hashing(folder: Path, random: Random) -> Example:
    """The same features through Keras 3's Hashing and Embedding layers, into a dense tower."""
    counts = {name: keras.Input((), name=name) for name in COUNTS}
    words = {name: keras.Input((), dtype="string", name=name) for name in BUCKETS}
    tower = keras.ops.concatenate(
        [
            keras.ops.stack(list(counts.values()), axis=1),
            *(layers.Embedding(n, 8)(layers.Hashing(n)(words[k])) for k, n in BUCKETS.items()),
        ],
        axis=1,
    )
    tower = layers.Dense(64, "relu")(layers.Dense(128, "relu")(tower))
    outputs = {"click": layers.Dense(1, "sigmoid")(tower)}
    export(keras.Model(counts | words, outputs), folder, random)
    return Example(list(outputs), lambda batch, missing: click_log(random, batch, missing))


def feature_space(folder: Path, random: Random) -> Example:
    """Keras's FeatureSpace, with normalized, discretized, hashed and crossed features."""
    kinds, counts, words = keras.utils.FeatureSpace, COUNTS[:6], list(BUCKETS)[:6]
    features = {name: kinds.float_normalized() for name in counts[:4]}
    features |= {name: kinds.float_discretized(8) for name in counts[4:]}
    features |= {name: kinds.string_hashed(32) for name in words}
    space = kinds(features, crosses=[tuple(words[:2]), tuple(words[2:4])], crossing_dim=32)

    def draw(batch: int, missing: float) -> dict[str, np.ndarray]:
        rows = click_log(random, batch, missing)
        return {name: rows[name][:, None] for name in features}

    space.adapt(tf.data.Dataset.from_tensors(draw(500, 0.05)))
    tower = layers.Dense(32, "relu")(space.get_encoded_features())
    model = keras.Model(space.get_inputs(), {"click": layers.Dense(1, "sigmoid")(tower)})
    model.export(str(folder / "model"), verbose=False)
    return Example(["click"], draw)


def tagged_examples(folder: Path, random: Random) -> Example:
    """Serialized tf.Examples with 8 features of several tags each, pooled into a small tower."""
    names = list(BUCKETS)[:8]
    hashed = [tf.feature_column.categorical_column_with_hash_bucket(n, BUCKETS[n]) for n in names]
    columns = [tf.feature_column.embedding_column(column, 16) for column in hashed]
    with tf.Graph().as_default(), v1.Session() as session:
        examples = v1.placeholder(tf.string, [None], "examples")
        parsed = tf.io.parse_example(examples, tf.feature_column.make_parse_example_spec(columns))
        tower = v1.feature_column.input_layer(parsed, columns)
        tower = tf.nn.relu(tower @ v1.get_variable("hidden", [tower.shape[1], 64]))
        outputs = {"click": tf.sigmoid(tower @ v1.get_variable("logit", [64, 1]))}
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(folder / "model"), {"examples": examples}, outputs)

    def serialized(missing: float) -> dict[str, str]:
        example = tf.train.Example()
        for name in names:
            tags = random.zipf(1.3, random.integers(1, 6) * (random.random() >= missing))
            example.features.feature[name].bytes_list.value.extend(b"tag%d" % t for t in tags)
        return {"b64": base64.b64encode(example.SerializeToString()).decode()}

    return Example(
        list(outputs),
        lambda batch, missing: {"examples": np.array([serialized(missing) for _ in range(batch)])},
    )
