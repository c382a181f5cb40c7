"""Measurements that need TensorFlow, each in a fresh process. Prints one figure.

python -m benchmarks.scale.probes {memory,speedup} CASE RESULT
python -m benchmarks.scale.probes against CASE RESULT RIVAL
python -m benchmarks.scale.probes passes CASE TARGET
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.speed.cases import model_in
from opweld import Config
from opweld.catalogue import CATALOGUE
from opweld.measure.requests import decode_bodies, read_bodies
from opweld.measure.timing import Race, alternate
from opweld.measure.workload import batch_axes, resize, typical_request
from opweld.pipeline.plan import make_plan
from opweld.tf import backend
from opweld.tf.graph import opdefs
from opweld.tf.io.loading import read_export
from opweld.tf.io.signatures import read_signatures

_REQUESTS, _RACE_SECONDS = 100, 3


def _call(case: Path, folder: Path, batch: int = 1) -> Callable[[], object]:
    """Loads the model in `folder`, and prepares a request."""
    source = model_in(folder)
    signatures = read_signatures(read_export(source, Config()).meta)
    request = typical_request(decode_bodies(read_bodies(case / "requests.json"), signatures))
    axes = next(batch_axes(request.feeds, signatures[request.signature]))
    runtime = backend.serve(source, Config())
    # A prepared call does not keep its session open.
    call = runtime.caller(request.signature, resize(request.feeds, axes, batch))
    return lambda: (runtime, call())


def memory(case: Path, result: str) -> float:
    """The resident bytes of a process that serves the model."""
    call = _call(case, Path(result))
    for _ in range(_REQUESTS):
        call()
    return psutil.Process().memory_info().rss


def speedup(case: Path, result: str) -> float:
    calls = [_call(case, folder) for folder in (case, Path(result))]
    return Race(*alternate(calls, _RACE_SECONDS)).speedup


def against(case: Path, result: str, rival: str) -> str:
    """A result's speed over that of another."""
    speeds = []
    for batch in (1, 128):
        calls = [_call(case, Path(folder), batch) for folder in (rival, result)]
        speeds.append(f"{Race(*alternate(calls, _RACE_SECONDS)).speedup:.2f}x at batch {batch}")
    return f"{' and '.join(speeds)} against float32"


def passes(case: Path, target: str) -> float:
    """The processor seconds of the default passes."""
    config = Config.model_validate({"target": target})
    for op in ("OpweldSoftmax", "KPSoftmax"):
        opdefs.definition(op)
    with tempfile.TemporaryDirectory() as scratch:
        model = backend.load(model_in(case), config, Path(scratch))
        start = time.process_time()
        for name in make_plan(config, "tensorflow").steps:
            CATALOGUE[name].apply(model, config.target)
        return time.process_time() - start


if __name__ == "__main__":
    probes: list[Callable[..., object]] = [memory, speedup, against, passes]
    probe = {probe.__name__: probe for probe in probes}[sys.argv[1]]
    print(probe(Path(sys.argv[2]), *sys.argv[3:]))
