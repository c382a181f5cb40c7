"""Stores a job's output folder. The child wrote it, so nothing in it is trusted."""

import gzip
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

from opweld.errors import OutputError
from opweld_worker.artifacts import BLOCK, ArtifactWriter
from opweld_worker.records import Artifact

RESULT = "result.tar.gz"
REPORT_JSON = "report.json"
REPORT_HTML = "report.html"


def check_plain(path: Path) -> None:
    """A link would make the worker, which is not confined, read a file for the child."""
    if path.is_symlink() or not (path.is_file() or path.is_dir()):
        raise OutputError(f"the job left {path.name!r}, which is not a plain file or folder")


def store_results(out: Path, writer_for: Callable[[str], ArtifactWriter]) -> dict[str, Artifact]:
    check_plain(out)
    paths = sorted(out.rglob("*"))
    for path in paths:
        check_plain(path)

    archive = writer_for(RESULT)
    _pack(out, paths, cast(IO[bytes], archive))
    stored = {RESULT: archive.finish()}
    for name in (REPORT_JSON, REPORT_HTML):
        writer = writer_for(name)
        with (out / name).open("rb") as report:
            shutil.copyfileobj(report, writer)
        stored[name] = writer.finish()
    return stored


def _pack(out: Path, paths: list[Path], destination: IO[bytes]) -> None:
    # Level 0: nearly all of a result is weights, which hardly compress.
    with (
        gzip.GzipFile(fileobj=destination, mode="wb", compresslevel=0, mtime=0) as stream,
        tarfile.TarFile(fileobj=stream, mode="w", dereference=True, copybufsize=BLOCK) as tar,
    ):
        for path in paths:
            tar.add(path, path.relative_to(out), recursive=False, filter=_anonymous)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    mode = 0o755 if member.isdir() else 0o644
    return member.replace(uid=0, gid=0, uname="", gname="", mode=mode, deep=False)
