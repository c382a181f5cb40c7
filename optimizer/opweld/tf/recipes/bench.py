"""A model that runs copies of a pattern by themselves, each as three signatures.

A copy keeps its own weights, and its other inputs become the signature's. The first signature is
the copy, and the second its replacement. The third is the copy again, with every operand off by a
little more than rounding: where that moves a result, the pattern is ill-conditioned.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from opweld.backend import Arrays, Source
from opweld.errors import RecipeError
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import ARGUMENT, SIZE_OPS, Node, Tensor, post_order, skip_identities
from opweld.tf.graph.outline import copy_nodes
from opweld.tf.graph.rewriting import MissError, need
from opweld.tf.model import Model
from opweld.tf.recipes.history import definitions, is_static
from opweld.tf.recipes.loading import Recipe
from opweld.tf.recipes.matching import Found
from opweld.tf.recipes.replacing import build
from opweld.tf.recipes.trials import rounding_error

# The further inputs of the third signature. There is an amount of noise for each operand.
_SEED, _AMOUNTS = "opweld:seed", "opweld:amounts"
_NOISE_SEEDS = 8
# They round nothing, so an input on a threshold that reaches them must be decided alike.
_EXACT = SIZE_OPS | frozenset(
    """Abs ArgMax ArgMin Bucketize Cast Ceil ClipByValue ConcatV2 Equal ExpandDims Floor GatherNd
    GatherV2 Greater GreaterEqual Identity Less LessEqual Max Maximum Min Minimum Neg NotEqual Pack
    Placeholder ReadVariableOp Relu Relu6 Reshape ResourceGather Rint Round Select SelectV2 Sign
    Slice Split Squeeze StridedSlice TopKV2 Transpose Unpack""".split()  # noqa: SIM905
)
_UNDERFLOWING = frozenset({"Erfc", "Exp", "Pow", "Sigmoid", "Softmax", "Softplus"})


@dataclass(frozen=True)
class Block:
    """A copy on the bench. The inputs that are fed go by the pattern's names."""

    copy: Found
    signatures: tuple[str, str, str]
    inputs: Mapping[str, Tensor]
    placeholders: Mapping[str, Tensor]
    results: Sequence[Tensor]
    # Those of the pattern and of the replacement, weights included.
    nodes: Sequence[Node]
    noisy_operands: int

    def noises(self) -> Iterator[Arrays]:
        """Feeds for the third signature, in opposite pairs, so that one crosses a near threshold.

        Noise also starts part of the way through. At the start it may lead away from a singular
        point, such as a variance of 0, behind which the rounding of later ops is blown up.
        """
        order = np.arange(self.noisy_operands)
        for seed in range(_NOISE_SEEDS):
            for first, sign in product([0, len(order) * (seed + 1) // (_NOISE_SEEDS + 1)], [1, -1]):
                amounts = np.where(order < first, 0, sign).astype(np.float32)
                yield {_SEED: np.array(seed, np.int32), _AMOUNTS: amounts}

    def sizing_inputs(self, feeds: Arrays) -> set[str]:
        """Those that may decide a shape. Large values in them could take all memory."""
        graph = Graph()
        twins = {
            tensor: graph.add("Placeholder", dtype=tensor.dtype, shape=feeds[key].shape)[0]
            for key, tensor in self.placeholders.items()
        }
        copy_nodes(graph, twins, self.results)
        sizes = [
            operand.node
            for tensor in twins.values()
            if tensor.shape is None or None in tensor.shape
            for operand in tensor.node.inputs
            if operand.dtype.is_integer or tensor.op == "Range"
        ]
        deciding = set(post_order(sizes, lambda n: () if n.op in SIZE_OPS else n.operands))
        return {key for key, tensor in self.placeholders.items() if twins[tensor].node in deciding}


class Bench:
    def __init__(self, model: Model) -> None:
        export = replace(model.export, meta=deepcopy(model.export.meta))
        self.model = replace(model.copy(), export=export)
        self._graph, self._signatures = self.model.graph, self.model.export.meta.signature_def
        self._definition = definitions(self.model)

    def add(self, recipe: Recipe, copy: Found) -> Block | None:
        """None for a copy that the recipe leaves alone. `MissError` if an input cannot be fed."""
        inputs: dict[Tensor, str] = {}
        for given, actual in copy.inputs.items():
            tensor = skip_identities(actual)
            if tensor.node not in copy.nodes and not self._is_weight(tensor):
                need(
                    tensor.dtype.is_numpy_compatible, f"{given.node.name} is a {tensor.dtype.name}"
                )
                inputs.setdefault(tensor, given.node.name)
        fed = {tensor: self._placeholder(tensor.dtype, tensor.shape) for tensor in inputs}
        twin = self._transplant(copy, fed)
        try:
            replaced = build(recipe, twin)
        except (MissError, RecipeError):
            return None
        seed, amounts = self._placeholder(tf.int32, ()), self._placeholder(tf.float32, (None,))
        shaker = _Shaker(self._graph, seed, amounts)
        shaken = self._transplant(copy, fed, shaker)
        placeholders = {inputs[tensor]: placeholder for tensor, placeholder in fed.items()}
        signatures = (
            self._sign(placeholders, twin.results),
            self._sign(placeholders, replaced),
            self._sign(placeholders | {_SEED: seed, _AMOUNTS: amounts}, shaken.results),
        )
        nodes = list(post_order(tensor.node for tensor in [*twin.results, *replaced]))
        named = {name: tensor for tensor, name in inputs.items()}
        return Block(copy, signatures, named, placeholders, twin.results, nodes, shaker.count)

    def tap(self, signature: str, tensors: Sequence[Tensor]) -> str:
        """Adds a signature that takes the model's requests, and answers with these tensors."""
        name = self._sign({}, tensors)
        self._signatures[name].inputs.MergeFrom(self._signatures[signature].inputs)
        return name

    def save(self, folder: Path) -> Source:
        """Always as a SavedModel, since a frozen graph has only one signature."""
        export = replace(self.model.export, folder=self.model.export.folder or folder)
        return replace(self.model, export=export).save(folder)

    def _placeholder(self, dtype: tf.DType, shape: tuple[int | None, ...] | None) -> Tensor:
        self._graph.pinned.append(self._graph.add("Placeholder", dtype=dtype, shape=shape))
        return self._graph.pinned[-1][0]

    def _sign(self, inputs: Mapping[str, Tensor], outputs: Sequence[Tensor]) -> str:
        """The outputs go by their positions."""
        name = f"opweld/block{len(self._signatures)}"
        signature = self._signatures[name]
        for key, tensor in inputs.items():
            signature.inputs[key].name = tensor.name
        for position, tensor in enumerate(outputs):
            info = signature.outputs[str(position)]
            info.name, info.dtype = f"{name}/{position}:0", tensor.dtype.as_datatype_enum
            self._graph.add_result(info.name, tensor)
        return name

    def _is_weight(self, tensor: Tensor) -> bool:
        source = self._definition(tensor)
        if not is_static(source, {}):
            return False
        made_of = post_order([source.node], lambda n: [self._definition(t).node for t in n.inputs])
        return all(node.op != ARGUMENT for node in made_of)

    def _transplant(
        self,
        copy: Found,
        fed: Mapping[Tensor, Tensor],
        shake: Callable[[Tensor, Node | None], Tensor] = lambda tensor, reader: tensor,
    ) -> Found:
        """Repeats a copy and its weights in the main graph, outside any loop or branch."""
        twins = dict(fed)

        def source(tensor: Tensor) -> Tensor:
            near = skip_identities(tensor)
            return near if near in fed else self._definition(near)

        def missing(tensors: Sequence[Tensor]) -> list[Node]:
            return [tensor.node for tensor in map(source, tensors) if tensor not in fed]

        nodes = {}
        for node in list(post_order(missing(copy.results), lambda node: missing(node.inputs))):
            nodes[node] = node
            if node.operands or node.graph is not self._graph:
                inputs = [shake(twins[source(tensor)], node) for tensor in node.inputs]
                nodes[node] = self._graph.insert(node.op, inputs, node.attrs, node.name)
            for tensor in node.outputs:
                twins.setdefault(tensor, nodes[node][tensor.index])
        return Found(
            [shake(twins[source(tensor)], None) for tensor in copy.results],
            {given: twins[source(actual)] for given, actual in copy.inputs.items()},
            [nodes[node] for node in copy.nodes if node in nodes],
        )


@dataclass
class _Shaker:
    """Adds noise to an operand that has been rounded, or is about to be."""

    graph: Graph
    seed: Tensor
    amounts: Tensor
    count: int = 0

    def __call__(self, tensor: Tensor, reader: Node | None) -> Tensor:
        op = self._op
        if not tensor.dtype.is_floating or tensor.op == "Const":
            return tensor
        if not {tensor.op, reader.op if reader else "Identity"} <= _EXACT:
            tensor = self._noisy(tensor)
        if reader and reader.op == "Cast" and reader.dtypes[0].is_integer:
            # Beyond the integers, each kernel answers as it likes.
            fits = op("Less", op("Abs", tensor), min(reader.dtypes[0].max, tensor.dtype.max))
            return op("SelectV2", fits, tensor, op("ZerosLike", tensor))
        return tensor

    def _op(self, name: str, *operands: object, **attrs: Any) -> Tensor:
        return self.graph.add(name, *operands, **attrs)[0]

    def _noisy(self, tensor: Tensor) -> Tensor:
        op, dtype = self._op, np.dtype(tensor.dtype.as_numpy_dtype)
        seeds = op("AddV2", self.seed, [0, self.count])
        amount = op("GatherV2", self.amounts, self.count, 0)
        self.count += 1
        centered = op("Sub", op("StatelessRandomUniform", op("Shape", tensor), seeds), 0.5)
        noise = op("Mul", centered, op("Mul", amount, 2 * rounding_error(dtype)))
        shaken = op("Mul", tensor, op("AddV2", op("Cast", noise, DstT=tensor.dtype), 1))
        if tensor.op in _UNDERFLOWING:
            # Four times the smallest normal number.
            shaken = op("AddV2", shaken, 16 / float(tensor.dtype.max))
        # What follows from an overflow means nothing, even if it is finite. Masks add -inf.
        return op("SelectV2", op("Equal", tensor, np.inf), np.array(np.nan, dtype), shaken)
