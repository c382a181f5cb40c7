"""Finds the one model in a folder."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from opweld.errors import ModelError, UnsafeModelError
from opweld.sources import formats
from opweld.sources.archives import is_litter
from opweld.sources.limits import Limits

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
SAVED_MODEL_FOLDERS = ("variables", "assets", "assets.extra")
# These describe the original's graph, its Python objects, or an earlier run of ours.
_OUTDATED = {
    *SAVED_MODEL_FILES,
    "fingerprint.pb",
    "keras_metadata.pb",
    "report.json",
    "report.html",
}
# A larger file in the root is no setting, but something like another copy of the model.
_LARGEST_ROOT_FILE_BYTES = 16 * 2**20


def graph_file_in(folder: Path, limits: Limits, label: str) -> Path:
    """The file with the model's graph. Of numbered versions, the highest one's."""
    files = list(_files(folder, limits, label))
    graphs = sorted(filter(_is_named_as_model, files)) or sorted(filter(_is_graph, files))
    if not graphs:
        raise ModelError(f"{label} holds no model: {_what_instead(folder, files)}")
    if latest := _latest_version(graphs):
        return latest
    listed = ", ".join(repr(str(graph.relative_to(folder))) for graph in graphs[:5])
    raise ModelError(f"{label} holds {len(graphs)} models ({listed}); give one of them")


def root_files(folder: Path, linked: Sequence[Path] = ()) -> list[Path]:
    """What a server may read beside a SavedModel's graph, such as batching_params.pbtxt.

    A link counts if it leads into `folder` or one of `linked`.
    """
    return sorted(
        path
        for path in folder.iterdir()
        if path.name not in _OUTDATED
        and not path.name.startswith(".")
        and path.is_file()
        and any(map(path.resolve().is_relative_to, (folder.resolve(), *linked)))
        and path.stat().st_size <= _LARGEST_ROOT_FILE_BYTES
    )


def model_files(graph: Path, linked: Sequence[Path] = ()) -> list[Path]:
    """The graph file, and those beside it that belong to the model."""
    folder, files = graph.parent, {graph}
    if graph.name in SAVED_MODEL_FILES:
        files.update(root_files(folder, linked))
        for part in SAVED_MODEL_FOLDERS:
            files.update(walk(folder / part, Limits(), "the model"))
    elif formats.kind_of(graph) == "onnx":
        # A file that is missing or outside is left for the loader to name.
        names = formats.external_data(graph)
        inside = (folder / n for n in names if not n.is_absolute() and ".." not in n.parts)
        files.update(filter(os.path.isfile, inside))
    return sorted(files)


def check_saved_model(folder: Path, limits: Limits) -> None:
    """Refuses weights and assets that are not what they seem."""
    for part in SAVED_MODEL_FOLDERS:
        for path in walk(folder / part, limits, "the model", with_litter=True):
            name = str(path.relative_to(folder))
            if part != "variables" and not path.resolve().is_relative_to(folder.resolve()):
                raise UnsafeModelError(f"{name!r} is a link that leaves the model's folder")
            if not path.is_file():
                raise ModelError(f"{name!r} is neither a file nor a link to one")
            if formats.is_lfs_pointer(path):
                raise ModelError(f"{name!r} is {formats.describe(path)}")


def walk(folder: Path, limits: Limits, label: str, with_litter: bool = False) -> Iterator[Path]:
    """All below `folder` but folders. Links inside it are listed, not followed."""
    pending, count = [folder] if folder.is_dir() else [], 0
    while pending:
        parent = pending.pop()
        limits.check("nesting", len(parent.relative_to(folder).parts), label)
        with os.scandir(parent) as entries:
            for entry in entries:
                count += 1
                limits.check("files", count, label)
                if is_litter(entry.name) and not with_litter:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    pending.append(parent / entry.name)
                else:
                    yield parent / entry.name


def _files(folder: Path, limits: Limits, label: str) -> Iterator[Path]:
    """The files that could be a model. A SavedModel's folder has only one, whatever it holds."""
    if own := _saved_model_file(folder):
        yield own
        return
    paths = list(walk(folder, limits, label))
    homes = {path.parent for path in paths if path.name in SAVED_MODEL_FILES}
    # A version may be a link to a folder elsewhere.
    homes |= {path for path in paths if path.name.isdecimal() and path.is_dir()}
    for home in homes:
        if homes.isdisjoint(home.parents) and (own := _saved_model_file(home)):
            yield own
    yield from (path for path in paths if path.is_file() and homes.isdisjoint(path.parents))


def _saved_model_file(folder: Path) -> Path | None:
    return next((folder / name for name in SAVED_MODEL_FILES if (folder / name).is_file()), None)


def _is_named_as_model(path: Path) -> bool:
    """Servers keep their configs in .pb and .pbtxt files too, so content decides for those."""
    if path.name in SAVED_MODEL_FILES or path.suffix == ".onnx":
        return True
    return path.suffix in (".pb", ".pbtxt") and _is_graph(path)


def _is_graph(path: Path) -> bool:
    return formats.kind_of(path) is not None


def _latest_version(graphs: list[Path]) -> Path | None:
    """The last of graphs that each lie in another numbered folder of one parent."""
    if len(graphs) == 1:
        return graphs[0]
    parent = Path(os.path.commonpath(graphs))
    homes = {graph: graph.relative_to(parent).parts[0] for graph in graphs}
    # An exporter writes into temp-VERSION, and renames that once it is done.
    done = {graph: home for graph, home in homes.items() if not home.startswith("temp-")}
    if done and len(set(done.values())) == len(done) and all(map(str.isdecimal, done.values())):
        return max(done, key=lambda graph: int(done[graph]))
    return None


def _what_instead(folder: Path, files: list[Path]) -> str:
    for path in sorted(files, key=lambda file: -file.stat().st_size):
        if what := formats.describe(path):
            return f"{str(path.relative_to(folder))!r} is {what}"
    if any(path.suffix == ".index" for path in files):
        return "it has a checkpoint but no saved_model.pb; export a SavedModel"
    return "no SavedModel, frozen graph or ONNX file is in it" if files else "it is empty"
