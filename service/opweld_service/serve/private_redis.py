"""A Redis for `opweld serve` alone, on a Unix socket in the data folder."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from pydantic import SecretStr

from opweld_service.serve.parts import STOP_SECONDS, kept_running
from opweld_worker.connection import connect, redis_errors
from opweld_worker.errors import StartupError, UnavailableError
from opweld_worker.host import total_memory
from opweld_worker.processes import ProcessGroup
from opweld_worker.settings import Settings

_MAX_SOCKET_PATH = 100


def redis_folder(settings: Settings) -> Path:
    return settings.data_dir.absolute() / "redis"


@contextmanager
def private_redis(group: ProcessGroup, settings: Settings) -> Iterator[SecretStr]:
    program = shutil.which("redis-server")
    if program is None:
        raise StartupError(
            "redis-server is not installed: install it (`sudo apt-get install redis-server`), "
            "or name a Redis with --redis-url"
        )
    folder = redis_folder(settings)
    folder.mkdir(mode=0o700, exist_ok=True)
    with _exclusive(folder), _short_path(folder) as socket_folder:
        socket = socket_folder / "redis.sock"
        options = {
            "port": 0,
            "unixsocket": socket,
            "unixsocketperm": 700,
            "dir": folder,
            "logfile": folder / "redis.log",
            "save": "",
            "appendonly": "yes",
            "rdbcompression": "no",
            "maxmemory": settings.redis_memory or total_memory() // 2,
            "maxmemory-policy": "noeviction",
        }
        command = [program]
        for name, value in options.items():
            command += [f"--{name}", str(value)]
        url = SecretStr(f"unix://{quote(str(socket))}")

        def start() -> subprocess.Popen[bytes]:
            # What a killed Redis was writing. The next one would leave it there for good.
            for unfinished in folder.rglob("temp-*"):
                unfinished.unlink(missing_ok=True)
            return group.start(command)

        with kept_running("Redis", start, STOP_SECONDS) as process:
            _wait_until_loaded(process, settings.model_copy(update={"redis_url": url}), folder)
            yield url


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    try:
        held = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise StartupError(
            f"another `opweld serve` is using {folder.parent}; pick another --data-dir"
        ) from None
    with held:
        yield


@contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """A name for `folder` that fits in a Unix socket's address."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fits = len(os.fsencode(folder / "redis.sock")) <= _MAX_SOCKET_PATH
        yield folder if fits else Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _wait_until_loaded(process: subprocess.Popen[bytes], settings: Settings, folder: Path) -> None:
    with connect(settings) as client:
        while process.poll() is None:
            with suppress(UnavailableError), redis_errors():
                client.dbsize()
                return
            time.sleep(0.05)
    raise StartupError(f"redis-server did not start; see {folder / 'redis.log'}")
