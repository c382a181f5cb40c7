"""The service under load, with real processes on loopback. From the repository's root:

python -m benchmarks.load [polling] [transfer] [cost] [listing] [jobs] [--scale 0.1]
"""

import argparse
import asyncio
import hashlib
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import psutil

from opweld_worker.records import Outcome
from opweld_worker.results import RESULT
from tests.support import first_release
from tests.support.deployment import OPWELD, Api, Deployment, eventually
from tests.support.job_models import UNTIMED, endless_model, small_model
from tests.support.stored_jobs import complete_next, queue_job

MIB = 2**20
CLIENTS = 200
ROUNDS = 5


def polling(deployment: Deployment, scale: float) -> None:
    """Clients poll with no pause while a job keeps one core busy."""
    api = deployment.start_api(tokens="secret", token="secret")
    deployment.start_worker()
    job_id = api.start(endless_model())
    api.reach(job_id, "sample")
    paths = {"/healthz": "/healthz", "/v1/jobs/{id}": f"/v1/jobs/{job_id}"}
    latencies: dict[str, list[float]] = {name: [] for name in paths}
    failures: Counter[str] = Counter()
    for _ in range(ROUNDS):
        for name, path in paths.items():
            failures[name] += asyncio.run(_hammer(api, path, 2 * scale, latencies[name]))
    for name, times in latencies.items():
        rate, p99 = len(times) / (ROUNDS * 2 * scale), statistics.quantiles(times, n=100)[-1]
        print(f"{name}: {rate:,.0f} requests/s, p99 {p99 * 1e3:.0f} ms, {failures[name]} failed")
    health, polls = map(len, latencies.values())
    print(f"polls run at {polls / health:.2f} of the rate of /healthz, with {CLIENTS} clients")
    assert not failures.total() and api.job(job_id)["state"] == "running"


async def _hammer(api: Api, path: str, seconds: float, latencies: list[float]) -> int:
    """Returns the failures. Raw sockets, since an HTTP library would cost more than the server."""
    request = f"GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret\r\n\r\n".encode()
    address = api.base_url.host, api.base_url.port
    connections = [await asyncio.open_connection(*address) for _ in range(CLIENTS)]
    deadline = time.perf_counter() + seconds

    async def client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int:
        failed = 0
        while (sent := time.perf_counter()) < deadline:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            latencies.append(time.perf_counter() - sent)
            failed += not head.startswith(b"HTTP/1.1 200")
        writer.close()
        return failed

    return sum(await asyncio.gather(*(client(*connection) for connection in connections)))


def transfer(deployment: Deployment, scale: float) -> None:
    """An upload, and the download of the same bytes. This process stands in for the worker."""
    api, cluster = deployment.start_api(), deployment.cluster(lease_seconds=600)
    block, blocks = os.urandom(MIB), int(2048 * scale)
    before = _peak_bytes(api.process.pid)

    def form() -> Iterator[bytes]:
        yield b'--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'
        yield from (block for _ in range(blocks))
        yield b"\r\n--b--\r\n"

    started = time.perf_counter()
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    api.post("/v1/jobs", content=form(), headers=headers).raise_for_status()
    uploaded = time.perf_counter()

    job = cluster.jobs.claim("any", "benchmark", "token")
    assert job
    with cluster.artifacts.new_folder(job.id) as folder:
        writer = cluster.artifacts.writer(folder, RESULT)
        for chunk in cluster.artifacts.read(job.spec.uploads[0].artifact):
            writer.write(chunk)
        cluster.jobs.finish(job.id, "token", Outcome(files={RESULT: writer.finish()}), folder)

    stored, digest = time.perf_counter(), hashlib.sha256()
    with api.stream("GET", f"/v1/jobs/{job.id}/result") as response:
        for chunk in response.iter_raw():
            digest.update(chunk)
    assert digest.hexdigest() == job.spec.uploads[0].artifact.sha256
    print(
        f"{blocks} MiB up in {uploaded - started:.1f} s and down in "
        f"{time.perf_counter() - stored:.1f} s added "
        f"{(_peak_bytes(api.process.pid) - before) / 1e6:.0f} MB to the API's peak memory"
    )


def cost(deployment: Deployment, scale: float) -> None:
    """CPU that moves a model from `opweld submit` to its output folder, the job's own aside."""
    sizes = {"small": 1, "large": int(1024 * scale)}
    for name, mebibytes in sizes.items():
        _write_table_model(deployment.folder / name, mebibytes)
    releases = {"first release": first_release.environment()["PYTHONPATH"], "this one": ""}
    for setup, url in (("private Redis", ""), ("own Redis", deployment.settings["redis_url"])):
        for release, path in releases.items():
            opweld = ("env", f"PYTHONPATH={path}", *OPWELD)
            api = deployment.start_api((*opweld, "serve"), redis_url=url)
            eventually(lambda api=api: api.get("/v1/workers").json()["workers"])
            small, large = (_moving_seconds(deployment, api, opweld, name) for name in sizes)
            per_gib = (large - small) * 1024 / (sizes["large"] - sizes["small"])
            print(f"{setup}, {release}: {per_gib:.1f} s of CPU for each GiB", flush=True)
            api.process.stop(signal.SIGTERM)


def _write_table_model(folder: Path, mebibytes: int) -> None:
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        table (int64[N] x) => (float[N, 256] y) { y = Gather(w, x) }""")
    weights = np.random.default_rng(0).random((mebibytes * 1024, 256), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.data")


def _moving_seconds(deployment: Deployment, api: Api, opweld: Sequence[str], model: str) -> float:
    servers = [
        api.process,
        *api.process.children(),
        psutil.Process(deployment.redis.info()["process_id"]),
    ]

    def spent() -> float:
        # The children of Redis rewrite its file, and ours is the client. A worker's are the job.
        parents = [psutil.Process(), *(p for p in servers if p.name() == "redis-server")]
        own = sum(sum(process.cpu_times()[:2]) for process in servers)
        return own + sum(sum(process.cpu_times()[2:4]) for process in parents)

    before, out = spent(), deployment.folder / "out"
    submit = [*opweld, "submit", deployment.folder / model, "-o", out, "--no-benchmark", "--json"]
    done = subprocess.run([*submit, "--url", str(api.base_url)], capture_output=True, check=True)
    seconds = spent() - before
    api.delete(json.loads(done.stdout)["links"]["self"])
    shutil.rmtree(out)
    return seconds


def _peak_bytes(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def listing(deployment: Deployment, scale: float) -> None:
    """A page of 50, from two databases of one Redis, in alternation."""
    apis = {}
    for database, count in enumerate((100, int(10_000 * scale))):
        url = f"{deployment.settings['redis_url']}?db={database}"
        cluster = deployment.cluster(redis_url=url)
        for number in range(count):
            queue_job(cluster, label="oldest" if number < 50 else f"build {number}")
            complete_next(cluster)
        apis[count] = deployment.start_api(redis_url=url)
    for path in ("/v1/jobs", "/v1/jobs?state=succeeded&label=oldest"):
        times: dict[int, list[float]] = {count: [] for count in apis}
        for _ in range(200):
            for count, api in apis.items():
                times[count].append(api.get(path).raise_for_status().elapsed.total_seconds())
        medians = (f"{statistics.median(t) * 1e3:.1f} ms with {n:,} jobs" for n, t in times.items())
        print(f"{path}: {', '.join(medians)}")


def jobs(deployment: Deployment, scale: float) -> None:
    """Small real jobs on two workers."""
    api, workers = deployment.start_api(), [deployment.start_worker() for _ in range(2)]
    started = time.perf_counter()
    ids = [api.start(small_model(), UNTIMED) for _ in range(int(100 * scale))]
    ended = [api.ended(job_id) for job_id in ids]
    seconds = time.perf_counter() - started

    def commits() -> list[str]:
        return [e["job_id"] for w in workers for e in w.events() if e["message"] == "job ended"]

    eventually(lambda: len(commits()) >= len(ids))
    assert sorted(commits()) == sorted(ids)
    assert all((job["state"], job["attempts"]) == ("succeeded", 1) for job in ended)
    shares = " and ".join(map(str, Counter(job["worker"] for job in ended).values()))
    print(f"{len(ids)} jobs each ended once in {seconds:.0f} s; the workers took {shares}")


def main() -> None:
    parts = {part.__name__: part for part in (polling, transfer, cost, listing, jobs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1, help="of sizes, counts and times")
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
            deployment.start_redis()
            parts[name](deployment, arguments.scale)


if __name__ == "__main__":
    main()
