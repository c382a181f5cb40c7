"""Starts the process that models run in, and survives its crashes."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, cast

from opweld.backend import Arrays, OpProfile, Sample, Source
from opweld.config import Config
from opweld.measure.timing import Bursts
from opweld.passes import Format

# A model's outputs, or its reason for refusing the request.
Outcome = Arrays | str


class RunError(Exception):
    """A model did not load, crashed the runtime, or ran out of time."""


class OutOfTimeError(RunError):
    pass


class _Process:
    # Not multiprocessing's spawn, which would run the user's script again.
    def __init__(self, model_format: Format, log: Path) -> None:
        their_commands, self._commands = Pipe(duplex=False)
        self._answers, their_answers = Pipe(duplex=False)
        self._log = log
        with their_commands, their_answers, log.open("wb") as output:
            self._child = _spawn(model_format, their_commands, their_answers, output)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def call(self, method: str, arguments: tuple[Any, ...], timeout: float | None) -> Any:
        try:
            self._commands.send((method, arguments))
            if not self._answers.poll(timeout):
                self.stop()
                raise OutOfTimeError("it ran out of time")
            result, failure = self._answers.recv()
        except (EOFError, OSError):
            raise RunError(self._cause_of_death()) from None
        if failure is not None:
            raise RunError(failure)
        return result

    def stop(self) -> None:
        with self._child:
            self._child.kill()
        self._commands.close()
        self._answers.close()

    def _cause_of_death(self) -> str:
        code = self._child.wait()
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        if code == -signal.SIGKILL:
            how += "; it may have run out of memory"
        lines = self._log.read_bytes()[-4096:].decode(errors="replace").strip().splitlines()
        return f"the runtime crashed ({how})" + (f": {lines[-1]}" if lines else "")


def _spawn(
    model_format: Format, commands: Connection, answers: Connection, output: Any
) -> "subprocess.Popen[bytes]":
    fds = [commands.fileno(), answers.fileno()]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "opweld.measure.host", model_format, *map(str, fds)],
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        pass_fds=fds,
        env={"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )


class Runner:
    """Runs saved models, loading them as needed. At most `capacity` stay loaded."""

    def __init__(
        self,
        model_format: Format,
        config: Config,
        scratch: Path,
        op_libraries: Sequence[Path] = (),
        capacity: int = 3,
    ) -> None:
        self._format, self._log = model_format, scratch / "runtime.log"
        self.config, self._op_libraries = config, op_libraries
        self._capacity = capacity
        self._deadline = math.inf
        # For each timing, the CPU time that it got over the time that it took.
        self.cpu_shares: list[float] = []
        # Least recently used first.
        self._loaded: list[Source] = []
        self._process = _Process(model_format, self._log)

    def run_fresh(self, source: Source, samples: Sequence[Sample]) -> list[Outcome]:
        """Runs the samples on a newly loaded copy, whose state no earlier request has touched."""
        self.unload(source)
        return self.run(source, samples)

    def run(self, source: Source, samples: Sequence[Sample]) -> list[Outcome]:
        self.load(source)
        return [self._call("run", source, sample.signature, sample.feeds) for sample in samples]

    def time(self, sources: Sequence[Source], sample: Sample, seconds: float) -> list[Bursts]:
        for source in sorted(sources, key=lambda source: source not in self._loaded):
            self.load(source)
        arguments = sample.signature, sample.feeds, seconds, self.config.clients
        bursts, share = self._call("time", sources, *arguments)
        self.cpu_shares.append(share)
        return cast(list[Bursts], bursts)

    def profile(self, source: Source, sample: Sample) -> list[OpProfile]:
        self.load(source)
        return cast(list[OpProfile], self._call("profile", source, sample.signature, sample.feeds))

    def footprint(self, source: Source, sample: Sample) -> tuple[int, float, float]:
        """Loads the model anew, for its memory, its load time and its first request's time."""
        self.unload(source)
        self._make_room()
        arguments = self.config, self._op_libraries, sample.signature, sample.feeds
        measured = self._call("footprint", source, *arguments)
        self._loaded.append(source)
        return cast(tuple[int, float, float], measured)

    def load(self, source: Source, config: Config | None = None) -> None:
        if source in self._loaded:
            self._loaded.remove(source)
        else:
            self._make_room()
            self._call("load", source, config or self.config, self._op_libraries)
        self._loaded.append(source)

    def _make_room(self) -> None:
        while len(self._loaded) >= self._capacity:
            self.unload(self._loaded[0])

    def unload(self, source: Source) -> None:
        if source in self._loaded:
            self._loaded.remove(source)
            with suppress(RunError):
                self._call("unload", source)

    def restart(self) -> None:
        """Gives back all memory, which unloading alone may not."""
        self._process.stop()
        self._loaded.clear()
        self._process = _Process(self._format, self._log)

    def use_threads(self, threads: int) -> None:
        """Takes a new process, since a runtime sizes its thread pools once."""
        if threads != self.config.threads:
            self.config = self.config.model_copy(update={"threads": threads})
            self.restart()

    def close(self) -> None:
        self._process.stop()

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        outer = self._deadline
        self._deadline = min(outer, time.monotonic() + seconds)
        try:
            yield
        finally:
            self._deadline = outer

    def _call(self, method: str, *arguments: Any) -> Any:
        left = max(self._deadline - time.monotonic(), 0)
        try:
            return self._process.call(method, arguments, None if math.isinf(left) else left)
        except RunError:
            if not self._process.alive:
                self.restart()
            raise
