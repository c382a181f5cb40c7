"""How to load an ONNX result outside Python."""

import json
from pathlib import PurePosixPath

from opweld.report.schema import Report, Usage

_CPP = """\
// opweld ran the Python lines to verify this result. It did not run these.
#include <onnxruntime_cxx_api.h>

Ort::Env env;
Ort::SessionOptions options;
{libraries}Ort::Session session(env, {path}, options);
"""
_TRITON = """\
# config.pbtxt, with the files of the model in the folder 1/ beside it. Not run on a Triton server.
backend: "onnxruntime"
"""
_TRITON_LIBRARIES = "model_operations {{ op_library_filename: [{libraries}] }}\n"


def other_runtimes(report: Report) -> list[Usage]:
    names = sorted({PurePosixPath(library).name for library in report.libraries})
    paths = [f"lib/{report.environment.arch}/{name}" for name in names]
    calls = "".join(f"options.RegisterCustomOpsLibrary({_quoted(f'./{p}')});\n" for p in paths)
    listed = ", ".join(_quoted(f"/opt/opweld/{path}") for path in paths)
    placing = "# Copy lib/ to /opt/opweld/lib/ on the server.\n"
    triton = _TRITON + (placing + _TRITON_LIBRARIES.format(libraries=listed)) * bool(paths)
    return [
        Usage(title="C++", code=_CPP.format(libraries=calls, path=_quoted(report.model_path))),
        Usage(title="Triton", code=triton),
    ]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
