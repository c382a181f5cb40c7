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
    ONNX,
    PEERS,
    RUNS,
    SLIM,
    TARGETS,
    THREADED_BATCH,
    XLA,
    Case,
    Result,
    model_in,
)
from benchmarks.speed.converted import Converted
from opweld.backend import Arrays, RejectedError, Runtime, Source, backend_for
from opweld.errors import OpweldError
from opweld.measure.compare import compare
from opweld.measure.requests import decode_bodies, read_bodies
from opweld.measure.timing import Race, alternate, latency
from opweld.measure.workload import batch_axes, resize, typical_request
from opweld.tf.io.loading import read_export
from opweld.tf.io.signatures import read_signatures
from opweld.tf.runtime import SessionRuntime, session_config

_STOCK = "stock"
_SECONDS, _FEWEST_ROUNDS = 0.1, 5
_CLIENT_SECONDS = 0.02

Call = Callable[[], object]


class Contest:
    """The original in its stock runtime, and every contender that gives its outputs."""

    def __init__(self, case: Case, work: Path, threads: int) -> None:
        self.result = Result.read(work)
        self._case, self._work, self._config = case, work, case.config(threads=threads)
        self._backend = backend_for(case.source)
        # Loading a TensorFlow model for rewriting would size the thread pools before any Session.
        signatures = (
            self._backend.load(case.source, self._config, work).signatures
            if case.source.format == "onnx"
            else read_signatures(read_export(case.source, self._config).meta)
        )
        self._requests = decode_bodies(read_bodies(case.requests), signatures)
        self._request = typical_request(self._requests)
        self._signature = signatures[self._request.signature]
        self._runtimes = {_STOCK: self._backend.serve(case.source, self._config)}

    def enter(self, name: str) -> None:
        if name not in self.result.failures:
            with self._may_fail(name):
                self._runtimes[name] = self._load(name)

    def calls(self, batch: int) -> dict[str, Call]:
        signature, feeds = self._request.signature, self._feeds(batch)
        want = self._runtimes[_STOCK].run(signature, feeds)
        calls = {_STOCK: self._runtimes[_STOCK].caller(signature, feeds)}
        for name in list(self._runtimes)[1:]:
            with self._may_fail(name):
                self._require_equal(want, self._runtimes[name].run(signature, feeds))
                calls[name] = self._runtimes[name].caller(signature, feeds)
        return calls

    def _feeds(self, batch: int) -> Arrays:
        about, feeds = self._case.about, self._request.feeds
        if given := about.get("request_of_batch"):
            return self._requests[given[min(given, key=lambda size: abs(int(size) - batch))]].feeds
        rows = {k: v for k, v in feeds.items() if k not in about.get("per_request_inputs", ())}
        return resize(feeds, next(batch_axes(rows, self._signature)), batch)

    def _load(self, name: str) -> Runtime:
        peer = self._work / "peer.onnx"
        if name == SLIM:
            return self._backend.serve(Source("onnx", peer), self._config)
        if name == ONNX:
            return Converted(peer, self._config.threads, self._signature)
        if name == XLA:
            settings = session_config(self._config.threads)
            optimizer = settings.graph_options.optimizer_options
            optimizer.global_jit_level, optimizer.cpu_global_jit = optimizer.ON_1, True
            return SessionRuntime(read_export(self._case.source, self._config), settings)
        return self._backend.serve(model_in(self._work / name), self._config)

    def _require_equal(self, want: Arrays, got: Arrays) -> None:
        # Near ties may swap in a top-k, so its scores stand for its ids.
        for key in want.keys() - self._case.about.get("ranked", {}).keys():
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


def _runs(contests: list[dict[str, Call]]) -> list[list[dict[str, Race]]]:
    """The runs of each contest. They take turns, so that a disturbance spoils only one of each."""
    runs = [[_races(calls) for calls in contests] for _ in range(RUNS)]
    return [list(own) for own in zip(*runs, strict=True)]


def _speedups(runs: list[dict[str, Race]]) -> dict[str, list[float]]:
    return {name: [run[name].speedup for run in runs] for name in runs[0]}


def _one_thread(contest: Contest) -> None:
    contests = [contest.calls(batch) for batch in BATCHES]
    for calls, runs in zip(contests, _runs(contests), strict=True):
        stock = [burst for run in runs for race in run.values() for burst in race.baseline]
        contest.result.stock_us.append(latency(stock or alternate([calls[_STOCK]], 0)[0]).p50_us)
        for name, speedups in _speedups(runs).items():
            contest.result.runs.setdefault(name, []).append(speedups)


def main(case: Case, work: Path, threads: int) -> None:
    contest = Contest(case, work, threads)
    result = contest.result
    for name in (*TARGETS[result.format], *(PEERS[result.format] if threads else ())):
        contest.enter(name)
    if threads:
        _one_thread(contest)
        ours = (_STOCK, *TARGETS[result.format])
        calls = contest.calls(CONCURRENT_BATCH)
        result.two_clients = _two_clients({n: call for n, call in calls.items() if n in ours})
    else:
        calls = contest.calls(THREADED_BATCH)
        result.default_threads = {n: median(s) for n, s in _speedups(_runs([calls])[0]).items()}
    result.write(work)


if __name__ == "__main__":
    main(Case(Path(sys.argv[1])), Path(sys.argv[2]), int(sys.argv[3]))
