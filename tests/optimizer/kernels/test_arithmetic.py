import platform
import subprocess

import pytest

from opweld.kernels.toolchain import PATHS
from tests.support.native import NATIVE_TESTS, SANITIZERS, UNSUPPORTED, build_test


@pytest.mark.parametrize("path", PATHS[platform.machine()])
@pytest.mark.parametrize("test", NATIVE_TESTS, ids=lambda test: test.stem)
def test_under_sanitizers(test, path):
    program = build_test(test, compile_flags=SANITIZERS, link_flags=SANITIZERS)
    done = subprocess.run([program, path], capture_output=True, text=True, check=False)
    if done.returncode == UNSUPPORTED:
        pytest.skip(f"this CPU has no {path}")
    assert done.returncode == 0, done.stdout + done.stderr
