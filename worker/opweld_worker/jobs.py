"""Job records in Redis, which are the truth about every job. `jobs.lua` makes the changes."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, get_args

import redis

from opweld.config import Arch
from opweld_worker.connection import redis_errors
from opweld_worker.errors import QueueFullError, UnavailableError
from opweld_worker.records import JobRecord, JobSpec, Kind, Outcome, State
from opweld_worker.settings import Settings

ARCHS: tuple[str, ...] = get_args(Arch)


class Jobs:
    def __init__(self, client: redis.Redis, settings: Settings) -> None:
        self._redis = client
        self._settings = settings
        self._script = client.register_script((files(__package__) / "jobs.lua").read_text())

    def run(self, operation: str, **arguments: Any) -> Any:
        """Runs one operation of `jobs.lua`."""
        given = {name: value for name, value in arguments.items() if value is not None}
        settings = self._settings
        times = settings.lease_seconds, settings.retention_seconds, settings.backstop_seconds
        with redis_errors():
            return json.loads(self._script(args=[operation, json.dumps(given), *times]))

    def create(self, job_id: str, spec: JobSpec, inputs: str, key: str | None = None) -> JobRecord:
        """Writes and queues a job that owns the folder `inputs`, or returns the job of `key`."""
        filters = itertools.product((None, spec.kind), (None, spec.arch), {None, spec.label})
        fields = {
            "id": job_id,
            "spec": spec.model_dump_json(),
            "arch": spec.arch,
            "inputs": inputs,
            "filters": " ".join(_digest(spec.owner, *values) for values in filters),
        }
        key = key and _digest(spec.owner, key)
        answer = self.run(
            "create", fields=fields, key=key, max_queued=self._settings.max_queued_jobs
        )
        if answer == "queue_full":
            raise self._queue_full()
        if answer == "swept":
            raise UnavailableError("storing the upload stalled for too long; send it again")
        return _record(answer)

    def check_room(self) -> None:
        """Raises if there is room for no job, whichever architecture it asks for."""
        if self.run("queue_length", arch="any") >= self._settings.max_queued_jobs:
            raise self._queue_full()

    def _queue_full(self) -> QueueFullError:
        limit = self._settings.max_queued_jobs
        return QueueFullError(f"the queue is at its limit of {limit} jobs; try again later")

    def get(self, ids: Iterable[str]) -> dict[str, JobRecord]:
        return {job_id: _record(job) for job_id, job in self.run("get", ids=list(ids)).items()}

    def with_key(self, owner: str, key: str) -> JobRecord | None:
        job = self.run("keyed", key=_digest(owner, key))
        return _record(job) if job else None

    def running(self) -> list[JobRecord]:
        return [_record(job) for job in self.run("running").values()]

    def page(
        self,
        owner: str,
        limit: int,
        cursor: str | None = None,
        *,
        state: State | None = None,
        kind: Kind | None = None,
        arch: str | None = None,
        label: str | None = None,
    ) -> tuple[list[JobRecord], str | None]:
        """The newest jobs past `cursor`, and the next cursor. Each filter has its own index."""
        found = self.run(
            "page",
            filter=_digest(owner, kind, arch, label),
            state=state or "all",
            before=cursor or "inf",
            limit=str(limit + 1),
        )
        jobs = sorted(found.values(), key=lambda job: float(job["created"]), reverse=True)
        next_cursor = jobs[limit - 1]["created"] if len(jobs) > limit else None
        return [_record(job) for job in jobs[:limit]], next_cursor

    def log(self, job_id: str) -> bytes:
        with redis_errors():
            lines: Any = self._redis.lrange(f"opweld:log:{job_id}", 0, -1)
        return b"".join(line + b"\n" for line in lines)

    def queue_lengths(self) -> dict[str, int]:
        with redis_errors():
            return {arch: self._redis.zcard(f"opweld:queued:{arch}") for arch in ARCHS}

    def totals(self) -> dict[str, float]:
        """Jobs by final state, their `seconds` from submission to the end, and `lost` attempts."""
        with redis_errors():
            totals: Any = self._redis.hgetall("opweld:totals")
        return {name.decode(): float(value) for name, value in totals.items()}

    def claim(self, arch: str, worker: str, token: str) -> JobRecord | None:
        """Starts an attempt, named by `token`, at the oldest job in a queue."""
        job = self.run("claim", arch=arch, worker=worker, token=token)
        return _record(job) if job else None

    def finish(self, job_id: str, token: str, outcome: Outcome, outputs: str | None = None) -> bool:
        """Ends a job and gives it the folder `outputs`, unless the attempt is no longer current."""
        state = "failed" if outcome.error else "succeeded"
        stored = outcome.model_dump_json()
        return bool(
            self.run("finish", id=job_id, token=token, state=state, outcome=stored, outputs=outputs)
        )

    def cancel(self, job_id: str) -> JobRecord | None:
        job = self.run("cancel", id=job_id)
        return _record(job) if job else None

    def delete(self, job_id: str) -> None:
        self.run("delete", id=job_id)

    def reap(self) -> dict[str, State]:
        """Acts on every deadline that has passed. Returns the jobs whose worker was lost."""
        return dict(self.run("reap", max_attempts=self._settings.max_attempts))


def _digest(*parts: str | None) -> str:
    """Keeps users' text out of Redis's keys."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _record(fields: dict[str, str]) -> JobRecord:
    nested = {name: json.loads(fields[name]) for name in ("spec", "outcome") if name in fields}
    return JobRecord.model_validate(fields | nested)
