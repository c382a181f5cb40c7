"""A server does not hold requests to the declared shapes, so the original decides what is valid."""

import numpy as np
import pytest
import tensorflow as tf

from opweld.backend import RejectedError
from tests.support import columns
from tests.support.columns import assert_alike, fc, integers, table, words
from tests.support.graphs import export, floats, placeholder

NAMES = "abcd"
SHAPES = [(6,), (6, 1), (6, 3), (6, 1, 1), (6, 3, 1), (6, 1, 3), (1, 6), (2, 3), (1,), (5,), ()]


def gathered(shape, finish=lambda rows: rows):
    ids = [placeholder(name, shape, tf.int64) for name in NAMES]
    return [finish(tf.gather(table(10 + at), each)) for at, each in enumerate(ids)]


def feature_columns(shape, layer, wrap):
    features = {name: placeholder(name, shape, tf.string) for name in NAMES[:2]}
    used = [wrap(fc.categorical_column_with_hash_bucket(name, 9)) for name in features]
    features |= {name: placeholder(name, shape) for name in NAMES[2:]}
    return layer(features, used + [fc.numeric_column(name) for name in NAMES[2:]])


def embedded(column):
    return fc.embedding_column(column, 4)


# Name -> each input's declared shape, and a model of that shape.
MODELS = {
    "concat": ([None], lambda shape: tf.concat(gathered(shape), -1)),
    "stack": ([None], lambda shape: tf.stack(gathered(shape), 1)),
    "fields": ([None, 1], lambda shape: tf.reshape(tf.concat(gathered(shape), 1), [-1, 16])),
    "flattened": (
        [None, 1],
        lambda shape: tf.concat(gathered(shape, lambda rows: tf.reshape(rows, [-1, 4])), 1),
    ),
    "pooled": (
        [None, 1],
        lambda shape: tf.concat(gathered(shape, lambda rows: tf.reduce_mean(rows, 1)), 1),
    ),
    "added": ([None], lambda shape: tf.add_n(gathered(shape))),
    "deep": ([None], lambda shape: feature_columns(shape, fc.input_layer, embedded)),
    "deep matrices": ([None, 1], lambda shape: feature_columns(shape, fc.input_layer, embedded)),
    "indicators": (
        [None],
        lambda shape: feature_columns(shape, fc.input_layer, fc.indicator_column),
    ),
    "wide": ([None], lambda shape: feature_columns(shape, fc.linear_model, lambda column: column)),
}


def is_refused(result, which, request):
    try:
        result.runtimes[which].run("serving_default", result._feeds("serving_default", request))
    except RejectedError:
        return True
    return False


@pytest.mark.parametrize("name", MODELS)
def test_other_shapes_are_treated_as_the_original_treats_them(name, target, tmp_path):
    declared, model = MODELS[name]
    source = export(columns.randomized(lambda: {"y": model(declared)}), tmp_path)
    result = columns.fuse(source, target)
    if target == "kunpeng" and name not in ("deep", "deep matrices", "wide"):
        return columns.assert_lowered(result, target)
    assert sum(context.rewrites["columns fused"] for context in result.contexts.values())
    inputs = result.model.signatures["serving_default"].inputs
    draw = {"string": words, "float32": floats, "int64": lambda *shape: integers(0, 10, *shape)}

    def request(shape, changed):
        shapes = {key: shape if key in changed else (6, *declared[1:]) for key in inputs}
        sized = {key: draw[inputs[key].dtype](36) for key in inputs}
        return {key: np.resize(values, shapes[key]) for key, values in sized.items()}

    for shape in SHAPES:
        for changed in ("a", "d", NAMES):
            given = request(shape, changed)
            # Stock ops and Kunpeng's take the declared shape, unless the original flattens it.
            is_owed = target == "native" or (name == "flattened" and shape in [(6,), (6, 1)])
            # Nor does our op pool along an axis that is not the last of the ids.
            is_owed &= (name, shape, changed) != ("pooled", (6, 1, 3), NAMES)
            if is_owed or not is_refused(result, 1, given):
                assert_alike(result, given)


@pytest.mark.parametrize("function", [columns.lookup, columns.safe_lookup])
def test_the_parts_of_a_sparse_tensor_have_other_ranks(fuse, function):
    def build():
        ids = columns.sparse_input()
        return tf.concat([function(table(), ids, columns.weights_for(ids)), floats(2, 1)], 1)

    result, good = fuse(build), {**columns.sparse_request([[1, 2], [3]]), "w": [1, 2, 3]}
    result.assert_same(good)
    for key in ("x_indices", "x_values"):
        shapes = (np.expand_dims(good[key], axis) for axis in (0, -1))
        result.assert_both_reject(*({**good, key: values} for values in shapes))


def test_ragged_values_gain_an_axis(fuse, target):
    def build():
        splits, values = (placeholder(name, [None], tf.int64) for name in ("splits", "values"))
        return columns.safe_lookup(
            table(), tf.RaggedTensor.from_row_splits(values, splits).to_sparse()
        )

    result = fuse(build)
    result.assert_both_reject({"splits": [0, 1, 4], "values": integers(0, 10, 4, 3)})
    if target == "native":
        result.assert_same({"splits": [0, 1, 4], "values": integers(0, 10, 4, 1)})
