"""Serves a saved model with ONNX Runtime on the CPU, its own optimizations on."""

import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime

from opweld.backend import Arrays, OpProfile, RejectedError
from opweld.errors import ModelError
from opweld.onnx.io.signature import from_runtime, to_runtime

_FATAL_ONLY = 4


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # Idle threads that spin would take time from the model that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(model: str | bytes, options: Any) -> Any:
    try:
        return onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise ModelError(f"ONNX Runtime cannot load the model: {error}") from None


class OnnxRuntime:
    def __init__(self, path: Path, threads: int) -> None:
        self._path = str(path)
        self._threads = threads
        self._session = open_session(self._path, session_options(threads))
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._sequences = {i.name for i in self._session.get_inputs() if "seq(" in i.type}

    def run(self, signature: str, feeds: Arrays) -> Arrays:
        try:
            results = self.caller(signature, feeds)()
        except Exception as error:
            raise RejectedError(str(error)) from None
        arrays: Arrays = {}
        for name, result in zip(self._outputs, results, strict=True):
            arrays |= from_runtime(name, result)
        return arrays

    def caller(self, signature: str, feeds: Arrays) -> Callable[[], Any]:
        return functools.partial(self._session.run, self._outputs, self._convert(feeds))

    def profile(self, signature: str, feeds: Arrays) -> list[OpProfile]:
        with tempfile.TemporaryDirectory() as folder:
            options = session_options(self._threads)
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder, "profile"))
            session = open_session(self._path, options)
            for _ in range(2):
                session.run(None, self._convert(feeds))
            trace = Path(session.end_profiling()).read_text(encoding="utf-8", errors="replace")
        return _second_run(json.loads(trace, strict=False))

    def close(self) -> None:
        self._session = None

    def _convert(self, feeds: Arrays) -> dict[str, Any]:
        return {name: to_runtime(array, name in self._sequences) for name, array in feeds.items()}


def _second_run(events: list[dict[str, Any]]) -> list[OpProfile]:
    """The kernels after the first run, which also allocates and packs weights."""
    first = next(index for index, event in enumerate(events) if event["name"] == "model_run")
    durations = defaultdict(list)
    for event in events[first:]:
        if event["name"].endswith("_kernel_time"):
            durations[event["args"]["op_name"]].append(event["dur"])
    return [OpProfile(op, len(times), float(sum(times))) for op, times in durations.items()]
