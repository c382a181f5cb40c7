"""Opens what a job wrote: its model, its libraries, and the terms that it was verified on."""

import platform
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from opweld.backend import Source
from opweld.config import Config, validate_config
from opweld.errors import ModelError
from opweld.report.schema import Report
from opweld.sources import Limits, archives, locate
from opweld.strict import explain

_MOST_REPORT_BYTES = 2**26


@dataclass(frozen=True)
class Result:
    source: Source
    # Those for this machine.
    libraries: list[Path]
    # None for a model that came without one.
    report: Report | None

    @property
    def config(self) -> Config:
        """As far as it decides how both models are loaded and compared."""
        if self.report is None:
            return Config()
        kept = ("signatures", "tags", "outputs", "threads", "clients", "rtol", "atol")
        return validate_config({k: v for k, v in self.report.config.items() if k in kept})


def open_result(path: Path, scratch: Path, limits: Limits, with_libraries: bool) -> Result:
    try:
        return _open(path, scratch, limits, with_libraries)
    except OSError as error:
        raise ModelError(f"cannot read {str(error.filename or path)!r}: {error.strerror}") from None


def _open(path: Path, scratch: Path, limits: Limits, with_libraries: bool) -> Result:
    if path.is_file() and archives.is_archive(path):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        archives.unpack(path, folder, limits)
        path = next((found.parent for found in folder.glob("*/report.json")), folder)
    elif path.name in ("model", "model.pb", "model.onnx") and path.exists():
        path = path.parent if (path.parent / "report.json").is_file() else path
    here = Path("lib", platform.machine())
    if not (path / "report.json").is_file():
        libraries = sorted((path / here).glob("*.so")) if with_libraries else []
        return Result(locate(path, scratch, limits), libraries, None)
    report = _read_report(path / "report.json")
    source = locate(_inside(path, report.model_path), scratch, limits)
    if source.kind == "frozen_graph":
        outputs = (name for info in report.model.signatures.values() for name in info.outputs)
        source = replace(source, outputs=tuple(outputs))
    names = [name for name in report.libraries if with_libraries and Path(name).parent == here]
    if with_libraries and report.libraries and not names:
        raise ModelError(
            f"the result has no library for {platform.machine()}; verify it on a machine that "
            "it was built for, or in the service"
        )
    return Result(source, [_inside(path, name) for name in names], report)


def _read_report(path: Path) -> Report:
    with path.open("rb") as file:
        try:
            return Report.model_validate_json(file.read(_MOST_REPORT_BYTES))
        except ValidationError as error:
            raise ModelError(f"the result's report.json is damaged: {explain(error)}") from None


def _inside(folder: Path, name: str) -> Path:
    """By name alone, since a result may be made of links."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ModelError(f"the result's report.json names {name!r:.200}, which is outside it")
    try:
        (folder / name).stat()
    except (OSError, ValueError):
        raise ModelError(f"the result lacks {name!r:.200}, which its report.json names") from None
    return (folder / name).resolve() if name.endswith(".so") else folder / name
