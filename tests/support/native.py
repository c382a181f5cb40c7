"""Builds the C++ arithmetic tests, which know nothing of TensorFlow.

A test is one `native/*_test.cc`. It is linked with the sources that share a stem with the headers
it includes, so `core/softmax.h` brings in `core/softmax.cc` and `core/softmax.simd.cc`.
"""

import platform
from dataclasses import dataclass
from pathlib import Path

from opweld.kernels import toolchain

FOLDER = Path(__file__).parents[1] / "optimizer/kernels/native"
NATIVE_TESTS = sorted(FOLDER.glob("*_test.cc"))
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1")
# The exit code of a test program that was asked for a path which the CPU cannot run.
UNSUPPORTED = 77


@dataclass(frozen=True)
class Sample:
    """A plan, its inputs and the right outputs. See `samples()` in each `samples/*.py`."""

    plan: object
    inputs: list
    outputs: list
    rtol: float = 1e-4
    atol: float = 1e-5


def linked_sources(*roots):
    sources = list(roots)
    for source in sources:
        for header in toolchain.included_files(source):
            siblings = (header.with_suffix(".cc"), header.with_suffix(".simd.cc"))
            sources += [path for path in siblings if path.exists() and path not in sources]
    return sources


def build_test(test, machine=None, compile_flags=(), link_flags=()):
    """The test program, which takes the name of a vector path as its argument."""
    return build_program(test.stem, linked_sources(test), machine, compile_flags, link_flags)


def build_program(name, sources, machine=None, compile_flags=(), link_flags=()):
    machine = machine or platform.machine()
    units = toolchain.units_of(sources, machine, compile_flags)
    key = toolchain.digest([*link_flags, *(unit.key() for unit in units)])

    def link(out):
        objects = toolchain.compile_units(units)
        toolchain.run_compiler(machine, [*link_flags, *objects, "-pthread", "-o", out])

    return toolchain.cached(f"tests/{name}-{key}", link)
