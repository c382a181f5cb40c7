"""What the pipeline asks of a model format. `opweld.tf.backend` and `opweld.onnx.backend` answer.

A `Model` is rewritten in the optimizing process. A `Runtime` serves what was saved, in another.
"""

import importlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self, cast

from numpy.typing import NDArray

from opweld.config import Config
from opweld.passes import Format
from opweld.sources import Limits
from opweld.sources.source import Source as Source

# By signature key. Strings are object arrays of bytes. A sparse or ragged value appears as its
# component tensors, under "key/indices" and the like.
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is NumPy's name or "string"; None in `shape` is unknown."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    # An input with a default value, which a request may leave out.
    optional: bool = False

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(size in (None, n) for size, n in pairs)


@dataclass(frozen=True)
class Signature:
    """One way to call a model. Frozen graphs and ONNX models have one, "serving_default"."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]


@dataclass(frozen=True)
class Probe:
    """What makes a sample adversarial. Such a sample can show a fault, but is no evidence."""

    # Completes "a request with ...".
    description: str
    # Requests that differ from each other only by rounding. Where the original's answers to them
    # are far apart it is ill-conditioned, and a result may be as far from it.
    nearby: Callable[[], Sequence[Arrays]] = tuple
    # Whether sums may overflow, after which their order decides between NaN and infinity.
    may_overflow: bool = False


@dataclass(frozen=True)
class Sample:
    signature: str
    feeds: Arrays
    origin: Literal["requests", "warmup", "generated"]
    probe: Probe | None = None
    # Its rows are those of another sample, so it is no further evidence.
    is_resized: bool = False
    # From a seed, another request of the same kind, for a model that accepts few kinds.
    redraw: Callable[[int], Arrays] | None = None


@dataclass(frozen=True)
class Hints:
    """What the graph does with an input's values. Each array is a scalar, or has one per column."""

    # Values at which an output jumps: bucket boundaries, comparisons, rounding.
    thresholds: Sequence[NDArray[Any]] = ()
    # Values that cancel a constant, such as `offset` in `x - offset`.
    zeros: Sequence[NDArray[Any]] = ()
    # The values index a table of this many rows.
    rows: int | None = None
    # The values are hashed or looked up, so any integer is valid.
    is_key: bool = False
    # The values set the size of a tensor, so a large one would exhaust the memory.
    is_size: bool = False
    # With fewer rows, the original answers with stray memory.
    least_rows: int = 1


@dataclass(frozen=True)
class Feature:
    """What a model reads from each serialized `Example`."""

    name: str
    dtype: str
    size: int = 1
    # Any multiple of `size` will do.
    is_list: bool = True
    is_required: bool = False
    # One of a `SequenceExample`'s feature lists, with `size` values a step.
    has_steps: bool = False


@dataclass(frozen=True)
class Lists:
    """Inputs that hold the lists of all rows end to end, and those that cut them into rows."""

    values: Sequence[str]
    # By key: row_splits, row_starts, row_limits, lengths, row_ids, indices or dense_shape.
    parts: Mapping[str, str]


@dataclass(frozen=True)
class RowLayout:
    """How rows of data make a request, where the signature does not tell."""

    lists: Sequence[Lists] = ()
    # The inputs that take serialized `Example`s, and those of them that take only one.
    examples: Mapping[str, Sequence[Feature]] = field(default_factory=dict)
    single: Collection[str] = ()
    # By input, the id that the model skips, where that is not 0.
    padding: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeTime:
    """One node's part of a request. Only a node in a loop runs more than once."""

    name: str
    runs: int
    microseconds: float


@dataclass(frozen=True)
class OpProfile:
    """All kernels of one op type that a request ran."""

    op: str
    count: int
    microseconds: float
    nodes: Sequence[NodeTime] = ()


class RejectedError(Exception):
    """The model refused a request."""


class Model(Protocol):
    @property
    def format(self) -> Format: ...

    @property
    def signatures(self) -> Mapping[str, Signature]: ...

    @property
    def tags(self) -> Sequence[str]:
        """What a loader must ask for. Only a SavedModel has any."""

    @property
    def notes(self) -> Sequence[str]:
        """What loading inferred or dropped, for the report."""

    def op_counts(self) -> Mapping[str, int]:
        """Nodes by op type, nested graphs included."""

    def random_outputs(self, signature: str) -> Mapping[str, str]:
        """Outputs whose values cannot be compared, each with the random op behind it."""

    def copy(self) -> Self: ...

    def prune(self) -> None:
        """Drops whatever no output needs."""

    def save(self, folder: Path) -> Source:
        """Writes `model/`, `model.pb` or `model.onnx` into `folder`, and `lib/` if it needs one."""


class Sampler(Protocol):
    """Makes up requests from what the graph says about its inputs. Seeded."""

    @property
    def warnings(self) -> Sequence[str]:
        """What is wrong with the requests that came with the model."""

    def hints(self, signature: str) -> Mapping[str, Hints]:
        """By input, for `opweld.measure.probes`. An input may be left out."""

    def checks(self, signature: str) -> list[Sample]:
        """Varied requests for verification, the warm-up file's among them. Some may be invalid."""

    def typical(self, signature: str, batch: int) -> Arrays:
        """An ordinary request for timing. A model with a fixed batch size ignores `batch`."""


class Runtime(Protocol):
    """A saved model, loaded as a server loads it."""

    def run(self, signature: str, feeds: Arrays) -> Arrays:
        """Raises `RejectedError` where the model refuses the request."""

    def caller(self, signature: str, feeds: Arrays) -> Callable[[], object]:
        """A prepared call, with as little Python in it as the runtime allows."""

    def profile(self, signature: str, feeds: Arrays) -> list[OpProfile]: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def load(
        self,
        source: Source,
        config: Config,
        scratch: Path,
        op_libraries: Sequence[Path] = (),
        limits: Limits | None = None,
    ) -> Model:
        """Reads and screens a model without running it. `scratch` outlives the model."""

    def sampler(self, model: Any) -> Sampler: ...

    def layout(self, model: Any, signature: str) -> RowLayout: ...

    def serve(self, source: Source, config: Config, op_libraries: Sequence[Path] = ()) -> Runtime:
        """Raises `ModelError`, with the runtime's reason, if the model does not load."""

    def needed_libraries(self, op_libraries: Sequence[Path], ops: Collection[str]) -> list[Path]:
        """Those of the user's libraries without which a model of these ops would not load."""

    def versions(self) -> dict[str, str]: ...


def backend_for(source: Source) -> Backend:
    return backend_of(source.format)


def backend_of(model_format: Format) -> Backend:
    package = {"tensorflow": "opweld.tf", "onnx": "opweld.onnx"}[model_format]
    silent = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3"
    with _without_native_stderr() if silent else nullcontext():
        return cast(Backend, importlib.import_module(f"{package}.backend"))


@contextmanager
def _without_native_stderr() -> Iterator[None]:
    """TensorFlow prints its banner before it has read its log level."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
