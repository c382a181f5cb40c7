"""A job's folder on a worker, and what the worker and the child tell each other through it."""

import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel

from opweld.sources import Limits
from opweld_worker.records import Kind

_NAME_BYTES = 200
_NEW_SECONDS = 30


class Task(BaseModel):
    kind: Kind
    options: dict[str, Any]
    # The uploads, by form field.
    files: dict[str, list[Path]]
    limits: Limits
    op_libraries: list[Path]

    @property
    def model(self) -> Path:
        return self.files["model"][0]


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def task(self) -> Path:
        return self.root / "task.json"

    @property
    def outcome(self) -> Path:
        return self.root / "outcome.json"

    @property
    def inputs(self) -> Path:
        return self.root / "in"

    @property
    def out(self) -> Path:
        return self.root / "out"

    def input_path(self, index: int, filename: str) -> Path:
        """A place for an upload. It keeps its name where it can, since messages quote it."""
        name = "".join(c if c.isprintable() and c != "/" else "_" for c in filename)
        name = name.encode()[-_NAME_BYTES:].decode(errors="ignore")
        folder = self.inputs / str(index)
        folder.mkdir(parents=True, exist_ok=True)
        return folder / (name if name.strip(".") else "upload")

    def without_paths(self, message: str) -> str:
        """The uploader knows files by their names, not by where this worker put them."""
        return re.sub(rf"{re.escape(str(self.root))}/(in/\d+/)?", "", message)


@contextmanager
def new_workspace(parent: Path) -> Iterator[Workspace]:
    """A folder that is locked while it is in use, and removed afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix="job-", dir=parent))
    try:
        with FileLock(holder / "lock"):
            (holder / "job").mkdir()
            yield Workspace(holder / "job")
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Removes the folders of workers that were killed."""
    for holder in parent.glob("job-*"):
        with suppress(Timeout, OSError):
            # An empty one may be so new that its worker has yet to lock it.
            if (holder / "job").exists() or time.time() - holder.stat().st_mtime > _NEW_SECONDS:
                with FileLock(holder / "lock", timeout=0):
                    shutil.rmtree(holder, ignore_errors=True)
