"""Builds the op libraries. Importing this does not import TensorFlow."""

import importlib.util
import platform
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from opweld.errors import CompilerError
from opweld.kernels.linking import FRAMEWORK, link, link_key
from opweld.kernels.toolchain import (
    SOURCES,
    Unit,
    cached,
    compile_units,
    digest,
    prebuilt,
    run_compiler,
    units_of,
)

Library = Literal["ops", "preload", "object", "kunpeng", "onnx"]


@dataclass(frozen=True)
class _Product:
    file: str
    # Patterns of source files, and the linker's list of what to export.
    sources: tuple[str, ...]
    exports: str = "tensorflow/exports.map"
    needed: tuple[str, ...] = ()


_CORE = "core/**/*.cc"
_BINDING = "tensorflow/*.cc"
_OPS = (_CORE, _BINDING, "tensorflow/ops/*.cc")
_LINKED = "tensorflow/start/linked.cc"
_PRODUCTS: dict[Library, _Product] = {
    "ops": _Product("libopweld_ops.so", (*_OPS, _LINKED), needed=(FRAMEWORK,)),
    "preload": _Product(
        "libopweld_preload.so",
        (*_OPS, "tensorflow/start/preloaded.cc"),
        "tensorflow/start/preloaded.map",
    ),
    "object": _Product("opweld_ops.o", (*_OPS, _LINKED)),
    "kunpeng": _Product(
        "libopweld_kunpeng.so",
        ("core/*.cc", _BINDING, "tensorflow/kunpeng/*.cc", _LINKED),
        needed=(FRAMEWORK,),
    ),
    "onnx": _Product("libopweld_onnx.so", (_CORE, "onnxruntime/*.cc"), "onnxruntime/exports.map"),
}


def build(library: Library, machine: str = platform.machine()) -> Path:
    """The path of the library for `machine`, compiled now unless it is cached or came built."""
    product, units = _PRODUCTS[library], _units(library, machine)

    def make(out: Path) -> None:
        objects = compile_units([_with_headers(unit) for unit in units])
        if library == "object":
            _join(machine, objects, out)
        else:
            link(machine, objects, SOURCES / product.exports, product.needed, out)

    return cached(_cache_name(library, machine, units), make)


def came_built(machine: str) -> bool:
    """Whether this installation has that machine's libraries without a compiler."""
    return prebuilt(_cache_name("ops", machine, _units("ops", machine))) is not None


def _units(library: Library, machine: str) -> list[Unit]:
    patterns = _PRODUCTS[library].sources
    return units_of([file for pattern in patterns for file in SOURCES.glob(pattern)], machine)


def _cache_name(library: Library, machine: str, units: list[Unit]) -> str:
    product = _PRODUCTS[library]
    linked = link_key(SOURCES / product.exports, product.needed)
    return f"{machine}-{digest([linked, *(unit.key() for unit in units)])}/{product.file}"


def _with_headers(unit: Unit) -> Unit:
    """Only the binding sees TensorFlow's headers. Its C API is stable, so any release's will do."""
    if not unit.source.is_relative_to(SOURCES / "tensorflow"):
        return unit
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise CompilerError("the kernels need TensorFlow's headers, but it is not installed")
    return replace(unit, include=Path(spec.origin).parent / "include")


def _join(machine: str, objects: list[Path], out: Path) -> None:
    """Makes one object file, for a server that links its ops in."""
    run_compiler(machine, ["-r", "-nostdlib", "-Wl,--force-group-allocation", *objects, "-o", out])
    # Or the server could call our copy of an inline function, built for a wider instruction set.
    objcopy = run_compiler(machine, ["-print-prog-name=objcopy"]).strip()
    try:
        subprocess.run([objcopy, "--keep-global-symbol=opweld_registered_ops", out], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompilerError(f"the kernels need binutils' objcopy: {error}") from None
