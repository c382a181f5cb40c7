"""Reads the element-wise ops behind a column's ids as an `Expression`.

There is no list of layers here. Hashing, vocabularies, masks, out-of-vocabulary buckets and index
wrapping are all made of the same few ops, in whatever order a framework chose. Reading stops at
the first op that is not one of them, whose result becomes a `Feature`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import tensorflow as tf

from opweld.plans.columns import expressions as ex
from opweld.plans.columns.expressions import Expression, Literal, apply
from opweld.plans.columns.pieces import walk
from opweld.tf.graph import opdefs
from opweld.tf.graph.nodes import Node, Tensor, skip_identities
from opweld.tf.graph.patterns import uniform_value
from opweld.tf.graph.tables import table_contents
from opweld.tf.passes.columns.views import unpadded

Read = Callable[[Tensor], Expression | None]
# An op that chose entries, such as `Gather(values, kept)`. Given one of its results and a way to
# read what it chose from, it gives the expression; for any other tensor, None.
Pick = Callable[[Tensor, Read], Expression | None]

INTEGERS = (tf.int32, tf.int64)
# Past these sizes a vocabulary stays TensorFlow's table, since a fused one is part of the graph.
_LARGEST_VOCABULARY, _MOST_ENTRIES_IN_ALL = 100_000, 500_000
_EXACT = (*INTEGERS, tf.bool, tf.string)
_DEEPEST, _LARGEST_EXPRESSION = 24, 200
_SWAPPED = {"Greater": "Less", "LessEqual": "GreaterEqual"}
_LOGICAL = {"LogicalAnd": "Minimum", "LogicalOr": "Maximum"}


def feature(tensor: Tensor) -> ex.Feature:
    return ex.Feature(tensor, tensor.dtype.base_dtype.name)


class IdReader:
    def __init__(self, assets: Mapping[str, Path]) -> None:
        self._assets = assets
        self._by_contents: dict[tuple[tuple[Any, int], ...], ex.Vocabulary] = {}
        self._vocabulary = cache(self._load_vocabulary)

    def read(self, tensor: Tensor, picks: Sequence[Pick] = ()) -> Expression | None:
        """`tensor`, in terms of the values from before `picks`, the latest of which comes first."""

        @cache
        def at(tensor: Tensor, passed: int, depth: int) -> Expression | None:
            tensor = unpadded(tensor)
            if tensor.dtype not in (*_EXACT, tf.float32):
                return None
            found = None
            if passed < len(picks):
                found = picks[passed](tensor, lambda inner: at(inner, passed + 1, 0))
            if not found and depth < _DEEPEST and tensor.dtype in _EXACT:
                found = self._of_op(tensor.node, lambda inner: at(inner, passed, depth + 1))
            if found and not any(True for _ in islice(walk(found), _LARGEST_EXPRESSION, None)):
                return found
            return feature(tensor) if passed == len(picks) else None

        return at(tensor, 0, 0)

    def step_of(self, tensor: Tensor) -> Expression | None:
        """Just the op that gives `tensor`, if its result has the shape of its operands."""
        found = self._of_op(tensor.node, feature) if tensor.dtype in _EXACT else None
        return None if isinstance(found, Literal) else found

    def _of_op(self, node: Node, read: Read) -> Expression | None:
        match node.op:
            case "StringToHashBucketFast" | "StringToHashBucketStrong":
                return _hash(node, read)
            case "LookupTableFindV2" | "LookupTableFind":
                return self._find(node, read)
            case "AsString":
                return _decimal(node, read)
            case "Cast":
                return _cast(node, read)
            case "Bucketize":
                source = _plain(node.inputs[0], read)
                ordered = node.attr("boundaries") == sorted(node.attr("boundaries"))
                return (
                    ex.Buckets(source, (*node.attr("boundaries"),)) if source and ordered else None
                )
            case "LogicalNot":
                flag = read(node.inputs[0])
                return flag and apply("Equal", flag, Literal(0))
        return self._arithmetic(node, read)

    def _arithmetic(self, node: Node, read: Read) -> Expression | None:
        op = (_SWAPPED | _LOGICAL | {"SelectV2": "Select"}).get(node.op, node.op)
        if op not in (*ex.OPERATORS, "Select") or node.inputs[-1].dtype not in _EXACT:
            return None
        operands = self._operands(node, read)
        if operands is None:
            return None
        if node.inputs[-1].dtype == tf.string:
            return _compare_text(op, operands)
        if op == "FloorMod" and ex.bounds(operands[1])[0] <= 0:
            return None
        result = apply(op, *(operands[::-1] if node.op in _SWAPPED else operands))
        if isinstance(result, ex.Apply) and all(isinstance(o, Literal) for o in result.operands):
            return None
        return apply("Int32", result) if node.dtypes[0] == tf.int32 else result

    def _operands(self, node: Node, read: Read) -> list[Expression] | None:
        """The operands of an op, unless it broadcasts anything but a single value."""
        shaped = [
            t for t in node.inputs if t.rank != 0 and not (t.value is not None and t.shape == (1,))
        ]
        if len(shaped) > 1 and any(t.dims is None or t.dims != shaped[0].dims for t in shaped):
            return None
        operands = []
        for tensor in node.inputs:
            operand = self._literal(tensor)
            if operand is None and tensor in shaped:
                operand = read(tensor)
            if operand is None:
                return None
            operands.append(operand)
        return operands

    def _literal(self, tensor: Tensor) -> Expression | None:
        tensor = skip_identities(tensor)
        if tensor.op in ("LookupTableSizeV2", "LookupTableSize"):
            vocabulary = self._vocabulary(tensor.node.inputs[0])
            return Literal(len(vocabulary.ids)) if vocabulary else None
        value = uniform_value(tensor) if tensor.dtype in _EXACT else None
        if value is None:
            return None
        return ex.Word(value) if isinstance(value, bytes) else Literal(int(value))

    def _find(self, node: Node, read: Read) -> Expression | None:
        handle, keys, default = node.inputs
        otherwise = uniform_value(default) if default.rank == 0 else None
        if otherwise is None or not (vocabulary := self._vocabulary(handle)):
            return None
        key = read(keys)
        if key is None or isinstance(key, Literal):
            return None
        return ex.Find(key, vocabulary, otherwise, handle)

    def _load_vocabulary(self, handle: Tensor) -> ex.Vocabulary | None:
        contents = table_contents(handle, self._assets)
        if contents is None or contents[1].dtype.kind != "i":
            return None
        keys, ids = contents
        if len(keys) > _LARGEST_VOCABULARY:
            return None
        pairs = tuple(zip(keys.tolist(), ids.tolist(), strict=True))
        if sum(map(len, self._by_contents)) + len(pairs) > _MOST_ENTRIES_IN_ALL:
            return self._by_contents.get(pairs)
        known = ex.Vocabulary.of(keys.tolist(), ids.tolist(), keys.dtype == object)
        return self._by_contents.setdefault(pairs, known)


def _plain(tensor: Tensor, read: Read) -> Tensor | None:
    """The tensor of numbers that `tensor` holds unchanged."""
    found = read(tensor) if tensor.dtype in (tf.float32, *INTEGERS) else None
    return found.tensor if isinstance(found, ex.Feature) else None


def _cast(node: Node, read: Read) -> Expression | None:
    source, dtype = node.inputs[0], node.dtypes[0]
    if source.dtype == tf.float32:
        if dtype not in INTEGERS:
            return None
        if exact := _whole_numbers(source, read):
            return exact
        floats = _plain(source, read)
        return ex.Truncated(floats, dtype.name) if floats else None
    number = read(source)
    if number is None or tf.string in (source.dtype, dtype):
        return None
    if dtype == tf.bool:
        return apply("NotEqual", number, Literal(0))
    return apply("Int32", number) if dtype == tf.int32 else number


def _whole_numbers(floats: Tensor, read: Read) -> Expression | None:
    """The integers that were cast to `floats`, as Keras 3 does between layers, if none rounds."""
    if floats.op != "Cast" or floats.node.inputs[0].dtype not in INTEGERS:
        return None
    number = read(floats.node.inputs[0])
    return number if number and max(map(abs, ex.bounds(number))) <= 2**24 else None


def _decimal(node: Node, read: Read) -> Expression | None:
    plain = all(node.attrs[name] == value for name, value in opdefs.defaults(node.op).items())
    number = read(node.inputs[0]) if plain and node.inputs[0].dtype in INTEGERS else None
    return None if number is None or isinstance(number, Literal) else ex.Decimal(number)


def _hash(node: Node, read: Read) -> Expression | None:
    text = read(node.inputs[0])
    key = tuple(node.attr("key")) if "key" in node.attrs else None
    if text is None or (key is not None and len(key) != 2):
        return None
    return ex.Hash(text, node.attr("num_buckets"), key)


def _compare_text(op: str, operands: list[Expression]) -> Expression | None:
    """Text can only be compared with a constant, which comes last."""
    ordered = sorted(operands, key=lambda operand: isinstance(operand, Literal))
    literals = sum(isinstance(operand, Literal) for operand in operands)
    if op not in ("Equal", "NotEqual") or literals != 1:
        return None
    return ex.Apply(op, tuple(ordered))
