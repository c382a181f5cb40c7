"""Runs a job's child process, and watches its stages, its time and its memory."""

import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from opweld_worker import sandbox
from opweld_worker.errors import CrashError, MemoryLimitError, TimeLimitError, WorkerDiskError
from opweld_worker.lease import MAX_LINE, Lease
from opweld_worker.processes import ProcessGroup
from opweld_worker.records import Outcome
from opweld_worker.results import check_plain
from opweld_worker.stores import readable
from opweld_worker.workspace import Workspace

# Stages that measure time, and so take turns on a node.
TIMED_STAGES = ("search", "benchmark")
_POLL_SECONDS = 0.2
_MAX_STAGE_BYTES = 200
_MAX_OUTCOME_BYTES = 2**20
_NO_ROOM_BYTES = 2**16
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|File too large")


@dataclass
class Supervisor:
    lease: Lease
    seconds: float
    memory: int
    # Raises when the attempt must stop.
    check: Callable[[], None]

    def run(self, workspace: Workspace) -> Outcome:
        """Returns once the child and all that it started are dead."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, ProcessGroup() as group:
            with theirs:
                child = _start_child(group, workspace, theirs.fileno())
            reader = threading.Thread(target=self._copy_output, args=[child.stdout], daemon=True)
            reader.start()
            self._watch(group, child, ours)
        reader.join(1)
        # A child that dies while its worker is being stopped is not the model's fault.
        if child.returncode:
            self.check()
        return self._outcome(workspace, child.returncode)

    def _copy_output(self, output: IO[bytes]) -> None:
        with output:
            while line := output.readline(MAX_LINE):
                self.lease.log(line.decode(errors="replace").rstrip())

    def _watch(
        self, group: ProcessGroup, child: subprocess.Popen[bytes], channel: socket.socket
    ) -> None:
        channel.settimeout(_POLL_SECONDS)
        deadline = time.monotonic() + self.seconds
        while child.poll() is None:
            self.check()
            self._check_limits(group, deadline)
            with suppress(TimeoutError, subprocess.TimeoutExpired, ConnectionError):
                if stage := channel.recv(_MAX_STAGE_BYTES).decode(errors="replace"):
                    deadline += self._enter(stage)
                    channel.send(b"go")
                else:
                    child.wait(_POLL_SECONDS)

    def _enter(self, stage: str) -> float:
        """Returns how long the job waited for its turn, which is not held against it."""
        self.lease.enter(stage, timed=stage in TIMED_STAGES)
        waited = 0.0
        while self.lease.waits_for_turn:
            self.check()
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
            self.lease.try_renew()
        return waited

    def _check_limits(self, group: ProcessGroup, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise TimeLimitError(
                f"the job was still in stage {self.lease.stage!r} after its time limit of "
                f"{self.seconds:g} s (OPWELD_JOB_SECONDS)"
            )
        if (used := group.resident_bytes()) > self.memory:
            raise MemoryLimitError(
                f"the job used {readable(used)} in stage {self.lease.stage!r}, past its memory "
                f"limit of {readable(self.memory)} (OPWELD_JOB_MEMORY)"
            )

    def _outcome(self, workspace: Workspace, status: int) -> Outcome:
        outcome = _read_outcome(workspace) if status == 0 else None
        if outcome and not outcome.error:
            return outcome
        # TensorFlow, ONNX Runtime and the compiler each fail in their own way on a full disk.
        message = outcome.error.message if outcome and outcome.error else ""
        if _FULL_DISK.search(message) or shutil.disk_usage(workspace.root).free < _NO_ROOM_BYTES:
            raise WorkerDiskError
        if outcome is None:
            raise CrashError(
                f"the job's process crashed in stage {self.lease.stage!r}: {_cause(status)}; "
                "its log may say more"
            )
        return outcome


def _read_outcome(workspace: Workspace) -> Outcome | None:
    if workspace.outcome.exists():
        check_plain(workspace.outcome)
        with workspace.outcome.open("rb") as file, suppress(ValidationError):
            return Outcome.model_validate_json(file.read(_MAX_OUTCOME_BYTES))
    return None


def _start_child(
    group: ProcessGroup, workspace: Workspace, channel: int
) -> subprocess.Popen[bytes]:
    child = group.start(
        [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "opweld_worker.child",
            str(workspace.root),
            str(channel),
        ],
        cwd=workspace.root,
        env=sandbox.environment(workspace.root),
        pass_fds=[channel],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    # If the machine runs out of memory first, the kernel should pick the job.
    with suppress(OSError):
        Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
    return child


def _cause(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status} and no result"
    if status == -signal.SIGKILL:
        return "it was killed (SIGKILL), most likely because the machine ran out of memory"
    return f"{signal.strsignal(-status)} (signal {-status})"
