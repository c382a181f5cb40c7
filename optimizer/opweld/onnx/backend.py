"""The ONNX side of `opweld.backend.Backend`."""

from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path

import onnxruntime

from opweld.backend import Source
from opweld.config import Config
from opweld.errors import ConfigError, unknown
from opweld.onnx.io.loading import read_model
from opweld.onnx.io.signature import SIGNATURE
from opweld.onnx.model import OnnxModel
from opweld.onnx.runtime import OnnxRuntime
from opweld.onnx.sampling.sampler import OnnxSampler
from opweld.sources import Limits


def load(
    source: Source,
    config: Config,
    scratch: Path,
    op_libraries: Sequence[Path] = (),
    limits: Limits | None = None,
) -> OnnxModel:
    for name in config.signatures or ():
        if name != SIGNATURE:
            raise ConfigError(unknown("signature", name, [SIGNATURE]))
    model = read_model(source.path, limits or Limits())
    unused = {"tags": config.tags, "outputs": config.outputs, "op libraries": op_libraries}
    model.notes += [
        f"The {setting} given were ignored: they apply to TensorFlow models only."
        for setting, value in unused.items()
        if value
    ]
    return model


def sampler(model: OnnxModel) -> OnnxSampler:
    return OnnxSampler(model)


def serve(source: Source, config: Config, op_libraries: Sequence[Path] = ()) -> OnnxRuntime:
    return OnnxRuntime(source.path, config.threads)


def needed_libraries(op_libraries: Sequence[Path], ops: Collection[str]) -> list[Path]:
    return []


def versions() -> dict[str, str]:
    # ONNX Runtime comes under several distribution names.
    libraries = {name: metadata.version(name) for name in ("onnx", "onnx-ir")}
    return {**libraries, "onnxruntime": onnxruntime.__version__}
