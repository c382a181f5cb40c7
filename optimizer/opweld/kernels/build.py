"""Builds the op libraries. Importing this does not import TensorFlow.

A library is the `.cc` files that `_SOURCES` lists for it.
"""

import importlib.util
import platform
import subprocess
from dataclasses import replace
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

Library = Literal["ops", "kunpeng", "onnx"]

_SOURCES: dict[Library, tuple[str, ...]] = {
    "ops": ("core/**/*.cc", "tensorflow/*.cc", "tensorflow/ops/*.cc"),
    "kunpeng": ("core/*.cc", "tensorflow/*.cc", "tensorflow/kunpeng/*.cc"),
    "onnx": ("core/**/*.cc", "onnxruntime/*.cc"),
}

_FRAMEWORK = "libtensorflow_framework.so.2"
_LINK_FLAGS = ("-shared", "-s", "-Wl,-z,nodelete", "-Wl,-z,noexecstack", "-pthread")


def build(library: Library, machine: str = platform.machine()) -> Path:
    """The path of `libopweld_<library>.so` for `machine`, compiled now unless it is cached."""
    units = _units(library, machine)
    exports = SOURCES / ("onnxruntime" if library == "onnx" else "tensorflow") / "exports.map"
    key = digest([*_LINK_FLAGS, exports.read_bytes(), *(unit.key() for unit in units)])

    def link(out: Path) -> None:
        inputs: list[str | Path] = ["-Xlinker", f"--version-script={exports}"]
        inputs += compile_units(units)
        if library != "onnx":
            inputs += ["-Wl,--no-as-needed", _framework_stub(machine), "-Wl,--as-needed"]
        run_compiler(machine, [*_LINK_FLAGS, *inputs, "-o", out])

    return cached(f"{machine}-{key}/libopweld_{library}.so", link)


def write_object(out: Path) -> None:
    """The native ops as one object file, for a server that links its ops in."""
    machine = platform.machine()
    objects = compile_units(_units("ops", machine))
    run_compiler(machine, ["-r", "-nostdlib", "-Wl,--force-group-allocation", *objects, "-o", out])
    # Or the server could call our copy of an inline function, built for a wider instruction set.
    subprocess.run(["objcopy", "--keep-global-symbol=opweld_registered_ops", out], check=True)


def _units(library: Library, machine: str) -> list[Unit]:
    sources = [file for pattern in _SOURCES[library] for file in SOURCES.glob(pattern)]
    units = units_of(sources, machine, ["-DOPWELD_LIBRARY"])
    binding = SOURCES / "tensorflow"
    return [_with_tensorflow(u) if u.source.is_relative_to(binding) else u for u in units]


def _with_tensorflow(unit: Unit) -> Unit:
    """Only the binding can see TensorFlow's headers."""
    headers = _tensorflow_headers()
    api_version = digest([(headers / "tensorflow/c/kernels.h").read_bytes()])
    return replace(unit, flags=(*unit.flags, f"-DOPWELD_KERNEL_API={api_version}"), include=headers)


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
