"""Small ONNX models from ONNX's text syntax, and a check of a rewrite against ONNX Runtime."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from opweld.backend import Source
from opweld.catalogue import CATALOGUE
from opweld.config import Config
from opweld.kernels.build import build
from opweld.onnx import backend


def parse(text, opset=18, ir_version=10):
    imports = f'["": {opset}, "ai.onnx.ml": 3, "local": 1, "a": 1, "b": 1]'
    function_header = f'<domain: "local", opset_import: {imports}>'
    header = f"<ir_version: {ir_version}, opset_import: {imports}>"
    return onnx.parser.parse_model(header + text.replace("function ", function_header))


def write(proto, folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(proto, folder / "model.onnx", **options)
    return folder / "model.onnx"


def load_path(path, **settings):
    return backend.load(Source("onnx", path), Config(**settings), path.parent)


def load(proto):
    with tempfile.TemporaryDirectory() as folder:
        return load_path(write(proto, Path(folder)))


def rewritten(proto, name="canonicalize", **options):
    """The saved result of a pass, which has met the full check, and its ops."""
    model = load(proto)
    CATALOGUE[name].apply(model, options=options)
    with tempfile.TemporaryDirectory() as folder:
        return onnx.load(model.save(Path(folder)).path), Counter(model.op_counts())


def session(model):
    """With the runtime's own rewrites off, so that they hide none of ours."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        model if isinstance(model, Path) else model.SerializeToString(), options
    )


def draw_feeds(proto, sizes, seed=0):
    random = np.random.default_rng(seed)
    defaults = {tensor.name for tensor in proto.graph.initializer}
    feeds = {}
    for info in proto.graph.input:
        kind = info.type.tensor_type
        shape = [
            sizes.get(dim.dim_param, 2) if not dim.dim_value else dim.dim_value
            for dim in kind.shape.dim
        ]
        values = random.normal(size=shape) * 3
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if info.name not in defaults:
            feeds[info.name] = np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)
    return feeds


def assert_same(original, result, requests=None):
    assert list(result.graph.input) == list(original.graph.input)
    assert list(result.graph.output) == list(original.graph.output)
    if requests is None:
        sizes = [{"N": 1, "M": 1}, {"N": 3, "M": 5}, {"N": 2, "M": 2}, {"N": 4, "M": 1}]
        requests = [draw_feeds(original, size, seed) for seed, size in enumerate(sizes)]
    before, after = session(original), session(result)
    for feeds in requests:
        for got, want in zip(after.run(None, feeds), before.run(None, feeds), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def ops_after(text, name="canonicalize", requests=None, **versions):
    """The ops that a pass leaves, once the outputs have been shown to be the same."""
    original = parse(text, **versions)
    result, ops = rewritten(original, name)
    assert_same(original, result, requests)
    return ops


def with_weights(proto, seed=0, **shapes):
    """Adds random float32 initializers. An array stands for itself."""
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        if not isinstance(shape, np.ndarray):
            shape = (random.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(shape, name))
    return proto


def served(model, threads=1):
    """As a server loads it: with the runtime's own rewrites, and our library if it needs that."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if any(entry.domain == "ai.opweld" for entry in model.opset_import):
        options.register_custom_ops_library(str(build("onnx")))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def answer(running, feeds):
    """The outputs, or None if the request is refused."""
    try:
        return running.run(None, feeds)
    except Exception:
        return None


class Optimized:
    """A model after clean-up and the named passes."""

    def __init__(self, original, *names, target="native", **settings):
        model = load(original)
        CATALOGUE["canonicalize"].apply(model, target)
        contexts = [CATALOGUE[name].apply(model, target, **settings) for name in names]
        with tempfile.TemporaryDirectory() as folder:
            self.proto = onnx.load(model.save(Path(folder)).path)
        self.original, self.ops = original, Counter(model.op_counts())
        self.rewrites = sum((context.rewrites for context in contexts), Counter())
        self.sites = [site for context in contexts for site in context.sites]
        self.reasons = " ".join(miss.reason for context in contexts for miss in context.misses)
        self.notes = " ".join(note for context in contexts for note in context.notes)

    def agrees_on(self, requests):
        """Both models answer each request alike or refuse it. Returns how many were answered."""
        assert list(self.proto.graph.input) == list(self.original.graph.input)
        assert list(self.proto.graph.output) == list(self.original.graph.output)
        before, after, answered = served(self.original), served(self.proto), 0
        for feeds in requests:
            want, got = answer(before, feeds), answer(after, feeds)
            assert (want is None) == (got is None), feeds
            answered += want is not None
            for wanted, found in zip(want or (), got or (), strict=True):
                np.testing.assert_allclose(
                    found, wanted, 1e-4, 1e-5, err_msg=str(feeds), strict=True
                )
        return answered
