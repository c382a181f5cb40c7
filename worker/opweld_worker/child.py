"""The process that runs one job: `python -m opweld_worker.child FOLDER CHANNEL_FD`.

It names each stage on the channel and waits for the worker's word to go on.
"""

import faulthandler
import os
import pkgutil
import socket
import sys
import traceback
from pathlib import Path

from opweld.errors import OpweldError
from opweld_worker import sandbox
from opweld_worker.records import Kind, Outcome, Problem
from opweld_worker.workspace import Task, Workspace

# Named, so that they are imported only once the process is confined. Each writes report.json and
# report.html into the output folder, and returns the job's summary.
_RUNNERS: dict[Kind, str] = {
    "optimize": "opweld_worker.optimizing:optimize",
    "extract": "opweld_worker.blocks:extract",
    "match": "opweld_worker.blocks:match",
    "verify": "opweld_worker.verifying:verify",
}
_MAX_MESSAGE = 10_000


def main(folder: str, channel_fd: str) -> None:
    faulthandler.enable()
    workspace = Workspace(Path(folder))
    task = Task.model_validate_json(workspace.task.read_bytes())
    with socket.socket(fileno=int(channel_fd)) as channel:
        print(sandbox.confine(workspace.root, task.op_libraries))

        def progress(stage: str) -> None:
            channel.send(stage.encode())
            channel.recv(16)

        try:
            run = pkgutil.resolve_name(_RUNNERS[task.kind])
            outcome = Outcome(summary=run(task, workspace.out, progress))
        except OpweldError as error:
            outcome = _failure(workspace, error.code, str(error))
        except MemoryError:
            outcome = _failure(workspace, "out_of_memory", "the job ran out of memory")
        except Exception as error:
            traceback.print_exc()
            outcome = _failure(workspace, "internal_error", f"opweld met a bug: {error!r}")
    workspace.outcome.write_text(outcome.model_dump_json(), encoding="utf-8")


def _failure(workspace: Workspace, code: str, message: str) -> Outcome:
    message = workspace.without_paths(message)[:_MAX_MESSAGE]
    # A file name from an archive need not be UTF-8.
    message = message.encode(errors="backslashreplace").decode()
    return Outcome(error=Problem(code=code, message=message))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Tearing TensorFlow down takes seconds, and all is written.
    os._exit(0)
