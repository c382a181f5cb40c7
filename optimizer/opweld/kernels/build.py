"""Builds the op libraries. Importing this does not import TensorFlow.

A library is every `.cc` file under `common/` and under the folder of its own name.
"""

import importlib.util
import platform
import subprocess
from pathlib import Path
from typing import Literal

from opweld.errors import CompilerError
from opweld.kernels.toolchain import (
    SOURCES,
    Unit,
    cached,
    compile_units,
    digest,
    run_compiler,
    units_of,
)

Library = Literal["ops", "kunpeng"]

_FRAMEWORK = "libtensorflow_framework.so.2"
_EXPORTS = SOURCES / "exports.map"
_LINK_FLAGS = ("-shared", "-s", "-Wl,-z,nodelete", "-Wl,-z,noexecstack")


def build(library: Library, machine: str = platform.machine()) -> Path:
    """The path of `libopweld_<library>.so` for `machine`, compiled now unless it is cached."""
    units = _units(library, machine)
    key = digest([*_LINK_FLAGS, _EXPORTS.read_bytes(), *(unit.key() for unit in units)])

    def link(out: Path) -> None:
        objects = compile_units(units)
        framework = ("-Wl,--no-as-needed", _framework_stub(machine), "-Wl,--as-needed")
        exports = ("-Xlinker", f"--version-script={_EXPORTS}")
        run_compiler(machine, [*_LINK_FLAGS, *exports, *objects, *framework, "-o", out])

    return cached(f"{machine}-{key}/libopweld_{library}.so", link)


def write_object(out: Path) -> None:
    """The native ops as one object file, for a server that links its ops in."""
    machine = platform.machine()
    objects = compile_units(_units("ops", machine))
    run_compiler(machine, ["-r", "-nostdlib", "-Wl,--force-group-allocation", *objects, "-o", out])
    # Or the server could call our copy of an inline function, built for a wider instruction set.
    subprocess.run(["objcopy", "--keep-global-symbol=opweld_registered_ops", out], check=True)


def _units(library: Library, machine: str) -> list[Unit]:
    sources = [file for folder in ("common", library) for file in (SOURCES / folder).rglob("*.cc")]
    headers = _tensorflow_headers()
    api_version = digest([(headers / "tensorflow/c/kernels.h").read_bytes()])
    return units_of(sources, machine, [f"-DOPWELD_KERNEL_API={api_version}"], headers)


def _tensorflow_headers() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise CompilerError("the kernels need TensorFlow's headers, but it is not installed")
    return Path(spec.origin).parent / "include"


def _framework_stub(machine: str) -> Path:
    """An empty library with TensorFlow's soname.

    Linking against the real one would record its symbol versions, and tie ours to one release.
    """
    arguments = ("-shared", f"-Wl,-soname,{_FRAMEWORK}", "-x", "c++", "/dev/null")
    return cached(
        f"{machine}-stub/{_FRAMEWORK}", lambda out: run_compiler(machine, [*arguments, "-o", out])
    )
