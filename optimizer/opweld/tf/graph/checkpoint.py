"""Values that live in a checkpoint. They are read only on demand, one at a time."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import eager_mode

from opweld.errors import ModelError
from opweld.tf.graph import opdefs

_SHARD_BYTES = 256 << 20
_SYSTEM_ALLOCATOR = "TF_ONEDNN_USE_SYSTEM_ALLOCATOR"


@dataclass(frozen=True, eq=False)
class Stored:
    """One checkpoint entry. `slice_spec` is set for a part of a partitioned variable."""

    key: bytes
    slice_spec: bytes
    dtype: tf.DType
    read: Callable[[], Any]  # Gives an array or an eager tensor.


@dataclass(frozen=True)
class Restore:
    """The op that fills a variable or table, with the entries that follow the handle."""

    op: str
    attrs: opdefs.Attrs
    entries: tuple[Stored, ...]


def give_memory_back_when_freed() -> None:
    """For a process that rewrites models, and does not serve them.

    With oneDNN, TensorFlow keeps whatever it has allocated, and so would hold the largest table
    for good. It reads this setting once, at its first tensor. Child processes never see it.
    """
    if _SYSTEM_ALLOCATOR not in os.environ:
        os.environ[_SYSTEM_ALLOCATOR] = "1"
        with eager_mode():
            tf.constant([0.0])
        del os.environ[_SYSTEM_ALLOCATOR]


def stored_at(prefix: Path, key: bytes, slice_spec: bytes, dtype: tf.DType) -> Stored:
    def read() -> Any:
        try:
            with eager_mode():
                return tf.raw_ops.RestoreV2(
                    prefix=str(prefix),
                    tensor_names=[key],
                    shape_and_slices=[slice_spec],
                    dtypes=[dtype],
                )[0]
        except tf.errors.OpError as error:
            name = key.decode(errors="replace")
            missing = "variables.index is missing. Give the whole SavedModel, not its graph alone"
            cause = error.message if Path(f"{prefix}.index").exists() else missing
            raise ModelError(f"cannot read {name!r} from variables/: {cause}") from None

    return Stored(key, slice_spec, dtype, read)


@dataclass
class CheckpointWriter:
    """Writes each set of entries once; candidates that share it get hard links."""

    scratch: Path
    _written: dict[frozenset[Stored], Path] = field(default_factory=dict)

    def write(self, entries: Sequence[Stored], folder: Path) -> None:
        key = frozenset(entries)
        if key not in self._written:
            self._written[key] = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=self.scratch))
            with eager_mode():
                _write(entries, self._written[key])
        for file in self._written[key].iterdir():
            try:
                os.link(file, folder / file.name)
            except OSError:
                shutil.copyfile(file, folder / file.name)


def _write(entries: Sequence[Stored], folder: Path) -> None:
    shards: list[str] = []
    for batch in _batches(entries):
        shards.append(str(folder / "parts" / str(len(shards))))
        tf.raw_ops.SaveV2(
            prefix=shards[-1],
            tensor_names=[entry.key for entry in batch],
            shape_and_slices=[entry.slice_spec for entry in batch],
            tensors=list(batch.values()),
        )
        batch.clear()
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=shards, destination_prefix=str(folder / "variables")
    )


def _batches(entries: Sequence[Stored]) -> Iterator[dict[Stored, Any]]:
    """Values in groups of about one shard, which bounds the memory in use."""
    batch: dict[Stored, Any] = {}
    size = 0
    for entry in entries:
        batch[entry] = tf.convert_to_tensor(entry.read())
        size += batch[entry].shape.num_elements() * entry.dtype.size
        if size >= _SHARD_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
