"""An ONNX result, served by another Python."""

import os
import platform
import subprocess
import sys

import numpy as np
import onnx

from opweld.kernels.build import build
from tests.support.onnx_graphs import served

SERVE = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1] + "/model.onnx", options)
feeds = dict(numpy.load(sys.argv[1] + "/feeds.npz"))
numpy.savez(sys.argv[1] + "/answer", *session.run(None, feeds))
print(onnxruntime.__version__)
"""


def assert_same_elsewhere(
    model, result, feeds, folder, python=(sys.executable,), machine=None, **variables
):
    """Returns the version of the ONNX Runtime that gave the original's outputs."""
    onnx.save(result, folder / "model.onnx")
    np.savez(folder / "feeds", **feeds)
    command = [*python, "-c", SERVE, folder, build("onnx", machine or platform.machine())]
    version = subprocess.check_output(command, env=os.environ | variables, text=True)
    answers = np.load(folder / "answer.npz").values()
    for got, want in zip(answers, served(model).run(None, feeds), strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)
    return version.strip()
