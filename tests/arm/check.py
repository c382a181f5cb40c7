"""`make test-arm`: optimizes a model here, and serves it in the aarch64 wheel under qemu.

python -m tests.arm.check FOLDER        FOLDER is what scripts/arm_root.sh filled
"""

import sys
import tempfile
from pathlib import Path

from tests.runtimes.trial import optimized

if __name__ == "__main__":
    arm = Path(sys.argv[1]).resolve()
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", arm / "root"]
    with tempfile.TemporaryDirectory() as work:
        trial = optimized(Path(work), ["native", "kunpeng"])
        runtime = trial.run([*emulator, arm / "root/usr/bin/python3"], PYTHONPATH=str(arm / "site"))
    assert runtime.endswith("aarch64")
    print(f"The same outputs from {runtime}")
