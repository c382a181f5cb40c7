"""Builds small TensorFlow models, rewrites them, and holds the result to the original.

def build():
    x = placeholder("x", [None, 3])
    return {"y": x * 1.0}

result = rewrite(export(build, tmp_path), "canonicalize")
assert not result.ops["Mul"]
result.assert_same({"x": floats(4, 3)})
"""

import tempfile
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf

from opweld.backend import RejectedError, Source
from opweld.catalogue import CATALOGUE
from opweld.config import Config
from opweld.measure.compare import compare
from opweld.tf import backend

TARGETS = ("native", "portable", "kunpeng")
tf1 = tf.compat.v1
tf1.logging.set_verbosity(tf1.logging.ERROR)


def placeholder(name, shape, dtype=tf.float32):
    return tf1.placeholder(dtype, shape, name)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def strings(values):
    encode = np.vectorize(lambda v: v.encode() if isinstance(v, str) else v, otypes=[object])
    return encode(np.array(values, object))


def export(build, folder, frozen=False):
    """Saves the graph that `build` makes. Its placeholders are the inputs; it returns the outputs.

    Each call writes a new subfolder of `folder`. A frozen graph keeps every output under its key.
    """
    folder = Path(tempfile.mkdtemp(dir=folder))
    with tf.Graph().as_default() as graph, tf1.Session() as session:
        tf1.set_random_seed(0)
        outputs = build()
        inputs = {
            op.name: op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"
        }
        session.run(tf1.global_variables_initializer())
        initializer = tf1.tables_initializer()
        if not frozen:
            tf1.saved_model.simple_save(
                session, str(folder / "model"), inputs, outputs, initializer
            )
            return Source("saved_model", folder / "model")
        names = [tf.identity(tensor, key).op.name for key, tensor in outputs.items()]
        graph_def = tf1.graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), [*names, initializer.name]
        )
    (folder / "model.pb").write_bytes(graph_def.SerializeToString())
    return Source("frozen_graph", folder / "model.pb")


def export_function(function, specs, folder, *tracked):
    """Saves a TensorFlow 2 function that returns a dict. `tracked` are its variables and tables."""
    folder = Path(tempfile.mkdtemp(dir=folder)) / "model"
    module = tf.Module()
    module.tracked = list(tracked)
    module.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return Source("saved_model", folder)


def rewrite(source, *passes, target="native", scratch=None, **config):
    """Runs the named passes, after those they need. A pass may be `(name, options)`."""
    config = Config(target=target, **config)
    scratch = Path(tempfile.mkdtemp(dir=scratch or source.path.parent))
    model = backend.load(source, config, scratch)
    named = dict(entry if isinstance(entry, tuple) else (entry, {}) for entry in passes)
    needed = {need for name in named for need in CATALOGUE[name].needs}
    contexts = {
        name: entry.apply(model, target, named.get(name))
        for name, entry in CATALOGUE.items()
        if name in named or name in needed
    }
    return Rewritten(source, model, contexts, config, scratch)


class Rewritten:
    def __init__(self, source, model, contexts, config, scratch):
        self.source, self.model, self.contexts = source, model, contexts
        self._config, self._scratch = config, scratch

    @property
    def ops(self):
        return Counter(self.model.op_counts())

    @property
    def misses(self):
        """Every reason for a near miss, as one text."""
        return "\n".join(m.reason for context in self.contexts.values() for m in context.misses)

    @cached_property
    def saved(self):
        return self.model.save(self._scratch / "out")

    @cached_property
    def runtimes(self):
        return [backend.serve(source, self._config) for source in (self.source, self.saved)]

    def assert_same(self, *requests, signature="serving_default"):
        """Both models answer each request, and alike. Returns the last answer."""
        for request in requests:
            want, got = (r.run(signature, self._feeds(signature, request)) for r in self.runtimes)
            assert want.keys() == got.keys()
            for key in want:
                problem = compare(want[key], got[key], self._config.rtol, self._config.atol).problem
                assert problem is None, f"{key} {problem}"
        return got

    def assert_both_reject(self, *requests, signature="serving_default"):
        for request in requests:
            for runtime, which in zip(self.runtimes, ["original", "result"], strict=True):
                try:
                    runtime.run(signature, self._feeds(signature, request))
                except RejectedError:
                    continue
                raise AssertionError(f"the {which} accepted {request}")

    def _feeds(self, signature, request):
        """Typed arrays for the inputs that the signature has; lists and `str` will do."""
        given = {key.removesuffix(":0"): value for key, value in request.items()}
        return {
            key: strings(given[name])
            if spec.dtype == "string"
            else np.asarray(given[name], spec.dtype)
            for key, spec in self.model.signatures[signature].inputs.items()
            if (name := key.removesuffix(":0")) in given
        }
