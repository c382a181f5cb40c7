"""Stores that fsspec reaches: S3, or any other of its file systems.

A bucket gets chunks too, since a killed process would leave a multipart upload behind, unseen.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from opweld.errors import ConfigError
from opweld_worker.errors import UnavailableError
from opweld_worker.settings import Settings
from opweld_worker.stores import FolderStore, Store, store_errors


def open_url(settings: Settings) -> Store:
    options = {"use_listings_cache": False, **settings.store_options}
    try:
        files, root = fsspec.url_to_fs(settings.store, **options)
    except (ValueError, ImportError) as error:
        raise ConfigError(f"invalid OPWELD_STORE: {error}") from None
    if "file" in files.protocol:
        return FolderStore(Path(root), settings.min_free_disk)
    return (S3Store if "s3" in files.protocol else BucketStore)(files, root.rstrip("/"))


class BucketStore:
    chunk_size = FolderStore.chunk_size

    def __init__(self, files: Any, root: str) -> None:
        self._files = files
        self._root = root

    def write(self, folder: str, name: str, data: bytes) -> None:
        with store_errors():
            self._files.pipe_file(f"{self._root}/{folder}/{name}", data)

    def read(self, folder: str, name: str) -> bytes | None:
        with store_errors(), suppress(FileNotFoundError):
            return bytes(self._files.cat_file(f"{self._root}/{folder}/{name}"))
        return None

    def delete(self, folder: str) -> None:
        with store_errors(), suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{folder}", recursive=True)

    def check_room(self, size: int) -> None:
        """A bucket does not say."""

    def ping(self) -> None:
        with store_errors():
            # An empty prefix does not exist in a bucket, so ask about the bucket.
            self._files.info(self._root.partition("/")[0])


class S3Store(BucketStore):
    """Needs rights to its own prefix only. With those, S3 answers 403 about the bucket itself, and
    may about a key that does not exist; so only a listing tells what is there."""

    def read(self, folder: str, name: str) -> bytes | None:
        path = f"{self._root}/{folder}/{name}"
        with store_errors(), suppress(FileNotFoundError):
            try:
                # s3fs would otherwise ask for the size first.
                return bytes(self._files.cat_file(path, max_concurrency=1))
            except PermissionError:
                if self._keys(path, most=1):
                    raise
        return None

    def delete(self, folder: str) -> None:
        """One by one. s3fs's `rm` ignores the errors that S3 lists inside an answer of 200, and
        some servers want rights to the whole bucket for its bulk request."""
        path, deleted = f"{self._root}/{folder}/", None
        with store_errors():
            while keys := self._keys(path):
                if keys == deleted:
                    raise UnavailableError(f"the store still lists {path} after deleting it")
                # Some servers keep a folder as an object too.
                for key in (*keys, path.partition("/")[2]):
                    self._call("delete_object", Key=key)
                deleted = keys

    def ping(self) -> None:
        with store_errors():
            self._keys(f"{self._root}/ping", most=1)

    def _keys(self, path: str, most: int = 1000) -> list[str]:
        found = self._call("list_objects_v2", Prefix=path.partition("/")[2], MaxKeys=most)
        return [entry["Key"] for entry in found.get("Contents", [])]

    def _call(self, operation: str, **arguments: Any) -> Any:
        return self._files.call_s3(operation, Bucket=self._root.partition("/")[0], **arguments)
