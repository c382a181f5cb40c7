"""`opweld verify`: sends real traffic through an original and its result, and compares them."""

import os
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from opweld.errors import OutputError
from opweld.replay.schema import Replay, validate_options

_Path = str | PathLike[str]


def verify(
    model: _Path,
    out: _Path,
    requests: _Path,
    *,
    label: str | None = None,
    signature: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    batch_size: int | None = None,
    benchmark: bool = True,
    op_libraries: Sequence[_Path] = (),
    html: _Path | None = None,
    progress: Callable[[int, float], object] | None = None,
) -> Replay:
    """Replays every row of `requests` through `model` and through its result in `out`.

    It loads the result's libraries, and so runs their code. `html` is where to write the page.
    `progress` hears the rows done and their share of the file. Outputs that differ make `passed`
    false; `OpweldError` means that the two could not be compared.
    """
    # Imported here so that `import opweld` needs no NumPy.
    from opweld.replay.job import Job, run

    options = validate_options(
        label=label,
        signature=signature,
        rtol=rtol,
        atol=atol,
        batch_size=batch_size,
        benchmark=benchmark,
    )
    if html is not None:
        _check_page(Path(html), Path(model), Path(out), Path(requests))
    job = Job(Path(model), Path(out), Path(requests), options, list(map(Path, op_libraries)))
    replay, page = run(job, progress or (lambda rows, share: None))
    if html is not None:
        try:
            Path(html).write_text(page, "utf-8")
        except OSError as error:
            raise OutputError(f"cannot write {html}: {error.strerror}") from None
    return replay


def _check_page(html: Path, *inputs: Path) -> None:
    """Fails before the replay, and not after it."""
    if any(html.resolve() == path.resolve() for path in inputs):
        raise OutputError(f"{html} is an input; choose another file for the page")
    if html.is_dir() or not os.access(html if html.exists() else html.parent, os.W_OK):
        raise OutputError(f"cannot write {html}: it must be a file in a writable folder")
