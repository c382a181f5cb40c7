"""Unpacks archives that nobody vouches for.

Members are written one by one as plain files. Symbolic links are made last, so nothing is ever
written through one.
"""

import errno
import gzip
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from opweld.errors import LimitError, ModelError, OutputError, UnsafeModelError
from opweld.sources import compression, formats
from opweld.sources.limits import Limits

_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_UTF8_NAME = 0x800
_CHUNK = 2**20
_MOST_GROWTH = 200
_HEADER_BYTES_PER_FILE = 4096
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_DISK_ERRORS = (*FULL_DISK, errno.EROFS, errno.EACCES)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)
# What the standard library raises on a header that makes no sense.
_NONSENSE = (ValueError, NotImplementedError, RecursionError, OverflowError, IndexError)


def is_archive(path: Path) -> bool:
    opening = formats.head(path, tarfile.BLOCKSIZE)
    return opening.startswith((*_ZIP, *compression.OPENINGS)) or _is_tar(opening)


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that macOS, Git or Jupyter leaves among the user's."""
    return name.startswith("._") or name in {"__MACOSX", ".DS_Store", ".git", ".ipynb_checkpoints"}


def unpack(archive: Path, folder: Path, limits: Limits) -> None:
    """Unpacks a zip, a tar (compressed or not) or one compressed file into an empty `folder`."""
    with _filling(folder, limits, archive.stat().st_size) as destination:
        if formats.head(archive, 4).startswith(_ZIP):
            _unpack_zip(archive, destination)
        else:
            with compression.expanded(archive) as stream:
                _unpack_stream(stream, destination)


def unpack_arriving(tar_gz: Iterator[bytes], size: int, folder: Path, limits: Limits) -> None:
    """Unpacks a tar.gz of `size` bytes from its pieces."""
    with _filling(folder, limits, size) as destination:
        _unpack_tar(cast(IO[bytes], compression.Gunzipped(tar_gz)), destination)


@contextmanager
def _filling(folder: Path, limits: Limits, packed_bytes: int) -> Iterator["_Destination"]:
    destination = _Destination(folder.resolve(), limits, packed_bytes)
    try:
        yield destination
        destination.make_links()
    except (*_DAMAGE, *_NONSENSE) as error:
        raise ModelError(f"the archive is truncated or damaged: {error}") from None
    except OSError as error:
        if error.errno in _DISK_ERRORS:
            raise OutputError(f"cannot unpack the archive: {error.strerror}") from None
        raise ModelError(f"the archive cannot be unpacked: {error.strerror or error}") from None


class _Destination:
    """The folder being filled, and what has been spent of the limits."""

    def __init__(self, folder: Path, limits: Limits, packed_bytes: int) -> None:
        self.folder = folder
        self.limits = limits
        self._packed_bytes = packed_bytes
        self._files = 0
        self._bytes = 0
        self._links: dict[Path, str] = {}

    def admit(self, name: str, size: int) -> Path | None:
        """Where a member goes, or None for litter."""
        self._files += 1
        self.limits.check("files", self._files, "the archive")
        self._spend(size)
        return self._place(name)

    def _place(self, name: str) -> Path | None:
        path = PurePosixPath(name.replace("\\", "/"))  # Some Windows tools write backslashes.
        if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:[/\\]", name):
            raise UnsafeModelError(f"the path {name[:200]!r} leaves the archive")
        self.limits.check("nesting", len(path.parts), "the archive")
        return None if any(map(is_litter, path.parts)) else self.folder / path

    def write(self, path: Path, content: IO[bytes]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)

    def hard_link(self, path: Path, target: str) -> None:
        # tar stores a file that it was given twice as a link to itself.
        if (original := self._place(target)) and original != path:
            self._spend(original.stat().st_size)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            path.hardlink_to(original)

    def link(self, path: Path, target: str) -> None:
        self._links[path] = target

    def make_links(self) -> None:
        for path, target in self._links.items():
            self._check_inside(path, path.parent)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)
        # Only now is it settled where a link that goes through another one ends.
        for path in self._links:
            self._check_inside(path, path)
            self._spend(path.stat().st_size if path.is_file() else 0)

    def _check_inside(self, link: Path, place: Path) -> None:
        try:
            end = os.path.realpath(place, strict=os.path.lexists(place))
        except OSError:
            end = None
        if end is None or not Path(end).is_relative_to(self.folder):
            raise UnsafeModelError(
                f"the link {str(link.relative_to(self.folder))[:200]!r} leaves the archive: "
                f"it points to {self._links[link][:200]!r}"
            )

    def _spend(self, size: int) -> None:
        if size < 0:
            raise ValueError("a file has a negative size")
        self._bytes += size
        self.limits.check("unpacked_bytes", self._bytes, "the archive")
        # A tar has no index, so a bomb of many members would otherwise be found only slowly.
        if self._bytes > max(self.limits.unpacked_bytes // 4, _MOST_GROWTH * self._packed_bytes):
            raise LimitError(
                f"the archive unpacks to {self._bytes:,} bytes or more, "
                f"over {_MOST_GROWTH} times its size (limit: unpacked_bytes)"
            )


class _Metered:
    """A file that refuses reads past a ceiling. `zipfile` and `tarfile` believe the sizes in an
    archive's headers, and would hold a header of any size in memory."""

    def __init__(self, file: IO[bytes], largest_read: int, ceiling: int) -> None:
        self._file = file
        self._largest_read = largest_read
        self.ceiling = ceiling
        self.last_read = b""

    def read(self, size: int = -1) -> bytes:
        if size > self._largest_read or self._file.tell() > self.ceiling:
            raise LimitError("the archive's list of files is too large (limit: files)")
        self.last_read = self._file.read(size)
        return self.last_read

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _unpack_zip(archive: Path, destination: _Destination) -> None:
    largest_read = _CHUNK + 512 * destination.limits.files
    with (
        archive.open("rb") as file,
        _open_zip(_Metered(file, largest_read, archive.stat().st_size)) as zipped,
    ):
        _refuse_framework_files(zipped.namelist())
        # All sizes are known beforehand, and `zipfile` reads no more than a member declares.
        places = [(m, destination.admit(_name(m), m.file_size)) for m in zipped.infolist()]
        for member, path in places:
            if path is None or member.filename.endswith(("/", "\\")):
                continue
            _check_readable(member)
            with zipped.open(member) as content:
                if stat.S_ISLNK(member.external_attr >> 16):
                    destination.link(path, os.fsdecode(content.read(4096)))
                else:
                    destination.write(path, content)


def _open_zip(file: _Metered) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(cast(IO[bytes], file))
    except zipfile.BadZipFile:
        raise EOFError("its list of files, at the end, cannot be read") from None


def _name(member: zipfile.ZipInfo) -> str:
    """Zip's default encoding is code page 437, but `zip` on Linux writes UTF-8 with no flag."""
    if not member.flag_bits & _UTF8_NAME:
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _check_readable(member: zipfile.ZipInfo) -> None:
    if member.flag_bits & 1:
        raise ModelError("the archive is protected by a password")
    # `zipfile` expands the other methods without a bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ModelError("the zip is compressed with another method than Deflate; pack it again")


def _refuse_framework_files(names: list[str]) -> None:
    """Keras and PyTorch save their models as zips."""
    if {"config.json", "metadata.json"} <= set(names) and "model.weights.h5" in names:
        raise ModelError(f"the file is {formats.KERAS_ADVICE}")
    files = {name.partition("/")[2] for name in names}
    if {"data.pkl", "version"} <= files or {"byteorder", ".data/version"} <= files:
        raise ModelError(f"the file is {formats.PYTORCH_ADVICE}")


def _is_tar(opening: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(opening, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _unpack_stream(stream: IO[bytes], destination: _Destination) -> None:
    is_tar = _is_tar(stream.read(tarfile.BLOCKSIZE))
    stream.seek(0)
    if is_tar:
        _unpack_tar(stream, destination)
        return
    with (destination.folder / "model").open("wb") as file:
        for chunk in _chunks(stream):
            size = file.tell() + len(chunk)
            destination.limits.check("graph_bytes", size, "the compressed file")
            destination.limits.check("unpacked_bytes", size, "the archive")
            file.write(chunk)


def _unpack_tar(file: IO[bytes], destination: _Destination) -> None:
    stream = _Metered(file, largest_read=4 * _CHUNK, ceiling=8 * _CHUNK)
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as tar:
        for member in tar:
            path = destination.admit(member.name, member.size)
            stream.ceiling += _HEADER_BYTES_PER_FILE + (0 if member.issparse() else member.size)
            stream.ceiling += sum(size for _, size in cast(Any, member.sparse) or ())
            if path is not None and not member.isdir():
                _unpack_member(tar, member, path, destination)
    # `tarfile` takes a missing or damaged header for the end.
    if stream.last_read != bytes(tarfile.BLOCKSIZE):
        raise EOFError("its end marker is missing")
    for _ in _chunks(cast(IO[bytes], stream)):  # The checksum is compared at the very end.
        pass


def _unpack_member(
    tar: tarfile.TarFile, member: tarfile.TarInfo, path: Path, destination: _Destination
) -> None:
    if member.isreg():
        destination.write(path, cast(IO[bytes], tar.extractfile(member)))
    elif member.issym():
        destination.link(path, member.linkname)
    elif member.islnk():
        destination.hard_link(path, member.linkname)
    else:
        raise UnsafeModelError(f"{member.name[:200]!r} in the archive is a device or a pipe")


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(_CHUNK), b"")
