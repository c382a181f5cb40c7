"""An ONNX model, spelled as PyTorch exports it but built without PyTorch."""

from pathlib import Path

import numpy as np
import onnx

from models.example import Example, Random

_BAGS, _ROWS, _WIDTH = 8, 1000, 16
# An `EmbeddingBag` becomes a loop over the rows.
_BAG = """
    size# = Shape(ids#)
    bounds# = Concat<axis = 0>(offsets#, size#)
    ends# = Slice(bounds#, second, far, first)
    rows# = Size(offsets#)
    bag# = Loop(rows#, go) <body = row# (int64 i#, bool c#) => (bool more#, float[16] sum#) {
        more# = Identity(c#)
        begin# = Gather(offsets#, i#)
        end# = Gather(ends#, i#)
        from# = Unsqueeze(begin#, first)
        until# = Unsqueeze(end#, first)
        own# = Slice(ids#, from#, until#, first)
        found# = Gather(table#, own#)
        sum# = ReduceSum<keepdims = 0>(found#, first)
    }>
"""


def onnx_dlrm(folder: Path, random: Random) -> Example:
    """DLRM in ONNX: 13 numbers, 8 bags of ids with offsets, and their pairwise dot products."""
    bags, fields = range(_BAGS), _BAGS + 1
    inputs = ", ".join(f"int64[N{n}] ids{n}, int64[B] offsets{n}" for n in bags)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        dlrm (float[B,13] counts, {inputs}) => (float[B,1] click)
        <int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] far = {{{2**62}}},
         bool go = {{1}}, int64[3] stack = {{0, {fields}, {_WIDTH}}}>
        {{
            bottom = Gemm(counts, bottom_w, bottom_b)
            dense = Relu(bottom)
            {"".join(_BAG.replace("#", str(n)) for n in bags)}
            joined = Concat<axis = 1>(dense, {", ".join(f"bag{n}" for n in bags)})
            stacked = Reshape(joined, stack)
            turned = Transpose<perm = [0, 2, 1]>(stacked)
            dots = MatMul(stacked, turned)
            flat = Flatten(dots)
            features = Concat<axis = 1>(dense, flat)
            top = Gemm(features, top_w, top_b)
            hidden = Relu(top)
            logit = Gemm(hidden, logit_w, logit_b)
            click = Sigmoid(logit)
        }}""")
    shapes = {f"table{n}": (_ROWS, _WIDTH) for n in bags}
    layers = {"bottom": (13, _WIDTH), "top": (_WIDTH + fields**2, 64), "logit": (64, 1)}
    for name, shape in layers.items():
        shapes |= {f"{name}_w": shape, f"{name}_b": shape[1:]}
    for name, shape in shapes.items():
        weights = random.normal(0, 0.1, shape).astype("float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "model.onnx")

    def draw(batch: int, missing: float) -> dict[str, np.ndarray]:
        inputs = {"counts": np.log1p(random.poisson(3, (batch, 13))).round(3)}
        for n in bags:
            sizes = random.integers(1, 6, batch) * (random.random(batch) >= missing)
            inputs[f"ids{n}"] = random.integers(0, _ROWS, sizes.sum())
            inputs[f"offsets{n}"] = np.cumsum(sizes) - sizes
        return inputs

    # Offsets cannot be resized, so the benchmark takes the requests as they are.
    return Example(["click"], draw, signature=None, about={"request_of_batch": {1: 0, 128: 1}})
