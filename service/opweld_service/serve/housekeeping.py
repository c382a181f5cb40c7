"""Gives disk back in the data folder of `opweld serve`, and gets its Redis over a full disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import redis

from opweld_service.serve.private_redis import redis_folder
from opweld_worker.cluster import Cluster, repeating
from opweld_worker.connection import connect, redis_errors
from opweld_worker.settings import Settings

_BALLAST_BYTES = 8 * 2**20
# How far the append-only file may outgrow the data. The ballast's room must last that long.
_SLACK_BYTES = _BALLAST_BYTES // 2
_CHECK_SECONDS = 0.5
_ORPHAN_SECONDS = 3600


def private_store(settings: Settings) -> str:
    return str(settings.data_dir.absolute() / "files")


@contextmanager
def housekeeping(settings: Settings) -> Iterator[None]:
    artifacts, store = Cluster(settings).artifacts, private_store(settings)

    def remove_orphans() -> None:
        """Folders whose record Redis lost in a crash, or let expire while the service was off."""
        if settings.store == store:
            artifacts.disown(folder.name for folder in Path(store).iterdir())

    with (
        connect(settings) as client,
        repeating(lambda: _tend_redis(client, redis_folder(settings)), _CHECK_SECONDS),
        repeating(remove_orphans, _ORPHAN_SECONDS),
    ):
        yield


def _tend_redis(client: redis.Redis, folder: Path) -> None:
    with redis_errors():
        facts: Any = client.info()
        if facts["loading"]:
            return
        free = shutil.disk_usage(folder).free
        _keep_ballast(folder / "ballast", facts["aof_last_write_status"] == "ok", free)
        # Redis rewrites the file only as it grows, and never because data was deleted.
        data, written = facts["used_memory"], facts["aof_current_size"]
        is_bloated = written > data + max(_SLACK_BYTES, data // 10)
        if is_bloated and free > data and not facts["aof_rewrite_in_progress"]:
            client.bgrewriteaof()


def _keep_ballast(ballast: Path, redis_can_write: bool, free: int) -> None:
    """A Redis that cannot write refuses to delete jobs too, so some room is kept back for it."""
    if not redis_can_write:
        ballast.unlink(missing_ok=True)
    elif free > 2 * _BALLAST_BYTES and not ballast.exists():
        with suppress(OSError), ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, _BALLAST_BYTES)
