"""The processes that `opweld serve` keeps alive."""

import logging
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from opweld_worker.cluster import repeating

logger = logging.getLogger(__name__)

STOP_SECONDS = 30
_RESTART_SECONDS = 2


@contextmanager
def kept_running(
    name: str, start: Callable[[], subprocess.Popen[bytes]], patience: float
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a process, starts it again whenever it dies, and stops it on the way out."""
    process = start()

    def revive() -> None:
        nonlocal process
        if (status := process.poll()) is not None:
            logger.warning("%s ended with status %d; starting it again", name, status)
            process = start()

    try:
        with repeating(revive, _RESTART_SECONDS):
            yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
