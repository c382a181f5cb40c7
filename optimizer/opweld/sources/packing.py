"""Makes one file of a model that is several, for upload."""

import tarfile
from pathlib import Path

from opweld.errors import ModelError
from opweld.sources import folders, hub_cache
from opweld.sources.limits import Limits


def pack(path: Path, scratch: Path) -> Path:
    """`path` if it stands alone, else a tar in `scratch` of the model and nothing beside it.

    The same model gives the same bytes, whatever its files' times and owners.
    """
    if not path.exists():
        raise ModelError(f"{str(path)!r} does not exist")
    try:
        graph = folders.graph_file_in(path, Limits(), repr(str(path))) if path.is_dir() else path
        if not graph.is_file():
            raise ModelError(f"{str(graph)!r} is neither a file nor a folder")
        graph = hub_cache.plain_copy(graph, scratch)
        if graph.name in folders.SAVED_MODEL_FILES:
            folders.check_saved_model(graph.parent, Limits())
        files = folders.model_files(graph)
        if len(files) == 1:
            return graph
        name = path.resolve().name if path.is_dir() else path.stem
        return _write_tar(files, graph.parent, scratch / f"{name}.tar")
    except OSError as error:
        raise ModelError(f"cannot pack {str(error.filename or path)!r}: {error.strerror}") from None


def _write_tar(files: list[Path], root: Path, archive: Path) -> Path:
    with tarfile.TarFile(archive, "w", copybufsize=2**20) as tar:
        for path in files:
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(member, content)
    return archive
