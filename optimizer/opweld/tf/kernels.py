"""Writes the native ops as an object file, to be linked into TensorFlow Serving."""

import argparse
import sys
from pathlib import Path

from opweld.errors import CompilerError
from opweld.kernels.build import write_object

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m opweld.tf.kernels", description=__doc__)
    parser.add_argument("out", type=Path, help="the file to write, such as opweld_ops.o")
    try:
        write_object(parser.parse_args().out)
    except CompilerError as error:
        sys.exit(f"Error: {error}")
