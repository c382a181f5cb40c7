"""The first release, taken from git history, to hold later ones to its promises.

done = first_release.run("-m", "opweld_service", "optimize", model, "-o", out)
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.support.shared import REPOSITORY

COMMIT = "d88460f"
_PACKAGES = ("optimizer", "worker", "service")


@cache
def _checkout():
    archive = subprocess.run(["git", "archive", COMMIT], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone's history lacks {COMMIT}")
    folder = tempfile.TemporaryDirectory(prefix="opweld-first-release-")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder.name, filter="data")
    return folder


def folder():
    return Path(_checkout().name)


def environment(**more):
    """In which Python imports the first release's packages instead of ours."""
    path = os.pathsep.join(str(folder() / package) for package in _PACKAGES)
    return {**os.environ, "PYTHONPATH": path, **more}


def run(*arguments, check=True, **variables):
    """Runs Python with these arguments on the first release's code."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=folder(),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
