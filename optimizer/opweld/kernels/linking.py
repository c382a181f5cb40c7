"""Links a library so that it is tied neither to this machine's glibc nor to one TensorFlow.

A linker records the newest version of each symbol that the libraries at hand have, and the result
then loads nowhere older. So ours is linked against stand-ins, which have the right names and next
to nothing else. `core/old_systems.cc` defines what an old system lacks altogether.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from opweld.kernels.toolchain import cached, digest, run_compiler

FRAMEWORK = "libtensorflow_framework.so.2"

_FLAGS = ("-shared", "-s", "-nodefaultlibs", "-Wl,-z,nodelete,-z,noexecstack,--no-as-needed")
# Before glibc 2.34, threads and `dlsym` had libraries of their own.
_SYSTEM = (
    *("libstdc++.so.6", "libm.so.6", "libgcc_s.so.1"),
    *("libpthread.so.0", "libdl.so.2", "libc.so.6"),
)
# Without a version a symbol means its oldest, which for these is slower or has another layout.
_FAST_MATH = {"GLIBC_2.27": ("expf", "exp2f", "logf", "log2f", "powf")}
_CONDITIONS = ("init", "destroy", "signal", "broadcast", "wait", "timedwait")
_VERSIONS: dict[tuple[str, str], Mapping[str, Sequence[str]]] = {
    ("x86_64", "libc.so.6"): {
        "GLIBC_2.3.2": tuple(f"pthread_cond_{name}" for name in _CONDITIONS),
        "GLIBC_2.14": ("memcpy",),
    },
    ("x86_64", "libm.so.6"): _FAST_MATH,
    ("aarch64", "libm.so.6"): _FAST_MATH,
}


def link_key(exports: Path, needed: Sequence[str]) -> str:
    return digest([*_FLAGS, *_SYSTEM, *needed, repr(_VERSIONS), exports.read_bytes()])


def link(
    machine: str, objects: Sequence[Path], exports: Path, needed: Sequence[str], out: Path
) -> None:
    """`needed` names the libraries to load besides the system's."""
    stubs = [_stub(machine, n, _VERSIONS.get((machine, n), {})) for n in (*needed, *_SYSTEM)]
    script = ("-Xlinker", f"--version-script={exports}")
    run_compiler(machine, [*_FLAGS, *script, *objects, *stubs, "-lgcc", "-o", out])


def _stub(machine: str, soname: str, versions: Mapping[str, Sequence[str]]) -> Path:
    def make(out: Path) -> None:
        source, script = out.with_suffix(".c"), out.with_suffix(".map")
        source.write_text("".join(f"void {n}() {{}}" for names in versions.values() for n in names))
        script.write_text("".join(f"{v} {{ {'; '.join(ns)}; }};" for v, ns in versions.items()))
        flags = ["-shared", "-nostdlib", "-fno-builtin", f"-Wl,-soname,{soname}"]
        flags += ["-Xlinker", f"--version-script={script}"] if versions else []
        run_compiler(machine, [*flags, "-x", "c", source, "-o", out])

    return cached(f"{machine}-stub-{digest([repr(versions)])}/{soname}", make)
