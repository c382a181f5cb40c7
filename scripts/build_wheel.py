"""build_wheel.py FOLDER: builds a wheel that also holds the compiled libraries of each machine."""

import sys
import tomllib
from pathlib import Path
from typing import get_args

from hatchling.builders.wheel import WheelBuilder

from opweld.errors import CompilerError
from opweld.kernels.build import Library, build
from opweld.kernels.toolchain import PATHS, PREBUILT

REPOSITORY = Path(__file__).resolve().parents[1]


def build_wheel(folder: str) -> str:
    libraries = [build(library, machine) for library in get_args(Library) for machine in PATHS]
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    # A library's folder is named by the sources' digest, so an edited source is compiled anew.
    project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"] = {
        str(path): f"opweld/kernels/{PREBUILT.name}/{path.parent.name}/{path.name}"
        for path in libraries
    }
    builder = WheelBuilder(str(REPOSITORY), config=project)
    return next(builder.build(directory=folder, versions=["standard"]))


if __name__ == "__main__":
    try:
        print(build_wheel(sys.argv[1]))
    except CompilerError as error:
        sys.exit(f"Error: {error}")
