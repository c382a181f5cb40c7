"""Writes the native ops as an object file, to be linked into TensorFlow Serving."""

import argparse
import shutil
import sys
from pathlib import Path

from opweld.errors import CompilerError
from opweld.kernels.build import build

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m opweld.tf.kernels", description=__doc__)
    parser.add_argument("out", type=Path, help="the file to write, such as opweld_ops.o")
    try:
        out = parser.parse_args().out
        shutil.copyfile(build("object"), out)
    except (CompilerError, OSError) as error:
        sys.exit(f"Error: {error}")
