"""Makes every contender of one case: `python -m benchmarks.speed.prepare CASE WORK`."""

import subprocess
import sys
from pathlib import Path

import opweld
from benchmarks.speed.cases import ONNX, SLIM, TARGETS, Case, Result
from opweld.measure.requests import read_bodies

_OPSET = 17
_CONVERSION_SECONDS = 120


def _tf2onnx(case: Case, out: Path) -> list[str]:
    request = read_bodies(case.requests)[0]
    if case.source.kind == "saved_model":
        signature = request.get("signature_name", "serving_default")
        model = ["--saved-model", str(case.source.path), "--signature_def", signature]
    else:
        inputs, outputs = ",".join(request["inputs"]), ",".join(case.about["outputs"])
        model = ["--graphdef", str(case.source.path), "--inputs", inputs, "--outputs", outputs]
    return ["tf2onnx.convert", *model, f"--opset={_OPSET}", f"--output={out}"]


def main(case: Case, work: Path) -> None:
    result, out = Result(format=case.source.format), work / "peer.onnx"
    for target in TARGETS[result.format]:
        try:
            config = case.config(target=target)
            opweld.optimize(case.source.path, work / target, config, requests=case.requests)
        except opweld.OpweldError as error:
            result.failures[target] = str(error)
    is_onnx = result.format == "onnx"
    command = ["onnxslim", str(case.source.path), str(out)] if is_onnx else _tf2onnx(case, out)
    try:
        subprocess.run([sys.executable, "-m", *command], check=True, timeout=_CONVERSION_SECONDS)
    except subprocess.SubprocessError:
        tool = command[0].partition(".")[0]
        result.failures[SLIM if is_onnx else ONNX] = f"{tool} does not convert it"
    result.write(work)


if __name__ == "__main__":
    main(Case(Path(sys.argv[1])), Path(sys.argv[2]))
