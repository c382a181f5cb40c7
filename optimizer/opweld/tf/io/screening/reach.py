"""What a `Session.run` can execute, functions included."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef

from opweld.errors import LimitError, ModelError
from opweld.sources import Limits

MAIN = None
# A function's name, or MAIN for the graph itself.
Scope = str | None
# A node's name and one of its outputs.
Tensor = tuple[str, int]


class Site(NamedTuple):
    scope: Scope
    node: NodeDef

    def __str__(self) -> str:
        inside = "" if self.scope is MAIN else f" in function {self.scope[:200]!r}"
        return f"{self.node.op[:200]} (node {self.node.name[:200]!r}{inside})"


def parse_tensor(reference: str) -> Tensor:
    """Reads `node`, `node:1`, `^node`, and a function's `node:output:1`."""
    name, *rest = reference.removeprefix("^").split(":")
    return name, int(rest[-1]) if rest and rest[-1].isdecimal() and len(rest[-1]) < 10 else 0


class Program:
    """A graph and its functions, by name."""

    def __init__(self, graph: GraphDef) -> None:
        self.functions: dict[str, FunctionDef] = {}
        self.nodes: dict[Scope, dict[str, NodeDef]] = {MAIN: _by_name(graph.node)}
        self._by_interface: dict[bytes, list[str]] = defaultdict(list)
        for function in graph.library.function:
            name = function.signature.name
            if self.functions.setdefault(name, function) != function:
                raise ModelError(f"two different functions are named {name[:200]!r}")
            self.nodes[name] = _by_name(function.node_def)
            if "api_implements" in function.attr:
                self._by_interface[function.attr["api_implements"].s].append(name)

    def implementations(self, name: str) -> list[str]:
        """`name`, and the functions that Grappler may run in its place."""
        function = self.functions.get(name)
        if function is None:
            return []
        if "api_implements" not in function.attr:
            return [name]
        return self._by_interface[function.attr["api_implements"].s]


@dataclass
class Run:
    """One kind of `Session.run`: what it is fed, and all that it may execute."""

    title: str
    # What stands in each fed tensor's place.
    feeds: Mapping[Tensor, str]
    sites: list[Site] = field(default_factory=list)
    callers: dict[str, list[Site]] = field(default_factory=lambda: defaultdict(list))


def explore(program: Program, run: Run, fetches: Iterable[str], limits: Limits) -> Run:
    """Fills in `run`. All of a called function counts, since its stateful nodes always run."""
    measured: dict[str, tuple[int, int]] = {}

    def visit(scope: Scope, nodes: Iterable[NodeDef], stack: list[str]) -> tuple[int, int]:
        """The depth of calls below `nodes`, and their number with each call inlined."""
        depth = size = 0
        for node in nodes:
            run.sites.append(site := Site(scope, node))
            size += 1
            for name in _called(node, program):
                options = [enter(each, site, stack) for each in program.implementations(name)]
                depth = max([depth, *(below + 1 for below, _ in options)])
                size += max((inlined for _, inlined in options), default=0)
            limits.check("graph_nodes", size, "with its functions inlined, the graph")
        limits.check("nesting", len(stack) + depth, "the graph, by its function calls,")
        return depth, size

    def enter(name: str, caller: Site, stack: list[str]) -> tuple[int, int]:
        if name in stack:
            raise LimitError(f"the function {name[:200]!r} calls itself (limit: nesting)")
        limits.check("nesting", len(stack) + 1, "the graph, by its function calls,")
        run.callers[name].append(caller)
        if name not in measured:
            measured[name] = visit(name, program.nodes[name].values(), [*stack, name])
        return measured[name]

    visit(MAIN, _ancestors(program.nodes[MAIN], fetches, run.feeds), [])
    return run


def _ancestors(
    nodes: Mapping[str, NodeDef], fetches: Iterable[str], feeds: Mapping[Tensor, str]
) -> Iterator[NodeDef]:
    pending, seen = list(fetches), set()
    while pending:
        reference = pending.pop()
        tensor = parse_tensor(reference)
        node = nodes.get(tensor[0])
        if node is None or node.name in seen:
            continue
        # Some exports are fed where their training input came in. Other fed nodes do count:
        # a request may leave them out, and Grappler folds what lies behind them.
        is_input_pipeline = node.op.startswith(("IteratorGetNext", "QueueDequeue"))
        if is_input_pipeline and tensor in feeds and not reference.startswith("^"):
            continue
        seen.add(node.name)
        pending.extend(node.input)
        yield node


def _called(node: NodeDef, program: Program) -> Iterator[str]:
    if node.op in program.functions:
        yield node.op
    yield from functions_in(node.attr.values())


def functions_in(attributes: Iterable[AttrValue]) -> Iterator[str]:
    for value in attributes:
        kind = value.WhichOneof("value")
        for function in (
            [value.func] if kind == "func" else value.list.func if kind == "list" else ()
        ):
            yield function.name
            yield from functions_in(function.attr.values())


def _by_name(nodes: Iterable[NodeDef]) -> dict[str, NodeDef]:
    named: dict[str, NodeDef] = {}
    for node in nodes:
        if node.name in named or ":" in node.name:
            raise ModelError(f"the node name {node.name[:200]!r} is invalid, or used twice")
        named[node.name] = node
    return named
