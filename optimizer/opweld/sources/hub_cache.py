"""Models in the Hugging Face cache, where each file is a link out of the model's folder:

    CACHE/REPO/snapshots/REVISION/FILE  ->  CACHE/REPO/blobs/HASH  [->  CACHE/blobs/...]

Loaders refuse such links, so they get a plain copy.
"""

import shutil
import tempfile
from pathlib import Path

from opweld.sources import folders


def plain_copy(graph: Path, scratch: Path) -> Path:
    """The graph file of a copy under `scratch`, or `graph` itself if it is not in the cache."""
    home = graph.parent.resolve()
    repo = next((place.parent for place in home.parents if place.name == "snapshots"), None)
    if repo is None or not (repo / "blobs").is_dir():
        return graph
    scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="cached-", dir=scratch))
    blobs = repo / "blobs", repo.parent / "blobs"
    for file in folders.model_files(graph, blobs):
        copy, content = folder / file.relative_to(graph.parent), file.resolve()
        copy.parent.mkdir(parents=True, exist_ok=True)
        if any(map(content.is_relative_to, (home, *blobs))):
            shutil.copyfile(content, copy)
        else:
            # Any other link stays one, and is judged as it would be anywhere.
            copy.symlink_to(content)
    return folder / graph.name
