"""Says which libraries a graph's ops need, and puts them beside a saved model."""

import os
import platform
import shutil
from collections.abc import Iterable
from pathlib import Path

from opweld.kernels.build import Library, build, came_built
from opweld.kernels.toolchain import PATHS, find_compiler

_PREFIXES: dict[Library, str] = {"ops": "Opweld", "kunpeng": "KP"}


def is_own_op(name: str) -> bool:
    return name.startswith(tuple(_PREFIXES.values()))


def libraries_for(op_names: Iterable[str]) -> list[Library]:
    names = set(op_names)
    return [
        library
        for library, prefix in _PREFIXES.items()
        if any(name.startswith(prefix) for name in names)
    ]


def machines() -> list[str]:
    """This machine, and each other that can be built for, unless OPWELD_CROSS_COMPILE is 0."""
    here = platform.machine()
    if os.environ.get("OPWELD_CROSS_COMPILE") == "0":
        return [here]
    others = (machine for machine in PATHS if machine != here)
    return [here, *(other for other in others if find_compiler(other) or came_built(other))]


def install_for(op_names: Iterable[str], folder: Path) -> None:
    """Copies the libraries that these ops need to `folder/lib/<machine>/`."""
    for library in libraries_for(op_names):
        install(library, folder)


def install(library: Library, folder: Path, subfolder: str = "lib") -> None:
    for machine in machines():
        built = build(library, machine)
        destination = folder / subfolder / machine
        destination.mkdir(parents=True, exist_ok=True)
        shutil.copy(built, destination)
