"""`make test-runtimes`: serves results on each TensorFlow release, and on an old Linux.

python -m tests.runtimes.check FOLDER [RELEASE | systems | onnx]...     FOLDER keeps the installs
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import venv
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf

import opweld
from tests.runtimes.trial import optimized
from tests.support.loader import TENSORFLOW, TEXTS, build_loader, export_ranker, run_loader
from tests.support.serving import serve_in_cpp

RELEASES = [f"2.{minor}" for minor in range(15, 23)]
HERE = platform.machine()
# Packages of conda-forge, for x86-64. The last is the libstdc++ of manylinux_2_28.
OLD_TOOLS = ("gxx_linux-64=9.5", "sysroot_linux-64=2.28")
NEW_TOOLS = ("gxx_linux-64=16", "sysroot_linux-64=2.39")
OLD_LIBRARIES = ("libstdcxx-ng=8", "libgcc-ng=8")
ONNXRUNTIME_CPP = ("onnxruntime-cpp=1.24.2=*cpu",)
OLDEST_ONNXRUNTIME = ("onnxruntime==1.17.3", "numpy<2")


class NotInstalledError(Exception):
    pass


def installed(folder, command):
    if not (folder / ".installed").exists():
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise NotInstalledError(" ".join(done.stderr.split())[-200:])
        (folder / ".installed").touch()
    return folder


def tensorflow_of(release, folder):
    """That release's Python, and its package's folder."""
    if tf.__version__.startswith(f"{release}."):
        return sys.executable, TENSORFLOW
    venv.create(folder / release, symlinks=True)
    python = folder / release / "bin/python"
    package = "tensorflow-cpu" if HERE == "x86_64" else "tensorflow"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    installed(folder / release, [*pip, f"{package}=={release}.*"])
    return python, next((folder / release).glob("lib/*/site-packages/tensorflow"))


def conda(packages, folder):
    if HERE != "x86_64" or not shutil.which("micromamba"):
        raise NotInstalledError("it needs micromamba on x86-64")
    prefix = folder / "-".join(packages).replace("=", "-").replace("*", "")
    return installed(
        prefix, ["micromamba", "create", "-yp", prefix, "-c", "conda-forge", *packages]
    )


def in_onnxruntime(folder):
    """Runs the binding's tests, with what those of them need that are otherwise skipped."""
    oldest = folder / "onnxruntime-1.17"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", oldest]
    variables = {
        "OPWELD_TEST_OLDEST_ONNXRUNTIME": installed(oldest, [*pip, *OLDEST_ONNXRUNTIME]),
        "OPWELD_TEST_ONNXRUNTIME_CPP": conda(ONNXRUNTIME_CPP, folder),
    }
    pytest = [sys.executable, "-m", "pytest", "-q", "tests/optimizer/kernels/test_onnxruntime.py"]
    subprocess.run(pytest, env=os.environ | variables, check=True)
    return "the oldest release, the installed one, and C++"


class Checks:
    def __init__(self, folder, work):
        self.folder, self.work = folder, work
        self.days, self.wanted = [], []
        for day in (1, 2):
            source = export_ranker(work, day)
            opweld.optimize(source.path, work / f"day{day}", opweld.Config(benchmark=False))
            self.days.append(work / f"day{day}/model")
            self.wanted.append(serve_in_cpp(source.path, TEXTS))
        self.preload = work / "day1/serving" / HERE / "libopweld_preload.so"

    @cached_property
    def trial(self):
        return optimized(self.work, ["native"])

    def in_python(self, release):
        return self.trial.run([tensorflow_of(release, self.folder)[0]])

    def in_cpp(self, release):
        loader = build_loader(self.work / "loader", tensorflow_of(release, self.folder)[1])
        return self._serve([loader], self.preload)

    def on_old_linux(self, tools):
        """Serves with a library that `tools` built, or this machine's compiler."""
        old, (_, tensorflow) = conda(OLD_TOOLS, self.folder), tensorflow_of("2.15", self.folder)
        compiler = [old / "bin/x86_64-conda-linux-gnu-g++"]
        loader = build_loader(self.work / "loader", tensorflow, compiler=compiler)
        system = old / "x86_64-conda-linux-gnu/sysroot/lib64"
        path = f"{system}:{conda(OLD_LIBRARIES, self.folder)}/lib:{tensorflow}"
        start = [system / "ld-linux-x86-64.so.2", "--inhibit-rpath", "", "--library-path", path]
        return self._serve([*start, loader], self._built_by(tools) if tools else self.preload)

    def _built_by(self, tools):
        prefix = conda(tools, self.folder)
        compiler = prefix / "bin/x86_64-conda-linux-gnu-g++"
        variables = {"CXX": str(compiler), "OPWELD_CACHE_DIR": str(prefix / "opweld-cache")}
        code = "from opweld.kernels.build import build; print(build('preload'), end='')"
        return subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | variables, text=True
        )

    def _serve(self, command, preload):
        np.testing.assert_allclose(run_loader(command, self.days, preload), self.wanted, 1e-4)
        return "the C++ loader, preloaded"


def main(folder, work, chosen):
    checks, failed = Checks(folder, work), False
    rows = [
        (release, check, release)
        for release in RELEASES
        if release in chosen
        for check in (checks.in_python, checks.in_cpp)
    ]
    for tools in ((), OLD_TOOLS, NEW_TOOLS) if "systems" in chosen else ():
        builder = " ".join(tools) or "this machine"
        rows.append((f"glibc 2.28, built by {builder}", checks.on_old_linux, tools))
    if "onnx" in chosen:
        rows.append(("ONNX Runtime", in_onnxruntime, folder))
    for name, check, argument in rows:
        try:
            outcome = f"the same outputs from {check(argument)}"
        except NotInstalledError as error:
            outcome = f"not run, as it cannot be installed: {error}"
        except (AssertionError, RuntimeError, subprocess.CalledProcessError) as error:
            outcome, failed = f"FAILED: {error}", True
        print(f"{name}: {outcome}", flush=True)
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        chosen = sys.argv[2:] or [*RELEASES, "systems", "onnx"]
        sys.exit(main(Path(sys.argv[1]).resolve(), Path(work), chosen))
