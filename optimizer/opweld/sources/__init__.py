"""From whatever a user hands over to the model in it. Imports neither TensorFlow nor ONNX."""

import shutil
import tempfile
from pathlib import Path

from opweld.errors import ModelError, OutputError
from opweld.sources import archives, folders, formats, hub_cache
from opweld.sources.limits import Limits
from opweld.sources.source import Source

__all__ = ["Limits", "locate"]


def locate(path: Path, scratch: Path, limits: Limits | None = None) -> Source:
    """The model that `path` is or holds. Archives are unpacked under `scratch`."""
    limits = limits or Limits()
    try:
        return _locate(path, scratch, limits)
    except OSError as error:
        if error.errno in archives.FULL_DISK:
            raise OutputError(f"cannot copy the model: {error.strerror}") from None
        raise ModelError(f"cannot read {str(error.filename or path)!r}: {error.strerror}") from None


def _locate(path: Path, scratch: Path, limits: Limits) -> Source:
    label = repr(path.name or str(path))
    if not path.exists():
        raise ModelError(f"{str(path)!r} does not exist")
    if path.is_dir():
        graph, label = _graph_in(path, limits, label)
    elif not path.is_file():
        raise ModelError(f"{label} is neither a file nor a folder")
    elif archives.is_archive(path):
        folder = _new_folder(scratch)
        archives.unpack(path, folder, limits)
        graph, label = _graph_in(folder, limits, "the archive")
        return _source(graph, scratch, limits, label)
    else:
        graph = path
    return _source(hub_cache.plain_copy(graph, scratch), scratch, limits, label)


def _graph_in(folder: Path, limits: Limits, label: str) -> tuple[Path, str]:
    """The graph file, and what messages call it."""
    graph = folders.graph_file_in(folder, limits, label)
    return graph, repr(str(graph.relative_to(folder)))


def _source(graph: Path, scratch: Path, limits: Limits, label: str) -> Source:
    kind = formats.kind_of(graph)
    if kind is None:
        what = formats.describe(graph) or (
            "not a SavedModel, a frozen graph, an ONNX model, or a zip or tar of one"
        )
        raise ModelError(f"{label} is {what}")
    formats.check_graph(graph, kind, limits, label)
    if kind != "saved_model":
        return Source(kind, graph)
    expected_name = "saved_model.pbtxt" if formats.is_text(graph) else "saved_model.pb"
    if graph.name != expected_name:
        graph = Path(shutil.copyfile(graph, _new_folder(scratch) / expected_name))
    folders.check_saved_model(graph.parent, limits)
    return Source(kind, graph.parent)


def _new_folder(scratch: Path) -> Path:
    scratch.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="source-", dir=scratch))
