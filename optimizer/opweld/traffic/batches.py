"""One request, and the rows of the file that it holds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from opweld.backend import Sample


@dataclass(frozen=True)
class Batch:
    sample: Sample
    # Counted from 1 through the file, without its header.
    rows: NDArray[Any]
    # The rows in the request. A model of fixed size gets the last ones more than once.
    fed: int
    labels: NDArray[Any] | None
    # The share of the file that has been read.
    done: float
    # Its number, in a file of whole requests.
    request: int | None = None
    # A request of some of the rows. Whole requests cannot be cut.
    part: Callable[[slice], "Batch"] | None = None


class Reader(Protocol):
    @property
    def warnings(self) -> list[str]: ...

    @property
    def ignored(self) -> list[str]:
        """Columns that no input takes."""

    def batches(self, size: int, half: int | None) -> Iterator[Batch]: ...
