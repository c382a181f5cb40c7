"""How to load a result, from inside the output folder."""

import shlex
from collections.abc import Collection
from pathlib import PurePosixPath

from opweld.report.schema import Report, Usage

XLA_FLAG = "--xla_cpu_compilation_enabled"

_SAVED_MODEL = """\
session = tf.compat.v1.Session(graph=tf.Graph())
meta_graph = tf.compat.v1.saved_model.load(session, {tags!r}, {path!r})
signature = meta_graph.signature_def[{signature!r}]
"""
_FROZEN_GRAPH = """\
with tf.Graph().as_default() as graph, open({path!r}, "rb") as file:
    tf.import_graph_def(tf.compat.v1.GraphDef.FromString(file.read()), name="")
session = tf.compat.v1.Session(graph=graph)
"""
_SERVING = """\
mkdir -p /models/model && cp -r {path} /models/model/1
tensorflow_model_server --model_name=model --model_base_path=/models/model {flags}
"""
_KUNPENG = "# Needs a Kunpeng build of TensorFlow Serving, which has the KP ops."
_NATIVE = """\
# Needs a server built with opweld's ops linked in.
# For a stock server, optimize with --target portable."""


def usage(report: Report, op_libraries: Collection[str], xla: bool) -> list[Usage]:
    """Python first, and last the way that a server takes. `op_libraries` are the user's own."""
    if report.model.kind == "onnx":
        return [Usage(title="Python", code=_onnx_runtime(report))]
    ways = [Usage(title="Python", code=_python(report))]
    if report.model.kind == "saved_model":
        ways.append(Usage(title="TensorFlow Serving", code=_serving(report, op_libraries, xla)))
    return ways


def _library_paths(report: Report) -> list[str]:
    """As Python expressions."""
    names = sorted({PurePosixPath(library).name for library in report.libraries})
    escaped = (name.replace("{", "{{").replace("}", "}}") for name in names)
    return [f"f{'./lib/{platform.machine()}/' + name!r}" for name in escaped]


def _onnx_runtime(report: Report) -> str:
    paths = _library_paths(report)
    lines = ["import platform"] * bool(paths) + ["import onnxruntime", ""]
    lines.append("options = onnxruntime.SessionOptions()")
    lines += [f"options.register_custom_ops_library({path})" for path in paths]
    lines.append(f"session = onnxruntime.InferenceSession({report.model_path!r}, options)\n")
    return "\n".join(lines)


def _python(report: Report) -> str:
    paths = _library_paths(report)
    lines = ["import platform"] * bool(paths) + ["import tensorflow as tf", ""]
    lines += [f"tf.load_op_library({path})" for path in paths]
    names = list(report.model.signatures)
    signature = "serving_default" if "serving_default" in names or not names else names[0]
    template = _SAVED_MODEL if report.model.kind == "saved_model" else _FROZEN_GRAPH
    lines.append(
        template.format(path=report.model_path, tags=report.model.tags, signature=signature)
    )
    return "\n".join(lines)


def _serving(report: Report, op_libraries: Collection[str], xla: bool) -> str:
    flags = [XLA_FLAG] if xla else []
    if report.model.tags != ["serve"]:
        flags.append(f"--saved_model_tags={','.join(report.model.tags)}")
    theirs = [path for path in report.libraries if PurePosixPath(path).name in op_libraries]
    lines = [f"# The server needs the ops of {path!r}: link them into it." for path in theirs]
    if len(report.libraries) > len(theirs):
        lines.append(_KUNPENG if report.target == "kunpeng" else _NATIVE)
    lines.append(_SERVING.format(path=report.model_path, flags=shlex.join(flags)).rstrip())
    return "\n".join(lines)
