"""Files in the store. A new folder is garbage until a job takes it over in the same step that
changes the job, so whatever a killed process was writing is swept, and nobody sees half a file."""

import hashlib
import random
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import redis

from opweld.errors import OpweldError
from opweld_worker.connection import redis_errors
from opweld_worker.errors import ArtifactMissingError, UnavailableError
from opweld_worker.jobs import Jobs
from opweld_worker.records import Artifact
from opweld_worker.stores import Store

# For copying. With larger blocks, malloc hands each back to the kernel, and the next faults anew.
BLOCK = 2**16
_FOLDER = re.compile("(?P<job>[0-9a-f]{24})-[0-9a-f]{12}")


class Artifacts:
    def __init__(self, client: redis.Redis, jobs: Jobs, stores: Sequence[Store]) -> None:
        """Files are written to the first store, and read and deleted in all."""
        self._redis = client
        self._jobs = jobs
        self._stores = stores
        self.store = stores[0]

    @contextmanager
    def new_folder(self, job_id: str) -> Iterator[str]:
        """A folder to write to. It is deleted on the way out, unless a job has taken it."""
        folder = f"{job_id}-{secrets.token_hex(6)}"
        self._jobs.run("hold", folder=folder, new=True)
        try:
            yield folder
        finally:
            with suppress(OpweldError):
                self._jobs.run("abandon", folder=folder)
            self.try_sweep()

    def writer(
        self, folder: str, name: str, check: Callable[[], None] = lambda: None
    ) -> "ArtifactWriter":
        """`check` runs before each chunk, and may raise to stop the writing."""

        def store_chunk(index: int, data: bytes) -> None:
            check()
            self.store.write(folder, _chunk_name(name, index), data)
            if not self._jobs.run("hold", folder=folder):
                raise UnavailableError("writing to the store stalled for too long")

        return ArtifactWriter(folder, name, self.store.chunk_size, store_chunk)

    def read(self, artifact: Artifact, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        stop = artifact.size if stop is None else stop
        step = artifact.chunk_size
        for offset in range(start - start % step, stop, step):
            name = _chunk_name(artifact.name, offset // step)
            found = (store.read(artifact.folder, name) for store in self._stores)
            chunk = next(filter(None, found), None)
            if chunk is None or len(chunk) != min(step, artifact.size - offset):
                raise ArtifactMissingError(
                    f"{artifact.name} is not in the store: it was deleted, or the API and the "
                    "workers do not have the same OPWELD_STORE"
                )
            yield chunk[max(start - offset, 0) : stop - offset]

    def sweep(self) -> None:
        with redis_errors():
            condemned: Any = self._redis.zrangebyscore("opweld:garbage", 0, 0)
            # So that a folder that cannot be deleted does not hold up the others for good.
            random.shuffle(condemned)
            for folder in condemned:
                for store in self._stores:
                    store.delete(folder.decode())
                self._redis.zrem("opweld:garbage", folder)

    def disown(self, folders: Iterable[str]) -> None:
        """Makes garbage of those folders of the store that Redis has no record of."""
        names = filter(None, map(_FOLDER.fullmatch, folders))
        self._jobs.run("disown", folders={name[0]: name["job"] for name in names})

    def try_sweep(self) -> None:
        """Frees space now if it can. Otherwise the reaper will."""
        with suppress(OpweldError):
            self.sweep()


class ArtifactWriter:
    """A write-only file that holds one chunk in memory."""

    def __init__(
        self, folder: str, name: str, chunk_size: int, store_chunk: Callable[[int, bytes], None]
    ) -> None:
        self._folder = folder
        self._name = name
        self._chunk_size = chunk_size
        self._store_chunk = store_chunk
        self._buffer = memoryview(bytearray(chunk_size))
        self._pending = 0
        self._stored = 0
        self._hash = hashlib.sha256()

    def write(self, data: bytes, /) -> int:
        self._hash.update(data)
        rest = memoryview(data)
        while piece := rest[: self._chunk_size - self._pending]:
            self._buffer[self._pending : self._pending + len(piece)] = piece
            self._pending += len(piece)
            rest = rest[len(piece) :]
            if self._pending == self._chunk_size:
                self._store_next()
        return len(data)

    def finish(self) -> Artifact:
        if self._pending:
            self._store_next()
        return Artifact(
            folder=self._folder,
            name=self._name,
            size=self._stored,
            sha256=self._hash.hexdigest(),
            chunk_size=self._chunk_size,
        )

    def _store_next(self) -> None:
        self._store_chunk(self._stored // self._chunk_size, bytes(self._buffer[: self._pending]))
        self._stored += self._pending
        self._pending = 0


def _chunk_name(name: str, index: int) -> str:
    return f"{name}.{index:06}"
