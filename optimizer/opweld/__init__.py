"""Speeds up TensorFlow and ONNX models, and verifies that their outputs are unchanged."""

from opweld.config import Config
from opweld.errors import OpweldError
from opweld.pipeline import optimize
from opweld.replay import verify
from opweld.replay.schema import Replay
from opweld.report import Report

__all__ = ["Config", "OpweldError", "Replay", "Report", "optimize", "verify"]
