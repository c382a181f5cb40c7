"""One attempt at one job: fetch its uploads, run the child, store the result, commit."""

import logging
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from opweld.errors import OpweldError
from opweld.sources import Limits
from opweld_worker.cluster import Cluster, repeating
from opweld_worker.errors import StorageFullError, UnavailableError, WorkerDiskError
from opweld_worker.lease import Lease
from opweld_worker.records import Outcome, Problem, WorkerInfo
from opweld_worker.results import store_results
from opweld_worker.settings import Settings
from opweld_worker.stores import check_disk, is_disk_full
from opweld_worker.supervision import Supervisor
from opweld_worker.workspace import Task, Workspace, new_workspace

logger = logging.getLogger(__name__)
T = TypeVar("T")

# How long a step waits for Redis or the store to come back, in leases.
_PATIENCE = 15


class _Interrupted(Exception):
    """The job is no longer this attempt's, or the worker must stop."""


class Attempt:
    def __init__(
        self, cluster: Cluster, worker: WorkerInfo, lease: Lease, must_stop: threading.Event
    ) -> None:
        self._cluster = cluster
        self._settings = cluster.settings
        self._worker = worker
        self._lease = lease
        self._job = lease.job
        self._must_stop = must_stop

    def run(self) -> None:
        self._note(f"attempt {self._job.attempts} started on worker {self._worker.id}")
        with repeating(self._lease.renew, self._settings.beat_seconds):
            try:
                self._run_to_the_end()
            except _Interrupted:
                self._hand_back()

    def _run_to_the_end(self) -> None:
        try:
            problem = self._work()
        except _Interrupted:
            raise
        except Exception as error:
            problem = self._problem(error)
        # With the workspace gone, a Redis on the same full disk is about to write again.
        if problem:
            commit = partial(self._commit, Outcome(error=problem))
            self._patiently(commit, (UnavailableError, StorageFullError))

    def _work(self) -> Problem | None:
        """Commits a success, and returns a failure."""
        with new_workspace(self._settings.work_dir) as workspace:
            self._lease.enter("fetch")
            self._patiently(partial(self._fetch, workspace))
            self._lease.enter("start")
            seconds, memory = self._settings.job_seconds, self._worker.memory_limit
            try:
                outcome = Supervisor(self._lease, seconds, memory, self._check).run(workspace)
            finally:
                self._lease.give_up_turn()
            if not outcome.error:
                self._lease.enter("store")
                # Makes room, on a disk that the store may share.
                shutil.rmtree(workspace.inputs, ignore_errors=True)
                self._patiently(partial(self._store, workspace.out, outcome))
            return outcome.error

    def _fetch(self, workspace: Workspace) -> None:
        spec = self._job.spec
        size = sum(upload.artifact.size for upload in spec.uploads)
        check_disk(workspace.root, size, self._settings.min_free_disk, "the worker's disk")
        files = defaultdict(list)
        for index, upload in enumerate(spec.uploads):
            path = workspace.input_path(index, upload.filename)
            with path.open("wb") as file:
                for chunk in self._cluster.artifacts.read(upload.artifact):
                    self._check()
                    file.write(chunk)
            files[upload.field].append(path)
        task = Task(
            kind=spec.kind,
            options=spec.options,
            files=files,
            limits=_limits(self._settings),
            op_libraries=[path.absolute() for path in self._settings.op_libraries],
        )
        workspace.task.write_text(task.model_dump_json(), encoding="utf-8")

    def _store(self, out: Path, outcome: Outcome) -> None:
        artifacts = self._cluster.artifacts
        with artifacts.new_folder(self._job.id) as folder:
            files = store_results(out, partial(artifacts.writer, folder, check=self._check))
            self._commit(Outcome(summary=outcome.summary, files=files), folder)

    def _commit(self, outcome: Outcome, folder: str | None = None) -> None:
        error = outcome.error
        self._lease.log(f"failed: {error.message}" if error else "succeeded")
        self._lease.renew()
        if not self._cluster.jobs.finish(self._job.id, self._lease.token, outcome, folder):
            raise _Interrupted
        details = (
            {"state": "failed", "error": error.model_dump()} if error else {"state": "succeeded"}
        )
        logger.info("job ended", extra={"job_id": self._job.id, **details})
        self._cluster.artifacts.try_sweep()

    def _hand_back(self) -> None:
        if not self._must_stop.is_set():
            self._note("attempt dropped: the job was cancelled, or given to another worker")
            return
        self._note("attempt handed back: the worker is stopping")
        # If Redis is away, the lease runs out instead.
        with suppress(OpweldError):
            self._lease.renew()
            self._cluster.jobs.run("hand_back", id=self._job.id, token=self._lease.token)
            self._cluster.broker.wake_workers()

    def _patiently(
        self, step: Callable[[], T], passing: tuple[type[Exception], ...] = (UnavailableError,)
    ) -> T:
        deadline = time.monotonic() + _PATIENCE * self._settings.lease_seconds
        while True:
            try:
                return step()
            except passing:
                if time.monotonic() > deadline:
                    raise
                self._must_stop.wait(self._settings.beat_seconds)
                self._check()

    def _check(self) -> None:
        if self._lease.lost or self._must_stop.is_set():
            raise _Interrupted

    def _problem(self, error: Exception) -> Problem:
        if is_disk_full(error):
            error = WorkerDiskError()
        if isinstance(error, OpweldError):
            return Problem(code=error.code, message=str(error))
        logger.error("job met a bug", exc_info=error, extra={"job_id": self._job.id})
        return Problem(code="internal_error", message=f"the worker met a bug: {error!r}")

    def _note(self, message: str) -> None:
        self._lease.log(message)
        logger.info("%s", message, extra={"job_id": self._job.id})


def _limits(settings: Settings) -> Limits:
    chosen = {
        "unpacked_bytes": settings.max_unpacked_size,
        "files": settings.max_files,
        "graph_bytes": settings.max_graph_size,
        "graph_nodes": settings.max_graph_nodes,
        "nesting": settings.max_nesting,
    }
    return Limits(**{name: value for name, value in chosen.items() if value is not None})
