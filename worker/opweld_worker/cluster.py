"""All that the API and the workers share, and the upkeep that each of them does for it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import redis

from opweld.errors import OpweldError
from opweld_worker.artifacts import Artifacts
from opweld_worker.broker import Broker
from opweld_worker.buckets import open_url
from opweld_worker.connection import TIMEOUT_SECONDS, connect
from opweld_worker.fleet import Fleet
from opweld_worker.jobs import Jobs
from opweld_worker.settings import Settings
from opweld_worker.stores import FolderStore, RedisStore, Store

logger = logging.getLogger(__name__)

_TRANSFER_TIMEOUT_SECONDS = 30


class Cluster:
    def __init__(self, settings: Settings) -> None:
        client = connect(settings)
        self.settings = settings
        self.jobs = Jobs(client, settings)
        # Gigabytes make Redis pause for its disk, and that must not break their own transfer.
        patient = connect(settings, _TRANSFER_TIMEOUT_SECONDS)
        self.artifacts = Artifacts(patient, Jobs(patient, settings), _stores(patient, settings))
        self.broker = Broker(client, self.jobs, settings)
        self.fleet = Fleet(client, settings)

    @contextmanager
    def upkeep(self) -> Iterator[None]:
        """Reaps and sweeps in the background; apart, so that a slow store delays no retry."""
        seconds = self.settings.beat_seconds
        with repeating(self.reap, seconds), repeating(self.artifacts.sweep, seconds):
            yield

    def ping(self) -> None:
        # Not PING, which Redis refuses while its disk is full.
        self.fleet.workers()
        self.artifacts.store.ping()

    def reap(self) -> None:
        for job_id, state in self.jobs.reap().items():
            logger.warning("a job's worker was lost", extra={"job_id": job_id, "state": state})
        self.broker.wake_workers()


def _stores(client: redis.Redis, settings: Settings) -> list[Store]:
    """The store to write to, then Redis, where files from before a change of store may be."""
    in_redis = RedisStore(client, settings)
    if settings.store == "redis":
        return [in_redis]
    if "://" in settings.store:
        return [open_url(settings), in_redis]
    return [FolderStore(Path(settings.store).expanduser(), settings.min_free_disk), in_redis]


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Runs `action` in a thread, now and then every `seconds`. An outage is logged once."""
    done = threading.Event()

    def repeat() -> None:
        failing = False
        while True:
            try:
                action()
                failing = False
            except Exception as error:
                if not failing:
                    logger.warning("%s", error, exc_info=not isinstance(error, OpweldError))
                failing = True
            if done.wait(seconds):
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(TIMEOUT_SECONDS)
