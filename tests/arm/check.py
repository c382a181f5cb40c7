"""`make test-arm`: optimizes models here, and serves them in the aarch64 wheels under qemu.

python -m tests.arm.check FOLDER        FOLDER is what scripts/arm_root.sh filled
"""

import sys
import tempfile
from pathlib import Path

from tests.runtimes.onnx_trial import assert_same_elsewhere
from tests.runtimes.trial import optimized
from tests.support.onnx_features import matrix_requests, one_matrix
from tests.support.onnx_graphs import Optimized

if __name__ == "__main__":
    arm = Path(sys.argv[1]).resolve()
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", arm / "root"]
    python, site = [*emulator, arm / "root/usr/bin/python3"], str(arm / "site")
    with tempfile.TemporaryDirectory() as work:
        model, feeds = one_matrix(), next(f for f in matrix_requests() if len(f["x"]) > 1)
        fused = Optimized(model, "fuse_columns", "dense", target="onnxruntime").proto
        assert any(node.op_type.startswith("Opweld") for node in fused.graph.node)
        version = assert_same_elsewhere(
            model, fused, feeds, Path(work), python, "aarch64", PYTHONPATH=site
        )
        print(f"The same outputs from ONNX Runtime {version} on aarch64")
        runtime = optimized(Path(work), ["native", "kunpeng"]).run(python, PYTHONPATH=site)
    assert runtime.endswith("aarch64")
    print(f"The same outputs from {runtime}")
