"""A case is a folder with a model, `requests.json` and `about.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel

from opweld import Config
from opweld.backend import Source
from opweld.passes import Format

RESULT = "result.json"
BATCHES = (1, 128)
RUNS = 5
XLA, ONNX, SLIM = "XLA", "ONNX Runtime", "onnxslim"
# By model format. The first target is the one with opweld's kernels.
PEERS = {"tensorflow": (XLA, ONNX), "onnx": (SLIM,)}
TARGETS = {"tensorflow": ("native", "portable"), "onnx": ("onnxruntime", "portable")}
CONCURRENT_BATCH, THREADED_BATCH = 128, 512


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def about(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "about.json").read_bytes()))

    @property
    def requests(self) -> Path:
        return self.folder / "requests.json"

    @property
    def source(self) -> Source:
        return model_in(self.folder)

    def config(self, **settings: Any) -> Config:
        frozen = self.source.kind == "frozen_graph"
        outputs = self.about.get("outputs") if frozen else None
        return Config(outputs=outputs, tags=self.about.get("tags"), **settings)


def model_in(folder: Path) -> Source:
    if (folder / "model.pb").exists():
        return Source("frozen_graph", folder / "model.pb")
    if (folder / "model.onnx").exists():
        return Source("onnx", folder / "model.onnx")
    return Source("saved_model", folder / "model")


def find_cases(path: Path) -> list[Case]:
    folders = [path, *sorted(path.iterdir())]
    return [Case(f.resolve()) for f in folders if (f / "requests.json").exists()]


class Result(BaseModel):
    """Speed-ups over the original in its stock runtime, by contender."""

    format: Format = "tensorflow"
    stock_us: list[float] = []
    # For each batch size, one figure a run.
    runs: dict[str, list[list[float]]] = {}
    two_clients: dict[str, float] = {}
    default_threads: dict[str, float] = {}
    failures: dict[str, str] = {}

    @property
    def speedups(self) -> dict[str, list[float]]:
        """The median at each batch size, of the contenders that never failed."""
        kept = {name: runs for name, runs in self.runs.items() if name not in self.failures}
        return {name: list(map(median, runs)) for name, runs in kept.items()}

    @classmethod
    def read(cls, work: Path) -> "Result":
        path = work / RESULT
        return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()

    def write(self, work: Path) -> None:
        (work / RESULT).write_text(self.model_dump_json(indent=2), "utf-8")
