"""How to load a result, from inside the output folder."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from opweld.report.onnx_usage import other_runtimes
from opweld.report.schema import Report, Usage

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
_SERVER = """\
mkdir -p /models/model && cp -r {path} /models/model/1
{preload}tensorflow_model_server --rest_api_port=8501 \\
  --model_name=model --model_base_path=/models/model {flags}"""
_PRELOAD = 'LD_PRELOAD="$PWD/serving/$(uname -m)/libopweld_preload.so" \\\n  '
_OWN_IMAGE = """\
# The build starts the server and checks its answer. opweld has not run a real server itself.
docker build -f serving/Dockerfile -t my-model .
docker run --rm -p 8500:8500 -p 8501:8501 my-model"""
_STOCK_IMAGE = (
    'docker run --rm -p 8500:8500 -p 8501:8501 -v "$PWD/{path}:/models/model/1:ro" '
    "tensorflow/serving {flags}"
)
_KUNPENG = "# Needs a Kunpeng build of TensorFlow Serving, which has the KP ops."


def usage(report: Report, op_libraries: Collection[str], flags: Sequence[str]) -> list[Usage]:
    """Python first, and last the way that a server takes. `op_libraries` are the user's own."""
    if report.model.kind == "onnx":
        return [Usage(title="Python", code=_onnx_runtime(report)), *other_runtimes(report)]
    ways = [Usage(title="Python", code=_python(report))]
    if report.model.kind == "saved_model":
        ways += _serving(report, op_libraries, flags)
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


def _serving(report: Report, op_libraries: Collection[str], flags: Sequence[str]) -> list[Usage]:
    theirs = [path for path in report.libraries if PurePosixPath(path).name in op_libraries]
    has_ours, is_kunpeng = len(report.libraries) > len(theirs), report.target == "kunpeng"
    needs = [
        f"# A stock server cannot load {path!r}. Build one with that library's ops linked in."
        for path in theirs
    ]
    needs += [_KUNPENG] * (has_ours and is_kunpeng)
    preload = _PRELOAD * (has_ours and not is_kunpeng)
    fields = {"path": report.model_path, "flags": shlex.join(flags), "preload": preload}
    server = "\n".join([*needs, _SERVER.format_map(fields).rstrip()])
    ways = [Usage(title="TensorFlow Serving", code=server)]
    if not needs:
        image = _OWN_IMAGE if has_ours else _STOCK_IMAGE.format_map(fields).rstrip()
        ways.append(Usage(title="TensorFlow Serving in Docker", code=image))
    return ways
