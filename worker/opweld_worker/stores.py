"""Where chunks of uploads and results are kept: Redis or a folder. `buckets.py` has the rest."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import redis
from pydantic import ByteSize
from redis.exceptions import NoPermissionError

from opweld.errors import OpweldError
from opweld_worker.connection import redis_errors
from opweld_worker.errors import StorageFullError, UnavailableError
from opweld_worker.settings import Settings

_MIB = 2**20


class Store(Protocol):
    chunk_size: int

    def write(self, folder: str, name: str, data: bytes) -> None: ...

    def read(self, folder: str, name: str) -> bytes | None: ...

    def delete(self, folder: str) -> None: ...

    def check_room(self, size: int) -> None:
        """Raises StorageFullError if `size` more bytes are known not to fit."""

    def ping(self) -> None: ...


def readable(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def check_disk(path: Path, size: int, reserve: int, what: str) -> None:
    if (free := shutil.disk_usage(path).free) < size + reserve:
        raise StorageFullError(
            f"{what} is full: {readable(free)} is free, and {readable(size + reserve)} is needed"
        )


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RedisStore:
    # Just under a size class of Redis's allocator: a whole MiB would take a quarter more.
    chunk_size = _MIB - 64
    # The rest is for job records and messages, so that accepted jobs can end.
    _USABLE = 0.9

    def __init__(self, client: redis.Redis, settings: Settings) -> None:
        self._redis = client
        self._expiry = settings.backstop_seconds

    def write(self, folder: str, name: str, data: bytes) -> None:
        self.check_room(len(data))
        key = f"opweld:files:{folder}"
        with redis_errors():
            pipeline = self._redis.pipeline(transaction=False)
            pipeline.hset(key, name, data)
            pipeline.expire(key, self._expiry)
            pipeline.execute()

    def read(self, folder: str, name: str) -> bytes | None:
        with redis_errors():
            data: Any = self._redis.hget(f"opweld:files:{folder}", name)
        return None if data is None else bytes(data)

    def delete(self, folder: str) -> None:
        with redis_errors():
            self._redis.unlink(f"opweld:files:{folder}")

    def check_room(self, size: int) -> None:
        with redis_errors():
            try:
                memory = self._redis.info("memory")
            except NoPermissionError:
                # INFO is in the ACL category `dangerous`. Redis then refuses the write itself.
                return
        limit = memory.get("maxmemory") or memory.get("total_system_memory")
        used = memory["used_memory"] - memory.get("mem_not_counted_for_evict", 0)
        if limit and used + size > limit * self._USABLE:
            raise StorageFullError(
                f"Redis is full: it uses {readable(used)} of {readable(limit)}, and has no room "
                f"for {readable(size)} more; delete old jobs, or set OPWELD_STORE to a folder or "
                "a bucket"
            )

    def ping(self) -> None:
        """The job records are in the same Redis, and are checked anyway."""


class FolderStore:
    chunk_size = 8 * _MIB

    def __init__(self, root: Path, reserve: int) -> None:
        self._root = root
        self._reserve = reserve
        with store_errors():
            root.mkdir(parents=True, exist_ok=True)

    def write(self, folder: str, name: str, data: bytes) -> None:
        self.check_room(len(data))
        with store_errors():
            (self._root / folder).mkdir(parents=True, exist_ok=True)
            (self._root / folder / name).write_bytes(data)

    def read(self, folder: str, name: str) -> bytes | None:
        with store_errors(), suppress(FileNotFoundError):
            return (self._root / folder / name).read_bytes()
        return None

    def delete(self, folder: str) -> None:
        with store_errors():
            # Another process may be deleting it too.
            while (self._root / folder).exists():
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._root / folder)

    def check_room(self, size: int) -> None:
        with store_errors():
            check_disk(self._root, size, self._reserve, "the store's disk")

    def ping(self) -> None:
        with store_errors():
            self._root.stat()


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except OpweldError:
        raise
    except Exception as error:  # Each of fsspec's back ends raises its own kinds.
        if is_disk_full(error):
            raise StorageFullError("the store's disk is full") from error
        raise UnavailableError(f"the store is unavailable: {error!r}") from error
