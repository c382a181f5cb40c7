"""Optimizes a wide & deep model with 3.5 GB of tables, and prints what that costs.

It needs about 16 GB of memory and 25 GB of disk. Times mean little unless the machine is idle.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.speed.cases import TARGETS
from opweld import Report
from opweld_service.client import Client

_OPWELD = (sys.executable, "-m", "opweld_service")
_POLL_SECONDS = 0.1
_FEW_COLUMNS, _MANY_COLUMNS, _FEW_ROWS = 26, 260, 10_000
_GB = 1e9
_TARGETS = TARGETS["tensorflow"]
_MAX_ERROR = 0.005


@dataclass(frozen=True)
class Bench:
    case: Path
    work: Path
    targets: Sequence[str]

    def optimize(self) -> Iterator[str]:
        size = sum(file.stat().st_size for file in (self.case / "model").rglob("*"))
        for target in self.targets:
            start, before = time.monotonic(), os.times()
            out, model = self.work / target, self.case / "model"
            peak = _peak_memory("optimize", model, "-o", out, "--target", target, "--force")
            busy = sum(os.times()[2:4]) - sum(before[2:4])
            yield (
                f"{target}: {time.monotonic() - start:.0f} s ({busy:.0f} s of processor time), "
                f"peak {peak / _GB:.2f} GB, {peak / size:.2f} times the model; {_verdict(out)}"
            )

    def memory(self) -> Iterator[str]:
        original = _probe("memory", self.case, self.case)
        for target in self.targets:
            used = _probe("memory", self.case, self.work / target)
            yield f"{target}: {used / _GB:.2f} GB to serve, against {original / _GB:.2f} GB"

    def speed(self) -> Iterator[str]:
        for target in self.targets:
            yield f"{target}: {_probe('speedup', self.case, self.work / target):.1f}x at batch 1"

    def tables(self) -> Iterator[str]:
        """Against the results of `optimize`."""
        original = _probe("memory", self.case, self.case)
        budget = "--requests", self.case / "requests.json", "--max-error", _MAX_ERROR
        for target, storage in itertools.product(self.targets, ("float16", "int8")):
            out = self.work / f"{target}-{storage}"
            options = "--target", target, "--tables", storage, *budget, "--force"
            peak = _peak_memory("optimize", self.case / "model", "-o", out, *options)
            used = _probe("memory", self.case, out)
            speeds = _module("probes", "against", self.case, out, self.work / target).decode()
            yield (
                f"{target}, {storage}: {used / _GB:.2f} GB to serve, {used / original:.0%} of the "
                f"original; {speeds.strip()}; peak {peak / _GB:.2f} GB; {_verdict(out)}"
            )

    def service(self) -> Iterator[str]:
        with _private_service(self.work / "service") as client:
            for target in self.targets:
                start, out = time.monotonic(), self.work / "downloaded"
                job = client.wait(client.submit(self.case / "model", {"target": target}).id)
                client.download(job.id, out, force=True)
                client.delete(job.id)
                seconds = time.monotonic() - start
                yield f"{target}: {seconds:.0f} s from upload to download; {_verdict(out)}"
                shutil.rmtree(out)

    def columns(self) -> Iterator[str]:
        cases = [_built(self.work, count, _FEW_ROWS) for count in (_FEW_COLUMNS, _MANY_COLUMNS)]
        for target in self.targets:
            few, many = (_probe("passes", case, target) for case in cases)
            yield (
                f"{target}: the passes take {many:.1f} s for {_MANY_COLUMNS} columns, "
                f"{many / few:.1f} times as long as for {_FEW_COLUMNS}"
            )


_STEPS = ("optimize", "memory", "speed", "tables", "service", "columns")


def _built(work: Path, columns: int, rows: int) -> Path:
    case = work / f"columns-{columns}-rows-{rows}"
    if not (case / "requests.json").exists():
        shutil.rmtree(case, ignore_errors=True)
        _module("model", case, columns, rows)
    return case


def _module(name: str, *arguments: object) -> bytes:
    command = [sys.executable, "-m", f"{__package__}.{name}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def _probe(*arguments: object) -> float:
    return float(_module("probes", *arguments))


def _peak_memory(*arguments: object) -> int:
    """Runs `opweld`, and watches the resident bytes of all its processes together."""
    peak = 0
    with psutil.Popen([*_OPWELD, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        sys.exit(f"opweld ended with exit code {process.returncode}")
    return peak


def _verdict(out: Path) -> str:
    report = Report.model_validate_json((out / "report.json").read_bytes())
    fused = sum(entry.rewrites.get("columns fused", 0) for entry in report.passes)
    return f"{fused} columns fused, outputs {report.verification.status}"


@contextmanager
def _private_service(data: Path) -> Iterator[Client]:
    """`opweld serve` with its default limits."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPWELD_")}
    command = [*_OPWELD, "serve", "--port", "0", "--data-dir", str(data)]
    log = data.with_suffix(".log")
    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process,
    ):
        try:
            while not (lines := [x for x in log.read_text("utf-8").splitlines() if '"url"' in x]):
                if process.poll() is not None:
                    sys.exit(f"the service did not start; see {log}")
                time.sleep(_POLL_SECONDS)
            with Client(json.loads(lines[0])["url"]) as client:
                yield client
        finally:
            process.terminate()
    shutil.rmtree(data)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--case", type=Path, help="your own folder with model/ and requests.json")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of each table that is built")
    parser.add_argument("--work", type=Path, default=Path("build/scale"), help="models and logs")
    parser.add_argument("--targets", nargs="+", choices=_TARGETS, default=_TARGETS)
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=_STEPS)
    arguments = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    case = arguments.case or _built(work, _FEW_COLUMNS, arguments.rows)
    bench = Bench(case, work, arguments.targets)
    for step in arguments.steps:
        for line in getattr(bench, step)():
            print(f"{step:9}{line}", flush=True)


if __name__ == "__main__":
    main()
