"""What pattern and recipe files hold, and what extracting and matching answer."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from opweld.errors import unknown
from opweld.strict import StrictModel

MAX_NODES = 5_000
MAX_REPLACEMENT_NODES = 500

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9.][\w./-]*$", max_length=200)]
OpName = Annotated[str, Field(pattern=r"^[A-Za-z_][\w>]*$", max_length=200)]
# An input, or an output of a node: "split:1". "split" is "split:0".
Reference = Annotated[str, Field(pattern=r"^[^:]+(:[0-9]{1,4})?$", max_length=210)]
# The lowest and the highest value. None leaves that side open.
Range = tuple[float | None, float | None]


class InputSpec(StrictModel):
    name: Name
    dtype: str = Field(max_length=20)
    weight: bool = False
    # Where the pattern was cut. For people only: matching never reads it.
    source: str | None = None


class OpSpec(StrictModel):
    """Attributes that have their default, or follow from the inputs, may be left out."""

    op: OpName
    inputs: list[Reference] = Field(default=[], max_length=MAX_NODES)
    attrs: dict[str, Any] = Field(default={})

    @property
    def captures(self) -> dict[str, str]:
        """For each attribute written as `{from: name}`, that constant or input of the pattern."""
        return {
            key: str(value["from"])
            for key, value in self.attrs.items()
            if isinstance(value, dict) and set(value) == {"from"}
        }


class NodeSpec(OpSpec):
    name: Name


class GraphSpec(StrictModel):
    """Each node comes after those that it reads."""

    nodes: list[NodeSpec] = Field(max_length=MAX_REPLACEMENT_NODES)
    results: list[Reference] = Field(min_length=1)


class PatternFile(StrictModel):
    """A pattern. With a replacement, a recipe."""

    version: Literal[1]
    inputs: list[InputSpec] = Field(max_length=MAX_NODES)
    nodes: list[NodeSpec] = Field(min_length=1, max_length=MAX_NODES)
    results: list[Reference] = Field(min_length=1, max_length=100)
    op: OpSpec | None = None
    graph: GraphSpec | None = None
    xla: bool = False
    # The values of inputs for which the replacement holds. By default, all.
    range: dict[Name, Range] = Field(default={})

    @property
    def is_recipe(self) -> bool:
        return bool(self.op or self.graph or self.xla)

    @property
    def constants(self) -> list[NodeSpec]:
        """A replacement may read these, as well as the inputs."""
        return [node for node in self.nodes if node.op == "Const"]

    @property
    def captured(self) -> set[str]:
        """The constants and inputs whose value in each copy goes to an attribute."""
        nodes = self.graph.nodes if self.graph else [self.op] if self.op else []
        return {name for node in nodes for name in node.captures.values()}

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        inputs = [entry.name for entry in self.inputs]
        _check_graph(inputs, self.nodes, self.results)
        ops = {node.name for node in self.nodes if node.op != "Const"}
        for result in self.results:
            if node_name(result) not in ops:
                raise ValueError(f"the result {result!r} must be an op, not an input or a constant")
        _refuse_repeats("result", (result.removesuffix(":0") for result in self.results))
        read = {node_name(reference) for node in self.nodes for reference in node.inputs}
        read.update(map(node_name, self.results))
        for name in [*inputs, *(node.name for node in self.nodes)]:
            if name not in read:
                raise ValueError(f"no result of the pattern needs {name!r}")
        return self

    @model_validator(mode="after")
    def _check_replacement(self) -> Self:
        if sum(map(bool, [self.op, self.graph, self.xla])) > 1:
            raise ValueError("a recipe has one replacement: `op`, `graph` or `xla`")
        inputs = [entry.name for entry in self.inputs]
        constants = [node.name for node in self.constants]
        if self.op:
            _check_references(self.op.inputs, {*inputs, *constants})
        if self.graph:
            _check_graph(inputs, self.graph.nodes, self.graph.results, constants)
            given, wanted = len(self.graph.results), len(self.results)
            if given != wanted:
                raise ValueError(f"the replacement has {given} results, and the pattern {wanted}")
        if strangers := sorted(self.captured.difference(inputs, constants)):
            raise ValueError(unknown("constant or input", strangers[0], [*inputs, *constants]))
        return self

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        inputs = {entry.name for entry in self.inputs}
        for name, (low, high) in self.range.items():
            if name not in inputs:
                raise ValueError(f"range: {unknown('input', name, inputs)}")
            if low is not None and high is not None and low > high:
                raise ValueError(f"range: the lower bound of {name} must come first")
        return self


def node_name(reference: str) -> str:
    return reference.partition(":")[0]


def _check_graph(
    inputs: list[str], nodes: list[NodeSpec], results: list[str], constants: Iterable[str] = ()
) -> None:
    names = [node.name for node in nodes]
    _refuse_repeats("name", [*inputs, *names])
    known, later = {*inputs, *constants}, set(names)
    for node in nodes:
        for name in map(node_name, node.inputs):
            if name in later and name not in known:
                raise ValueError(f"{node.name!r} must come after {name!r}, which it reads")
        _check_references(node.inputs, known)
        known.add(node.name)
    _check_references(results, known)


def _check_references(references: Iterable[str], known: Collection[str]) -> None:
    for name in map(node_name, references):
        if name not in known:
            raise ValueError(unknown("input or node", name, known))


def _refuse_repeats(kind: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"the {kind} {name!r} is given {count} times")


_NodeName = Annotated[str, Field(min_length=1, max_length=2000)]


class Selection(StrictModel):
    """A block of a model, in the names that a graph viewer shows."""

    seeds: list[_NodeName] = Field(min_length=1, max_length=100, description="The block's results.")
    barriers: list[_NodeName] = Field(
        default=[], max_length=MAX_NODES, description="Nodes that become its inputs."
    )
    barrier_ops: list[_NodeName] = Field(
        default=[], max_length=100, description="Op types whose nodes are all barriers."
    )
    function: _NodeName | None = Field(
        default=None, description="The function that holds these nodes."
    )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        _refuse_repeats("seed", self.seeds)
        _refuse_repeats("barrier", self.barriers)
        if both := sorted(set(self.seeds) & set(self.barriers)):
            raise ValueError(f"{both[0]!r} is both a seed and a barrier")
        return self


class Port(BaseModel):
    """An input or a result of a pattern, and the model's tensor that it was cut at."""

    name: str
    source: str
    dtype: str
    shape: list[int | None] | None
    weight: bool = False


class Extraction(BaseModel):
    version: Literal[1] = 1
    inputs: list[Port]
    results: list[Port]
    ops: dict[str, int] = Field(description="The pattern's nodes by op type, without constants.")
    constants: int
    notes: list[str] = []


class Copy(BaseModel):
    results: list[str]
    inputs: dict[str, str] = Field(description="The model's tensor for each input of the pattern.")
    function: str | None = Field(default=None, description="The loop body or branch it is in.")
    overlaps: bool = Field(
        default=False, description="Whether a recipe would pass it over for a copy that holds it."
    )


class ClosestMiss(BaseModel):
    result: str | None = Field(description="Where the copy would have ended.")
    node: str | None = Field(description="Where the first difference is.")
    difference: str

    def __str__(self) -> str:
        where = f"The closest miss ends at {self.result}. At {self.node}: " if self.node else ""
        return where + self.difference


class Matches(BaseModel):
    version: Literal[1] = 1
    copies: list[Copy]
    closest_miss: ClosestMiss | None = None


class Repeat(BaseModel):
    """A block that a model has several copies of."""

    count: int
    ops: dict[str, int]
    selection: Selection
    command: str = ""


class Repeats(BaseModel):
    version: Literal[1] = 1
    repeats: list[Repeat]
