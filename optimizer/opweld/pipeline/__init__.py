"""Load, rewrite, save, verify, time and report: the steps that every model format shares."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opweld.config import Config, validate_config
from opweld.report import Report

if TYPE_CHECKING:
    from opweld.sources import Limits

# What `progress` hears, in order, each at most once. All timing lies between "benchmark" and
# "report".
STAGES = ("load", "sample", "rewrite", "verify", "benchmark", "search", "report")

_Path = str | PathLike[str]


def optimize(
    model: _Path,
    out: _Path,
    config: Config | Mapping[str, Any] | None = None,
    *,
    requests: _Path | None = None,
    recipes: Sequence[_Path] = (),
    op_libraries: Sequence[_Path] = (),
    force: bool = False,
    progress: Callable[[str], object] | None = None,
    limits: "Limits | None" = None,
) -> Report:
    """Writes a faster model with the same outputs into the folder `out`, with its report.

    `requests` is a JSON, CSV, Parquet, TFRecord or .npz file to verify and time with. `force`
    replaces an `out` that is in use. `progress` is called as each stage begins, and may block.
    Raises `OpweldError`, and then leaves `out` as it was.
    """
    # Imported here so that `import opweld` needs no NumPy.
    from opweld.pipeline.job import Job, run

    job = Job(
        Path(model),
        Path(out),
        validate_config(config),
        requests=None if requests is None else Path(requests),
        recipes=[Path(path) for path in recipes],
        op_libraries=[Path(path) for path in op_libraries],
        force=force,
        limits=limits,
    )
    return run(job, progress or (lambda stage: None))
