"""Makes one file of a model that is several, for upload."""

import bisect
import io
import itertools
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opweld.errors import ModelError
from opweld.sources import folders, hub_cache
from opweld.sources.limits import Limits


def pack(path: Path, scratch: Path) -> io.RawIOBase:
    """`path` if it stands alone, else a tar of the model and nothing beside it. It has a `name`.

    The same model gives the same bytes, whatever its files' times and owners.
    """
    if not path.exists():
        raise ModelError(f"{str(path)!r} does not exist")
    try:
        graph = folders.graph_file_in(path, Limits(), repr(str(path))) if path.is_dir() else path
        if not graph.is_file():
            raise ModelError(f"{str(graph)!r} is neither a file nor a folder")
        graph = hub_cache.plain_copy(graph, scratch)
        if graph.name in folders.SAVED_MODEL_FILES:
            folders.check_saved_model(graph.parent, Limits())
        files = folders.model_files(graph)
        if len(files) == 1:
            return io.FileIO(graph)
        name = path.resolve().name if path.is_dir() else path.stem
        return _Joined(f"{name}.tar", list(_tar_pieces(files, graph.parent)))
    except OSError as error:
        raise _unreadable(error, path) from None


def pack_result(folder: Path) -> io.RawIOBase:
    """A tar of a job's output folder, without the libraries, which a service never loads."""
    try:
        parts = [part for part in folder.iterdir() if part.name not in ("lib", "serving")]
        paths = (path for part in parts for path in (part, *part.rglob("*")))
        files = sorted(path for path in paths if path.is_file() and path.suffix != ".html")
        return _Joined(f"{folder.resolve().name}.tar", list(_tar_pieces(files, folder)))
    except OSError as error:
        raise _unreadable(error, folder) from None


def _unreadable(error: OSError, path: Path) -> ModelError:
    return ModelError(f"cannot pack {str(error.filename or path)!r}: {error.strerror}")


def _tar_pieces(files: list[Path], root: Path) -> Iterator[tuple[bytes | Path, int]]:
    """Each with its size. They are the bytes that `tarfile` would write."""
    written = 0
    for path in files:
        member = tarfile.TarInfo(path.relative_to(root).as_posix())
        with path.open("rb") as file:
            member.size = file.seek(0, os.SEEK_END)
        header, padding = member.tobuf(), -member.size % tarfile.BLOCKSIZE
        yield header, len(header)
        yield path, member.size
        yield bytes(padding), padding
        written += len(header) + member.size + padding
    ending = 2 * tarfile.BLOCKSIZE
    ending += -(written + ending) % tarfile.RECORDSIZE
    yield bytes(ending), ending


class _Joined(io.RawIOBase):
    """Pieces that read as one file, so that gigabytes need no copy on disk."""

    def __init__(self, name: str, pieces: list[tuple[bytes | Path, int]]) -> None:
        self.name = name
        self._pieces = [piece for piece, _ in pieces]
        self._starts = [0, *itertools.accumulate(size for _, size in pieces)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._starts[-1])[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        index = bisect.bisect_right(self._starts, self._position) - 1
        if index >= len(self._pieces):
            return 0
        size = min(len(buffer), self._starts[index + 1] - self._position)
        buffer[:size] = _read(self._pieces[index], self._position - self._starts[index], size)
        self._position += size
        return size


def _read(piece: bytes | Path, start: int, size: int) -> bytes:
    if isinstance(piece, bytes):
        return piece[start : start + size]
    try:
        with piece.open("rb", buffering=0) as file:
            file.seek(start)
            data = file.read(size)
    except OSError as error:
        raise _unreadable(error, piece) from None
    if len(data) < size:
        raise ModelError(f"{str(piece)!r} changed while it was being sent")
    return data
