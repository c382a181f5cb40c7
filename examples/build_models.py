"""Builds example models, with random weights, using the installed TensorFlow.

    python examples/build_models.py [NAME ...] [-o build/examples]

Each gets a folder with `model/` (a SavedModel), `model.pb` (a frozen graph) or `model.onnx`, and
`requests.json` (TensorFlow Serving REST bodies) and `about.json`.
A folder that is already there is kept.
"""

import argparse
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import tensorflow as tf
from models import columns, onnx_dlrm, ranking, sequences, towers
from models.example import v1

BUILDERS = {
    builder.__name__: builder
    for builder in (
        *(columns.wide_deep, columns.keras_hashing, columns.feature_space, columns.tagged_examples),
        *(sequences.bigru, sequences.bilstm, sequences.transformer, sequences.next_item),
        *(ranking.repeated_user, ranking.tiled_user),
        *(towers.multi_tower, towers.retrieval, onnx_dlrm.onnx_dlrm),
    )
}
# Batch size and share missing: one row, a typical batch, an awkward one, and an empty-handed one.
REQUESTS = ((1, 0.0), (128, 0.05), (7, 0.5), (3, 1.0))


def build(name: str, folder: Path, seed: int = 0) -> None:
    keras.utils.set_random_seed(seed)
    example = BUILDERS[name](folder, np.random.default_rng(seed))
    named: dict[str, Any] = {"signature_name": example.signature} if example.signature else {}
    requests = [
        named | {"inputs": {key: value.tolist() for key, value in example.draw(*request).items()}}
        for request in REQUESTS
    ]
    about = {
        "exporter": f"TensorFlow {tf.__version__}, Keras {keras.__version__}",
        "description": BUILDERS[name].__doc__,
        "signature": example.signature,
        "outputs": example.outputs,
        **example.about,
    }
    (folder / "requests.json").write_text(json.dumps(requests))
    (folder / "about.json").write_text(json.dumps(about, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BUILDERS)}")
    parser.add_argument("-o", "--out", type=Path, default=Path("build/examples"))
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other weights")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BUILDERS.keys():
        parser.error(f"no example is called {unknown.pop()!r}; choose from {', '.join(BUILDERS)}")
    v1.logging.set_verbosity(v1.logging.ERROR)
    warnings.simplefilter("ignore", UserWarning)  # Deprecations inside TensorFlow and Keras.
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or BUILDERS:
        if not (folder := arguments.out / name).exists():
            with tempfile.TemporaryDirectory(dir=arguments.out) as scratch:
                (unfinished := Path(scratch, name)).mkdir()
                build(name, unfinished, arguments.seed)
                unfinished.rename(folder)
        print(folder)


if __name__ == "__main__":
    main()
