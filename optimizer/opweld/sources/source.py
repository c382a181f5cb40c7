"""Where a model is, and of what kind."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from opweld.passes import Format


@dataclass(frozen=True)
class Source:
    """A model on disk: a SavedModel's folder, or the one file of a frozen graph or ONNX model."""

    kind: Literal["saved_model", "frozen_graph", "onnx"]
    path: Path
    # A frozen graph cannot state its outputs, so whoever wrote it says which they are.
    outputs: tuple[str, ...] = ()

    @property
    def format(self) -> Format:
        return "onnx" if self.kind == "onnx" else "tensorflow"
