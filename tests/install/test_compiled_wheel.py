import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.shared import REPOSITORY

_INSTALL_ALL = """
import pathlib, typing
from opweld.kernels.build import Library
from opweld.kernels.libraries import install
for library in typing.get_args(Library):
    install(library, pathlib.Path("out"))
"""


@pytest.mark.skipif(not os.environ.get("OPWELD_TEST_WHEEL"), reason="see `make test-wheel`")
def test_it_gives_every_library_for_both_machines_without_a_compiler(tmp_path):
    command = [sys.executable, REPOSITORY / "scripts/build_wheel.py", tmp_path / "dist"]
    with zipfile.ZipFile(Path(subprocess.check_output(command, text=True).strip())) as wheel:
        wheel.extractall(tmp_path / "site")
    bare = {"PATH": "", "PYTHONPATH": "site", "OPWELD_CACHE_DIR": "cache"}
    subprocess.run([sys.executable, "-c", _INSTALL_ALL], env=bare, cwd=tmp_path, check=True)
    for machine, number in {"x86_64": 62, "aarch64": 183}.items():
        files = list((tmp_path / "out/lib" / machine).iterdir())
        assert [file.read_bytes()[18] for file in files] == [number] * 5
    assert not (tmp_path / "cache").exists()
