"""Confines a job's process, in case a model gets past screening or exploits TensorFlow.

The worker starts the child with `environment(folder)`, and the child calls `confine(folder)`
before it imports TensorFlow. Whatever the child starts is confined too.
"""

import contextlib
import os
import shutil
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import landlockpy
from landlockpy import AccessFS, RestrictFlag, Ruleset, Scope

import opweld
from opweld.kernels.toolchain import PATHS, SHARED_KERNELS, cache_folder, find_compiler
from opweld_worker import privileges

# By name, since no pattern tells a secret from a setting.
_INHERITED = (
    *("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"),
    *("CXX", "OPWELD_CROSS_COMPILE", "OPWELD_ISA", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS", "TF_XLA_FLAGS", "XLA_FLAGS"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "ONEDNN_MAX_CPU_ISA"),
)
_SYSTEM_CODE = [
    Path(prefix, name)
    for prefix in ("/", "/usr", "/usr/local")
    for name in ("bin", "lib", "lib64", "libexec", "include", *(f"{m}-linux-gnu" for m in PATHS))
]
_SYSTEM_FACTS = (
    *("/proc/self", "/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/fs/cgroup"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/os-release", "/etc/mime.types"),
    *("/usr/share/zoneinfo", "/dev/urandom", "/dev/random", "/dev/zero"),
)

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR
_RUN = _READ | AccessFS.EXECUTE
_WRITE = (
    _READ
    | (AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.REFER)
    | (AccessFS.MAKE_REG | AccessFS.MAKE_DIR | AccessFS.MAKE_SYM)
    | (AccessFS.REMOVE_FILE | AccessFS.REMOVE_DIR)
)
_OF_FILES = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | AccessFS.EXECUTE
# The first version lets no file move between folders, and a job's results have to.
_OLDEST_ABI = 2


def available() -> bool:
    """Whether this kernel, and any container around us, lets Landlock confine a job."""
    try:
        return landlockpy.abi_version() >= _OLDEST_ABI
    except OSError:
        return False


def environment(folder: Path) -> dict[str, str]:
    """The variables for a child that works in `folder`, where this makes its home and its cache."""
    home = folder.resolve() / ".sandbox"
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    shared_kernels = cache_folder().resolve() / "kernels"
    # Landlock can allow only a folder that exists, and the worker may be about to fill it.
    with contextlib.suppress(OSError):
        shared_kernels.mkdir(parents=True, exist_ok=True)
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    if entries := _python_path():
        inherited["PYTHONPATH"] = os.pathsep.join(map(str, entries))
    return inherited | {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "OPWELD_CACHE_DIR": str(home / "cache"),
        # A job may compile what is missing, but cannot plant a library for the jobs after it.
        SHARED_KERNELS: str(shared_kernels),
        # Or the working folder, which may hold uploads or secrets, would count as code.
        "PYTHONSAFEPATH": "1",
        "PYTHONUSERBASE": site.getuserbase(),
    }


def confine(folder: Path, readable: Iterable[Path] = ()) -> str:
    """Leaves this process `folder` to write, and its code and `readable` to read, for good.

    Returns a sentence for the job's log, which says what could not be confined.
    """
    if "tensorflow" in sys.modules:
        raise RuntimeError("confine() must come before TensorFlow, whose threads would escape it")
    privileges.drop_capabilities()
    has_landlock = available()
    if has_landlock:
        _apply_landlock(folder, readable)
    files = (
        f"Files are confined by Landlock (ABI {landlockpy.abi_version()})"
        if has_landlock
        else "Landlock is unavailable, so files are NOT confined"
    )
    if privileges.forbid_sockets():
        return f"{files}; sockets are forbidden by seccomp."
    return f"{files}; seccomp is unavailable, so sockets are NOT all forbidden."


def _apply_landlock(folder: Path, readable: Iterable[Path]) -> None:
    # A ruleset denies every right that the kernel knows, those on ports too, unless it is allowed.
    with Ruleset(scoped=Scope.ABSTRACT_UNIX_SOCKET | Scope.SIGNAL) as ruleset:
        ruleset.allow_path(folder, _WRITE)
        _allow(ruleset, [Path(os.devnull)], _WRITE)
        _allow(ruleset, _code(), _RUN)
        _allow(ruleset, [*map(Path, _SYSTEM_FACTS), *readable], _READ)
        # TensorFlow aborts without /proc/self/cmdline, and a rule cannot name a future process.
        # Landlock still hides the memory, environment and open files of those outside.
        _allow(ruleset, [Path("/proc")], AccessFS.READ_FILE)
        ruleset.restrict(RestrictFlag.TSYNC)


def _allow(ruleset: Ruleset, paths: Iterable[Path], access: AccessFS) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            ruleset.allow_path(path, access if path.is_dir() else access & _OF_FILES)


def _code() -> Iterator[Path]:
    yield from _SYSTEM_CODE
    yield from map(Path, [sys.executable, *sys.path, *opweld.__path__])
    yield Path(__file__).parent
    # Some installers link packages in from elsewhere.
    for folder in site.getsitepackages():
        yield from filter(Path.is_symlink, Path(folder).glob("*"))
    for prefix in (sys.prefix, sys.base_prefix):
        yield from (Path(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg"))
    for name in ("LD_LIBRARY_PATH", SHARED_KERNELS):
        yield from map(Path, filter(None, os.environ.get(name, "").split(os.pathsep)))
    for compiler in filter(None, map(find_compiler, PATHS)):
        yield Path(shutil.which(compiler[0]) or compiler[0])


def _python_path() -> list[Path]:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [Path(entry).resolve() for entry in entries if entry]
