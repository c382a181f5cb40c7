"""How much input is accepted."""

from dataclasses import dataclass

from opweld.errors import LimitError

# The most that Protocol Buffers parses: 2 GiB, less the margin that it reads ahead.
PROTOBUF_BYTES = 2**31 - 16

_WHAT = {
    "unpacked_bytes": "bytes once unpacked",
    "files": "files",
    "graph_bytes": "bytes of graph",
    "graph_nodes": "nodes",
    "nesting": "levels of nesting",
}


@dataclass(frozen=True)
class Limits:
    """Bounds on one model. The defaults lie well above real use."""

    unpacked_bytes: int = 16 * 2**30
    files: int = 20_000
    # Protocol Buffers cannot hold more. Checkpoints and external data are not part of the graph.
    graph_bytes: int = 2**31 - 1
    graph_nodes: int = 1_000_000
    # Of folders, and of functions that call functions.
    nesting: int = 64

    def check(self, name: str, amount: int, subject: str) -> None:
        """Raises `LimitError` if `amount` is past the limit called `name`."""
        if name == "graph_bytes" and amount >= PROTOBUF_BYTES:
            raise graph_too_large(subject)
        if amount > (most := getattr(self, name)):
            raise LimitError(f"{subject} has more than {most:,} {_WHAT[name]} (limit: {name})")


def graph_too_large(subject: str) -> LimitError:
    return LimitError(
        f"{subject} reaches 2 GiB, which is all that Protocol Buffers can hold; keep large weights "
        "out of the graph, as a SavedModel's variables or as ONNX external data "
        "(limit: graph_bytes)"
    )
