"""The service's routes as methods."""

import json
import math
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from opweld.config import Config
from opweld.errors import ModelError
from opweld.pipeline import output
from opweld.replay.schema import Replay
from opweld.report import Report
from opweld.sources import Limits, archives, packing
from opweld_service.client.connection import Connection, header_text, parse, retry_after
from opweld_service.client.errors import JobFailedError, ServiceError, WaitTimeoutError
from opweld_service.client.transfers import Progress, Upload, download, open_file
from opweld_service.schemas import Job, JobPage, ServiceLimits, State, Worker, WorkerList

DEFAULT_URL = "http://127.0.0.1:8000"

_Path = str | PathLike[str]
_LONGEST_POLL_SECONDS = 15
# The service answers an upload only once it has stored it.
_SLOWEST_STORE_BYTES_PER_SECOND = 2 * 2**20


class Client:
    """Talks to an opweld service. Every call is retried while the service is down or busy.

    `retry_seconds` is how long: by default 120 s, or 10 s if the service has never answered.
    """

    def __init__(
        self, url: str = DEFAULT_URL, token: str | None = None, retry_seconds: float | None = None
    ) -> None:
        self._connection = Connection(url, token, retry_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.http.close()

    def submit(
        self,
        model: _Path,
        config: Config | Mapping[str, Any] | None = None,
        *,
        requests: _Path | None = None,
        recipes: Sequence[_Path] = (),
        label: str | None = None,
        idempotency_key: str | None = None,
        progress: Progress | None = None,
    ) -> Job:
        """Uploads a model, packing it first if it is several files. A retry makes no second job."""
        if isinstance(config, Config):
            config = config.model_dump(mode="json", exclude_defaults=True)
        fields = {"config": json.dumps(dict(config or {}))} | ({"label": label} if label else {})
        extras = [("requests", requests)] if requests else []
        extras += [("recipes", recipe) for recipe in recipes]
        return self._start("v1/jobs", model, fields, extras, idempotency_key, progress)

    def verify(
        self,
        model: _Path,
        result: _Path,
        requests: _Path,
        *,
        label_column: str | None = None,
        signature: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        batch_size: int | None = None,
        arch: str | None = None,
        label: str | None = None,
        idempotency_key: str | None = None,
        progress: Progress | None = None,
    ) -> Job:
        """Starts a replay of `requests` through a model and its result, a folder or an archive."""
        given: dict[str, object] = {
            "label_column": label_column,
            "signature": signature,
            "rtol": rtol,
            "atol": atol,
        }
        given |= {"batch_size": batch_size, "arch": arch, "label": label}
        fields = {name: str(value) for name, value in given.items() if value is not None}
        extras = [("result", result), ("requests", requests)]
        return self._start("v1/jobs/verify", model, fields, extras, idempotency_key, progress)

    def _start(
        self,
        route: str,
        model: _Path,
        fields: Mapping[str, str],
        extras: Sequence[tuple[str, _Path]],
        idempotency_key: str | None,
        progress: Progress | None,
    ) -> Job:
        key = header_text(idempotency_key or str(uuid.uuid4()), "idempotency key")
        with ExitStack() as stack:
            files = []
            for field, path in extras:
                is_folder = field == "result" and Path(path).is_dir()
                opened = (packing.pack_result if is_folder else open_file)(Path(path))
                files.append((field, stack.enter_context(Upload(opened))))
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opweld-")))
            packed = packing.pack(Path(model), scratch)
            files.append(("model", stack.enter_context(Upload(packed, progress))))
            size = sum(file.size for _, file in files)
            self._check_upload(size)
            response = self._connection.request(
                "POST",
                route,
                data=fields,
                files=[(field, (file.filename, file)) for field, file in files],
                headers={"Idempotency-Key": key},
                timeout=httpx.Timeout(60 + size / _SLOWEST_STORE_BYTES_PER_SECOND, connect=5),
            )
        return parse(Job, response)

    def status(self, job_id: str) -> Job:
        return parse(Job, self._connection.request("GET", _job_path(job_id)))

    def wait(
        self,
        job_id: str,
        timeout: float | None = None,
        on_update: Callable[[Job], object] | None = None,
    ) -> Job:
        """The job once it has ended, in whatever state. Raises `WaitTimeoutError` if too late."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        interval = 1.0
        while True:
            started = time.monotonic()
            hold = math.ceil(max(0, min(interval, deadline - started)))
            response = self._connection.request("GET", _job_path(job_id), params={"wait": hold})
            job = parse(Job, response)
            if on_update:
                on_update(job)
            if job.is_final:
                return job
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(job)
            # The service holds the answer, unless it is stopping or has too many clients.
            next_poll = min(deadline, started + max(interval, retry_after(response)))
            time.sleep(max(0, next_poll - time.monotonic()))
            interval = min(1.25 * interval, _LONGEST_POLL_SECONDS)

    def download(
        self, job_id: str, out: _Path, *, force: bool = False, progress: Progress | None = None
    ) -> Job:
        """Unpacks the result into the folder `out`, whole or not at all."""
        job = self.status(job_id)
        if not job.is_final:
            raise ServiceError(f"job {job.id} is still {job.state}", "not_ready")
        if job.result is None:
            raise JobFailedError(job)
        with output.workspace(Path(out), force) as work:
            folder = work / "result"
            folder.mkdir()
            limits = Limits(unpacked_bytes=max(Limits.unpacked_bytes, 2 * job.result.size))
            path = f"{_job_path(job_id)}/result"
            with closing(download(self._connection, path, job.result, progress)) as chunks:
                try:
                    archives.unpack_arriving(chunks, job.result.size, folder, limits)
                except ModelError as error:
                    # Damage on the way is the likelier cause, which the checksum at the end shows.
                    deque(chunks, maxlen=0)
                    raise ServiceError(f"the result cannot be used: {error}") from None
                deque(chunks, maxlen=0)
            output.publish(folder, Path(out), work, force)
        return job

    def report(self, job_id: str) -> Report:
        return parse(Report, self._connection.request("GET", f"{_job_path(job_id)}/report"))

    def replay(self, job_id: str) -> Replay:
        """The report of a verify job."""
        return parse(Replay, self._connection.request("GET", f"{_job_path(job_id)}/report"))

    def log(self, job_id: str) -> str:
        return self._connection.request("GET", f"{_job_path(job_id)}/log").text

    def cancel(self, job_id: str) -> Job:
        return parse(Job, self._connection.request("POST", f"{_job_path(job_id)}/cancel"))

    def delete(self, job_id: str) -> None:
        self._connection.request("DELETE", _job_path(job_id))

    def jobs(self, state: State | None = None, label: str | None = None) -> Iterator[Job]:
        """Your jobs, newest first."""
        query = {name: value for name, value in (("state", state), ("label", label)) if value}
        while True:
            page = parse(JobPage, self._connection.request("GET", "v1/jobs", params=query))
            yield from page.jobs
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def workers(self) -> list[Worker]:
        return parse(WorkerList, self._connection.request("GET", "v1/workers")).workers

    def _check_upload(self, size: int) -> None:
        """A refusal in the middle of an upload looks like a broken connection, so ask first."""
        most = parse(ServiceLimits, self._connection.request("GET", "v1/limits")).max_upload_size
        if size > most:
            message = f"the upload has {size:,} bytes, and the service takes {most:,} at most"
            raise ServiceError(message, "upload_too_large", 413)


def _job_path(job_id: str) -> str:
    escaped = quote(job_id.strip(), safe="", errors="replace").replace(".", "%2E")
    if not escaped:
        raise ServiceError("the job's id is empty", "not_found", 404)
    return f"v1/jobs/{escaped}"
