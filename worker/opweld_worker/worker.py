"""A worker: a Celery consumer that runs one job at a time, each in a child process."""

import logging
import secrets
import signal
import sys
import threading
from contextlib import suppress

from celery.worker import state as celery_state

from opweld.errors import OpweldError
from opweld_worker.attempt import Attempt
from opweld_worker.broker import TASK, queue_name
from opweld_worker.cluster import Cluster, repeating
from opweld_worker.errors import StartupError
from opweld_worker.host import describe_worker
from opweld_worker.lease import Lease
from opweld_worker.processes import ProcessGroup
from opweld_worker.settings import Settings
from opweld_worker.workspace import remove_abandoned

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings) -> None:
        for library in settings.op_libraries:
            if not library.is_file():
                raise StartupError(f"OPWELD_OP_LIBRARIES names {library}, which is not a file")
        self._settings = settings
        self._cluster = Cluster(settings)
        self._info = describe_worker(settings)
        self._draining = False
        self._must_stop = threading.Event()

    def run(self) -> int:
        """Takes jobs until SIGTERM or SIGINT, and returns the exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._drain)
        logger.info("worker started", extra={"worker": self._info.model_dump(mode="json")})
        if not self._info.sandbox:
            logger.warning("this kernel has no Landlock, so jobs are not confined")

        beat = self._settings.beat_seconds
        with (
            ProcessGroup() as background,
            self._cluster.upkeep(),
            repeating(lambda: self._cluster.fleet.announce(self._info), beat),
            repeating(lambda: remove_abandoned(self._settings.work_dir), beat),
        ):
            # Compiles the kernels now, so that the first job need not.
            background.start([sys.executable, "-P", "-m", "opweld_worker.kernels"])
            status = self._consume()
        with suppress(OpweldError):
            self._cluster.fleet.withdraw(self._info)
        logger.info("worker stopped")
        return status

    def _consume(self) -> int:
        app = self._cluster.broker.app
        app.set_current()

        def run_next_job(arch: str) -> None:
            self._run_next_job(arch)

        app.task(run_next_job, name=TASK, shared=False)
        # The solo pool runs tasks in this process, and reads no message while it runs one.
        consumer = app.WorkController(
            hostname=f"opweld@{self._info.id}",
            pool="solo",
            concurrency=1,
            queues=[queue_name("any"), queue_name(self._info.arch)],
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        consumer.start()
        return int(consumer.exitcode or 0)

    def _run_next_job(self, arch: str) -> None:
        if self._draining:
            return
        jobs, token = self._cluster.jobs, secrets.token_hex(16)
        try:
            if job := jobs.claim(arch, self._info.id, token):
                lease = Lease(jobs, job, token, self._info.node)
                Attempt(self._cluster, self._info, lease, self._must_stop).run()
        except OpweldError as error:
            # The record is the truth: the reaper will offer the job again.
            logger.warning("%s", error)

    def _drain(self, *_: object) -> None:
        """Gives the job some time to end. A second signal hands it back at once."""
        timer = threading.Timer(
            0 if self._draining else self._settings.shutdown_seconds, self._must_stop.set
        )
        timer.daemon = True
        timer.start()
        self._draining = True
        celery_state.should_stop = 0
