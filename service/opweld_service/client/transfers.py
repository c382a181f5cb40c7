"""Files on their way to and from the service."""

import hashlib
import io
import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import httpx

from opweld.errors import ConfigError
from opweld_service.client.connection import Connection
from opweld_service.client.errors import ServiceError
from opweld_service.schemas import Result

# Hears the bytes done and the bytes in all.
Progress = Callable[[int, int], object]


def open_file(path: Path) -> io.FileIO:
    try:
        file = io.FileIO(path)
    except OSError as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if not file.seekable():
        file.close()
        raise ConfigError(f"{str(path)!r} is a pipe, which cannot be sent again after a failure")
    return file


class Upload(io.BufferedReader):
    """A file that reports how far it has been read."""

    def __init__(self, file: io.RawIOBase, progress: Progress | None = None) -> None:
        super().__init__(file)
        self.filename = Path(self.name).name.encode(errors="replace").decode()
        self.size = self.seek(0, os.SEEK_END)
        self.seek(0)
        self._progress = progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self.tell(), self.size)
        return chunk


class Download(io.RawIOBase):
    """A result as it arrives. It resumes after each break, and checks the SHA-256 at the end."""

    def __init__(
        self, connection: Connection, path: str, result: Result, progress: Progress | None
    ) -> None:
        self._connection = connection
        self._path = path
        self._result = result
        self._progress = progress
        self._chunks: Generator[bytes, None, None] | None = None
        self._unread = memoryview(b"")
        self._received = 0
        self._hash = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        if not self._unread:
            self._unread = memoryview(self._receive())
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def finish(self) -> None:
        """Receives whatever is left, and so checks the whole."""
        while self._receive():
            pass

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()
        super().close()

    def _receive(self) -> bytes:
        if self._received >= self._result.size:
            if self._hash.hexdigest() != self._result.sha256:
                message = "the download does not have the result's SHA-256"
                raise ServiceError(message, "bad_checksum")
            return b""
        chunk = self._connection.persist(self._next_chunk)
        self._hash.update(chunk)
        self._received += len(chunk)
        if self._progress:
            self._progress(self._received, self._result.size)
        return chunk

    def _next_chunk(self) -> bytes:
        # A stream that fails is dropped, so that the next try asks for the rest.
        chunks, self._chunks = self._chunks or self._request_rest(), None
        chunk = next(chunks)
        self._chunks = chunks
        return chunk

    def _request_rest(self) -> Generator[bytes, None, None]:
        headers = {"Accept-Encoding": "identity"}
        if self._received:
            headers["Range"] = f"bytes={self._received}-"
        with self._connection.http.stream("GET", self._path, headers=headers) as response:
            # A proxy may ignore the range.
            is_rest = self._connection.accept(response).status_code == httpx.codes.PARTIAL_CONTENT
            known = 0 if is_rest else self._received
            for chunk in response.iter_raw():
                if len(chunk) > known:
                    yield chunk[known:]
                known = max(known - len(chunk), 0)
        raise httpx.ReadError("the download ended early")
