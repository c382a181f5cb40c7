"""Fills the worker's kernel cache, which confined jobs can read but not write. A job that starts
before this is done takes what is ready, and compiles the rest for itself."""

import logging
import os
from typing import get_args

from opweld.errors import CompilerError
from opweld.kernels.build import Library, build
from opweld.kernels.libraries import machines
from opweld_worker.logs import configure_logging

if __name__ == "__main__":
    configure_logging("WARNING")
    os.nice(10)
    try:
        for library in get_args(Library):
            for machine in machines():
                build(library, machine)
    except CompilerError as error:
        logging.warning("jobs that need native kernels will fail: %s", error)
