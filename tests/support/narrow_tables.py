"""What narrowing should make of a table, and a small model whose tables differ in importance."""

import json

import numpy as np
import onnx

from opweld.plans.tables import as_int8
from tests.support.onnx_graphs import parse, with_weights


def rounded(table, storage):
    if storage != "int8":
        return table.astype(storage or np.float32).astype(np.float32)
    steps, scales = as_int8(table)
    return steps * scales


def write_model(folder, **tables):
    """An ONNX model that joins a row of each table, and also says where the largest value is."""
    lookups = " ".join(f"{name}_rows = Gather({name}, ids)" for name in tables)
    text = f"""g (int64[n] ids) => (float[n, w] y, int64[n, 1] best) {{ {lookups}
        y = Concat<axis = 1>({", ".join(f"{name}_rows" for name in tables)})
        best = ArgMax<axis = 1>(y) }}"""
    onnx.save(with_weights(parse(text), **tables), folder / "model.onnx")
    return folder / "model.onnx"


def write_ids(folder, ids):
    (folder / "ids.csv").write_text("\n".join(["ids", *map(str, ids)]))
    return folder / "ids.csv"


def write_request(folder, ids):
    (folder / "ids.json").write_text(json.dumps({"inputs": {"ids": list(ids)}}))
    return folder / "ids.json"


def noise(scale, rows=50, width=16):
    return np.random.default_rng([rows, width]).uniform(-scale, scale, (rows, width)).astype("f")
