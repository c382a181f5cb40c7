"""Extracts, matches and replaces blocks in the models that `tests.support.graphs` builds."""

import tempfile
from pathlib import Path

import tensorflow as tf

from opweld.catalogue import CATALOGUE
from opweld.config import Config
from opweld.recipes import Selection
from opweld.tf import backend
from opweld.tf.recipes.commands import extract_pattern, match_pattern, read_pattern, write_recipe
from tests.support.graphs import Rewritten, tf1


def _new_folder(near):
    return Path(tempfile.mkdtemp(dir=near))


class Block:
    """A pattern, cut from `source`. Seeds and barriers are names with spaces between them."""

    def __init__(self, source, seeds, barriers="", ops="", function=None, folder=None):
        selection = Selection(
            seeds=seeds.split(),
            barriers=barriers.split(),
            barrier_ops=ops.split(),
            function=function,
        )
        self.path = _new_folder(folder or source.path.parent) / "pattern.yaml"
        self.summary = extract_pattern(source.path, selection, self.path)
        self.inputs = {port.name: port.source for port in self.summary.inputs}

    def match(self, source):
        return match_pattern(source.path, self.path)

    def results_in(self, source):
        return sorted(name for copy in self.match(source).copies for name in copy.results)

    def recipe(self, op_libraries=(), **replacement):
        path = _new_folder(self.path.parent) / "recipe.yaml"
        write_recipe(read_pattern(self.path), replacement, path, op_libraries)
        return path

    def as_graph(self):
        """A recipe that replaces the block with itself."""
        return self.recipe(graph=read_pattern(self.path).model_dump(include={"nodes", "results"}))


def apply(source, *recipes, target="native", op_libraries=()):
    config, scratch = Config(target=target), _new_folder(recipes[0].parent)
    model = backend.load(source, config, scratch, op_libraries)
    CATALOGUE["canonicalize"].apply(model, recipes=recipes)
    context = CATALOGUE["recipes"].apply(model, target, recipes=recipes)
    result = Rewritten(source, model, {"recipes": context}, config, scratch)
    result.replaced = context.rewrites.total()
    return result


def layer_norm(x, name, gamma, beta):
    """As Keras 2 spells it."""
    with tf.name_scope(name):
        axes = [x.shape.rank - 1]
        mean = tf.reduce_mean(x, axes, keepdims=True)
        deviations = tf.math.squared_difference(x, tf.stop_gradient(mean))
        variance = tf.reduce_mean(deviations, axes, keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-12)


def looped(step, x, frames):
    """Three steps, in a TensorFlow 1 frame or in a `While` op."""
    if frames:
        tf1.disable_control_flow_v2()
    try:
        return tf1.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, step(h)), [0, x])[1]
    finally:
        tf1.enable_control_flow_v2()


def leaky(x, name, rate=0.1):
    return tf.maximum(x, x * rate, name)
