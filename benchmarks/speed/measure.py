"""Times one prepared case: `python -m benchmarks.speed.measure CASE WORK THREADS`.

TensorFlow sizes its thread pools once a process, so each thread setting gets its own.
"""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.speed.cases import (
    BATCHES,
    CONCURRENT_BATCH,
    CONTENDERS,
    ONNX,
    TARGETS,
    THREADED_BATCH,
    XLA,
    Case,
    Result,
    model_in,
)
from benchmarks.speed.converted import Converted
from opweld.backend import Arrays, RejectedError, Runtime
from opweld.errors import OpweldError
from opweld.measure.compare import compare
from opweld.measure.requests import decode_bodies, read_bodies
from opweld.measure.timing import Race, alternate, latency
from opweld.measure.workload import batch_axes, resize, typical_request
from opweld.tf import backend
from opweld.tf.io.loading import read_export
from opweld.tf.io.signatures import read_signatures
from opweld.tf.runtime import SessionRuntime, session_config

_STOCK = "stock"
_SECONDS, _FEWEST_ROUNDS = 0.6, 25
_CLIENT_SECONDS = 0.02

Call = Callable[[], object]


class Contest:
    """Stock TensorFlow, and every contender that gives its outputs."""

    def __init__(self, case: Case, work: Path, threads: int) -> None:
        self.result = Result.read(work)
        self._case, self._work, self._config = case, work, case.config(threads=threads)
        signatures = read_signatures(read_export(case.source, self._config).meta)
        self._request = typical_request(decode_bodies(read_bodies(case.requests), signatures))
        self._signature = signatures[self._request.signature]
        self._axes = next(batch_axes(self._request.feeds, self._signature))
        self._runtimes: dict[str, Runtime] = {_STOCK: backend.serve(case.source, self._config)}

    def enter(self, name: str) -> None:
        if name not in self.result.failures:
            with self._may_fail(name):
                self._runtimes[name] = self._load(name)

    def calls(self, batch: int, names: tuple[str, ...] = CONTENDERS) -> dict[str, Call]:
        signature, feeds = self._request.signature, resize(self._request.feeds, self._axes, batch)
        want = self._runtimes[_STOCK].run(signature, feeds)
        calls = {_STOCK: self._runtimes[_STOCK].caller(signature, feeds)}
        for name in [name for name in names if name in self._runtimes]:
            with self._may_fail(name):
                self._require_equal(want, self._runtimes[name].run(signature, feeds))
                calls[name] = self._runtimes[name].caller(signature, feeds)
        return calls

    def _load(self, name: str) -> Runtime:
        if name == ONNX:
            return Converted(self._work / "model.onnx", self._config.threads, self._signature)
        if name == XLA:
            settings = session_config(self._config.threads)
            optimizer = settings.graph_options.optimizer_options
            optimizer.global_jit_level, optimizer.cpu_global_jit = optimizer.ON_1, True
            return SessionRuntime(read_export(self._case.source, self._config), settings)
        return backend.serve(model_in(self._work / name), self._config)

    def _require_equal(self, want: Arrays, got: Arrays) -> None:
        for key in want:
            if key not in got:
                raise RejectedError(f"output {key} is missing")
            if problem := compare(
                want[key], got[key], self._config.rtol, self._config.atol
            ).problem:
                raise RejectedError(f"output {key} {problem}")

    @contextmanager
    def _may_fail(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OpweldError, RejectedError) as error:
            self.result.failures[name] = str(error).replace(f"{self._work}/", "")
            self._runtimes.pop(name, None)


def _races(calls: Mapping[str, Call]) -> dict[str, Race]:
    """In pairs, so that no contender depends on what another left in the caches."""
    contenders = [name for name in calls if name != _STOCK]
    return {
        name: Race(*alternate([calls[_STOCK], calls[name]], _SECONDS, _FEWEST_ROUNDS))
        for name in contenders
    }


def _seconds_per_request(call: Call, clients: ThreadPoolExecutor) -> Callable[[], float]:
    def client() -> float:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < _CLIENT_SECONDS:
            call()
            count += 1
        return count / elapsed

    return lambda: 1 / sum(done.result() for done in [clients.submit(client) for _ in range(2)])


def _two_clients(calls: Mapping[str, Call], rounds: int = 15) -> dict[str, float]:
    with ThreadPoolExecutor(2) as clients:
        bursts = {name: _seconds_per_request(call, clients) for name, call in calls.items()}
        times = [{name: burst() for name, burst in bursts.items()} for _ in range(rounds)]
    return {
        name: median(row[_STOCK] / row[name] for row in times) for name in calls if name != _STOCK
    }


def main(case: Case, work: Path, threads: int) -> None:
    contest = Contest(case, work, threads)
    result = contest.result
    for name in CONTENDERS if threads else TARGETS:
        contest.enter(name)
    if threads:
        for batch in BATCHES:
            calls = contest.calls(batch)
            races = _races(calls)
            stock = [burst for race in races.values() for burst in race.baseline]
            result.stock_us.append(latency(stock or alternate([calls[_STOCK]], 0)[0]).p50_us)
            for name, race in races.items():
                result.speedups.setdefault(name, []).append(race.speedup)
        result.two_clients = _two_clients(contest.calls(CONCURRENT_BATCH, TARGETS))
    else:
        races = _races(contest.calls(THREADED_BATCH))
        result.default_threads = {name: race.speedup for name, race in races.items()}
    result.write(work)


if __name__ == "__main__":
    main(Case(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))
