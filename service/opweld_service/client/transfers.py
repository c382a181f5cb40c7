"""Files on their way to and from the service."""

import hashlib
import io
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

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
        super().__init__(file, buffer_size=2**20)
        self.filename = Path(self.name).name.encode(errors="replace").decode()
        self.size = self.seek(0, os.SEEK_END)
        self.seek(0)
        self._progress = progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        if self._progress:
            self._progress(self.tell(), self.size)
        return chunk


def download(
    connection: Connection, path: str, result: Result, progress: Progress | None
) -> Generator[bytes, None, None]:
    """A result as it arrives. It resumes after each break, and checks the SHA-256 at the end."""
    received, digest = 0, hashlib.sha256()
    answer: Iterator[bytes] | None = None

    def receive() -> bytes:
        nonlocal answer
        # An answer that fails is dropped, so that the next try asks for the rest.
        chunks, answer = answer or _request_from(connection, path, received), None
        chunk, answer = next(chunks), chunks
        return chunk

    while received < result.size:
        digest.update(chunk := connection.persist(receive))
        received += len(chunk)
        if progress:
            progress(received, result.size)
        yield chunk
    if digest.hexdigest() != result.sha256:
        raise ServiceError("the download does not have the result's SHA-256", "bad_checksum")


def _request_from(connection: Connection, path: str, start: int) -> Iterator[bytes]:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with connection.http.stream("GET", path, headers=headers) as response:
        # A proxy may ignore the range.
        is_rest = connection.accept(response).status_code == httpx.codes.PARTIAL_CONTENT
        known = 0 if is_rest else start
        for chunk in response.iter_raw():
            if len(chunk) > known:
                yield chunk[known:]
            known = max(known - len(chunk), 0)
    raise httpx.ReadError("the download ended early")
