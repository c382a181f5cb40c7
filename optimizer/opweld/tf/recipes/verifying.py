"""Holds each recipe's replacement to its pattern, as a block, on wide-ranging inputs.

Requests reach a block with a narrow range of values, so a whole model can agree on all of them
though a recipe is wrong. Everything runs in the runner's process, which a replacement may crash.
"""

import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opweld.backend import Arrays, Sample, Source
from opweld.config import Config
from opweld.errors import VerificationError
from opweld.measure.runner import Outcome, RunError, Runner
from opweld.passes import PassContext
from opweld.plans.sizes import Dim
from opweld.tf import backend
from opweld.tf.graph.effects import called_nodes
from opweld.tf.graph.nodes import Node, Tensor, ancestors
from opweld.tf.graph.rewriting import MissError
from opweld.tf.graph.weights import weight_of
from opweld.tf.model import Model
from opweld.tf.passes.cleanup.canonicalize import as_written
from opweld.tf.recipes import ranges
from opweld.tf.recipes.bench import Bench, Block
from opweld.tf.recipes.cutting import label
from opweld.tf.recipes.loading import Recipe, read_recipe
from opweld.tf.recipes.matching import Finder, Found
from opweld.tf.recipes.replacing import apply, copies_by_graph
from opweld.tf.recipes.trials import difference, is_float, trials

_log = logging.getLogger(__name__)
_MOST_COPIES = 12
_BATCH = 5
# Generous, since a first call may compile; it only has to end an endless loop.
_SECONDS_PER_CALL = 300


@dataclass
class Checked:
    """What the report says of the recipes."""

    runner: Runner
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # A model that refuses whatever leaves a stated range.
    guarded: Source | None = None

    def is_outside(self, sample: Sample) -> bool:
        """Whether the sample takes a copy outside the range that its recipe states."""
        try:
            outcomes = self.runner.run(self.guarded, [sample]) if self.guarded else []
        except RunError:
            return False
        return any(isinstance(outcome, str) and ranges.OUTSIDE in outcome for outcome in outcomes)


def verify_recipes(
    model: Model,
    paths: Sequence[Path],
    requests: Sequence[Sample],
    runner: Runner,
    config: Config,
    scratch: Path,
) -> Checked:
    """Raises `VerificationError` at the first difference. `model` stays as it is."""
    recipes = [read_recipe(path, model.library_ops, config.target) for path in paths]
    checked, samples = Checked(runner), [*_typical(model), *requests]
    model = model.copy()
    as_written(model)
    for path, recipe in zip(paths, recipes, strict=True):
        _Verifier(recipe, path.name, runner, config, checked).verify(model, samples, scratch)
        if recipe.file.range:
            checked.warnings.append(
                f"{path.name} holds only for {ranges.describe(recipe)}, as it states. Outside "
                "that range the result may answer differently, and nothing checks a request."
            )
            for copy in _copies(recipe, model):
                ranges.guard(recipe, copy)
        apply(recipe, path.name, model, PassContext())
    if any(recipe.file.range for recipe in recipes):
        checked.guarded = model.save(Path(tempfile.mkdtemp(prefix="guarded-", dir=scratch)))
    return checked


def _typical(model: Model) -> Iterator[Sample]:
    sampler = backend.sampler(model)
    for name in model.signatures:
        try:
            yield Sample(name, sampler.typical(name, _BATCH), "generated")
        except Exception:
            # The job has warned of it, and the user's requests may still do.
            _log.info("No request could be generated", exc_info=True)


def _copies(recipe: Recipe, model: Model) -> list[Found]:
    found = copies_by_graph(Finder(recipe.pattern, model), model)
    return [copy for copies in found.values() for copy in copies]


@dataclass
class _Verifier:
    recipe: Recipe
    name: str
    runner: Runner
    config: Config
    checked: Checked

    def verify(self, model: Model, samples: Sequence[Sample], scratch: Path) -> None:
        bench = Bench(model)
        self._needs = _needs(bench.model)
        copies = _copies(self.recipe, bench.model)
        blocks: list[Block] = []
        for copy in _unlike_first(copies)[:_MOST_COPIES]:
            try:
                blocks += filter(None, [bench.add(self.recipe, copy)])
            except MissError as obstacle:
                self._unverified(copy, str(obstacle))
        if not blocks:
            return
        taps = {name: self._reachable(name, blocks, bench.model) for name in model.signatures}
        tapped = {name: bench.tap(name, tensors) for name, tensors in taps.items() if tensors}
        folder = Path(tempfile.mkdtemp(prefix="blocks-", dir=scratch))
        self._source = bench.save(folder)
        counts, block = [], blocks[0]
        try:
            self.runner.load(self._source, Config(threads=self.config.threads))
            seen: dict[Tensor, NDArray[Any]] = {}
            for sample in samples:
                if (tensors := taps[sample.signature]) and tensors[0] not in seen:
                    values = self._run(tapped[sample.signature], sample.feeds)
                    if not isinstance(values, str):
                        seen |= {t: values[str(at)] for at, t in enumerate(tensors)}
            for block in blocks:
                counts.append(self._compare(block, seen))
        except RunError as error:
            self._unverified(block.copy, str(error))
        finally:
            self.runner.unload(self._source)
            shutil.rmtree(folder)
        if counts := [count for count in counts if count]:
            self.checked.notes.append(
                f"{self.name} was verified as a block too: its replacement equals its pattern at "
                f"{len(counts)} of {len(copies)} copies, on {sum(counts):,} sets of inputs."
            )

    def _reachable(self, signature: str, blocks: Sequence[Block], model: Model) -> list[Tensor]:
        """The blocks' inputs that a request can fetch: not those in a loop or a branch."""
        needed = set[Node]().union(*self._needs[signature].values())
        return [
            tensor
            for block in blocks
            for tensor in block.inputs.values()
            if tensor.node in needed
            and tensor.node.graph is model.graph
            and not model.graph.guards.in_loop(tensor.node)
            and not _in_branch(tensor)
        ]

    def _compare(self, block: Block, seen: dict[Tensor, NDArray[Any]]) -> int:
        """Returns on how many sets of inputs the two agree."""
        if all(tensor in seen for tensor in block.inputs.values()):
            starts = [{key: seen[tensor] for key, tensor in block.inputs.items()}]
        else:
            # A shape that either refuses may be one that the model never has.
            starts = [
                feeds
                for feeds in _guesses(block)
                if not isinstance(self._run(block.signatures[0], feeds), str)
                and not isinstance(self._run_replacement(block, feeds), str)
            ]
        count = 0
        for typical in starts[:1]:
            fixed = block.sizing_inputs(typical)
            varied = [key for key in typical if key not in fixed]
            for feeds in trials(typical, varied, self.recipe.file.range, _landmarks(block)):
                if not isinstance(want := self._run(block.signatures[0], feeds), str):
                    self._compare_on(block, feeds, want)
                    count += 1
        if not count:
            self._unverified(block.copy, "no inputs were found that it accepts")
        return count

    def _compare_on(self, block: Block, feeds: Arrays, want: Arrays) -> None:
        if isinstance(got := self._run_replacement(block, feeds), str):
            raise self._failure(block, feeds, f"the replacement refuses to run: {got}")
        for position, result in enumerate(self.recipe.file.results):
            key = str(position)
            runs = (self._run(block.signatures[2], feeds | noise) for noise in block.noises())
            others = (None if isinstance(run, str) else run[key] for run in runs)
            if problem := difference(want[key], got[key], others, self.config):
                raise self._failure(block, feeds, f"the replacement of {result} {problem}")

    def _run(self, signature: str, feeds: Arrays) -> Outcome:
        with self.runner.time_limit(_SECONDS_PER_CALL):
            return self.runner.run(self._source, [Sample(signature, feeds, "generated")])[0]

    def _run_replacement(self, block: Block, feeds: Arrays) -> Outcome:
        try:
            return self._run(block.signatures[1], feeds)
        except RunError as error:
            raise self._failure(block, feeds, f"the replacement does not run: {error}") from None

    def _failure(self, block: Block, feeds: Arrays, problem: str) -> VerificationError:
        end = block.copy.results[0].node
        outputs = {key for needs in self._needs.values() for key in needs if end in needs[key]}
        inputs = (f"{key} ({label(t)}) {_extent(feeds[key])}" for key, t in block.inputs.items())
        return VerificationError(
            f"a recipe changes the outputs: {self.name} differs from its pattern at "
            f"{block.copy.name!r}, on the way to {', '.join(map(repr, sorted(outputs)[:3]))}. With "
            f"{' and '.join(inputs) or 'its weights'}, {problem}. If the recipe is meant for other "
            "inputs than these, state their `range` in it"
        )

    def _unverified(self, copy: Found, reason: str) -> None:
        self.checked.warnings.append(
            f"{self.name} was not verified as a block at {copy.name!r}: {reason}"
        )


def _needs(model: Model) -> dict[str, dict[str, set[Node]]]:
    """The nodes behind each output of each signature."""

    def behind(sink: Node) -> set[Node]:
        nodes = ancestors([sink])
        return set(nodes).union(*map(called_nodes, nodes))

    return {
        name: {key: behind(model.graph.sinks[spec.name]) for key, spec in signature.outputs.items()}
        for name, signature in model.signatures.items()
    }


def _in_branch(tensor: Tensor) -> bool:
    return any(gate.op.endswith("Switch") for gate in tensor.node.graph.guards.gates(tensor))


def _unlike_first(copies: Sequence[Found]) -> list[Found]:
    """One copy of each shape comes before a second of any."""
    counts: Counter[object] = Counter()

    def earlier_alike(copy: Found) -> int:
        shapes = tuple(tensor.shape for tensor in copy.inputs.values())
        counts[shapes] += 1
        return counts[shapes]

    return sorted(copies, key=earlier_alike)


def _landmarks(block: Block) -> list[float]:
    """The small constants on either side, which may be thresholds, and the sizes of tables."""
    marks: list[float] = []
    for weight in filter(None, (weight_of(node[0]) for node in block.nodes)):
        marks += weight.shape[:1]
        if weight.source.op == "Const" and np.prod(weight.shape) <= 8:
            is_number = weight.dtype.is_floating or weight.dtype.is_integer
            marks += weight.load().ravel().tolist() if is_number else []
    return marks


def _guesses(block: Block) -> Iterator[Arrays]:
    """Inputs of the known shapes. An unknown size is the batch, or a size of some weight."""
    weights = filter(None, (weight_of(node[0]) for node in block.nodes))
    for width in dict.fromkeys([_BATCH, *(n for weight in weights for n in weight.shape[-2:])]):
        yield {key: _guess(tensor, width) for key, tensor in block.inputs.items()}


def _guess(tensor: Tensor, width: int) -> NDArray[Any]:
    def size(dim: Dim | None, axis: int) -> int:
        return dim if isinstance(dim, int) else width if axis else _BATCH

    dims = (None, None) if tensor.dims is None else tensor.dims
    shape = [size(dim, axis) for axis, dim in enumerate(dims)]
    dtype = np.dtype(tensor.dtype.as_numpy_dtype)
    if tensor.items and None not in tensor.items:
        return np.array([size(d, at) for at, d in enumerate(tensor.items)], dtype).reshape(shape)
    return np.full(shape, b"1" if dtype.kind == "O" else 1, dtype)


def _extent(array: NDArray[Any]) -> str:
    if array.size and (is_float(array.dtype) or array.dtype.kind in "iu"):
        return f"from {float(array.min()):.4g} to {float(array.max()):.4g}"
    return f"of shape {list(array.shape)}"
