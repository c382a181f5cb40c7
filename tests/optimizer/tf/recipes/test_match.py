import random
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from opweld.backend import Source
from opweld.errors import LimitError
from opweld.tf.io import variables
from tests.support.blocks import Block, apply
from tests.support.graphs import export, floats, placeholder, rewrite, tf1


def frozen(tmp_path, compute, shape=(3, 3)):
    """A graph of `end = compute(x, y)`."""

    def build():
        return {
            "out": tf.identity(compute(placeholder("x", shape), placeholder("y", shape)), "end")
        }

    return export(build, tmp_path, frozen=True)


@pytest.mark.parametrize(
    ("cut", "other", "difference"),
    [
        (lambda x, y: x * 2 + y, lambda x, y: x * 3 + y, "expected the constant 2.0, found 3.0"),
        (lambda x, y: x * 2 + y, lambda x, y: x * [2.0] + y, "found [2.0]"),
        (tf.matmul, lambda x, y: tf.matmul(x, y, transpose_b=True), "MatMul has transpose_b=True"),
        (lambda x, y: x * x - y, lambda x, y: x * y - y, "expected x:0 again, found y:0"),
        (lambda x, y: tf.exp(x) - y, lambda x, y: y - tf.exp(x), "expected Exp, found Placeholder"),
        (lambda x, y: x - y, lambda x, y: tf.cast(x, "int32") - tf.cast(y, "int32"), "T=tf.int32"),
        (lambda x, y: x - y, lambda x, y: x + y, "The model has no Sub"),
        (lambda x, y: tf.unstack(x)[0] * y, lambda x, y: tf.unstack(x)[1] * y, "found output 1"),
    ],
)
def test_a_near_copy_is_no_match_and_the_difference_is_named(tmp_path, cut, other, difference):
    source = frozen(tmp_path, cut)
    block = Block(source, "end", "x y")
    assert len(block.match(source).copies) == 1
    found = block.match(frozen(tmp_path, other))
    assert not found.copies
    assert difference in str(found.closest_miss)


def test_the_closest_miss_may_differ_in_its_last_op_alone(tmp_path):
    block = Block(frozen(tmp_path, lambda x, y: tf.exp(x * 2) - y), "end", "x y")
    other = frozen(tmp_path, lambda x, y: tf.add(tf.exp(x * 2), y, "near") - x)
    miss = block.match(other).closest_miss
    assert (miss.node, miss.difference) == ("near", "expected Sub, found AddV2")


@pytest.mark.parametrize(
    "along",
    [
        lambda x, axis: tf.reduce_sum(x, axis),
        lambda x, axis: tf.reduce_mean(x, tf.constant([axis], tf.int64 if axis > 0 else tf.int32)),
        lambda x, axis: tf.concat([x, x], axis),
        lambda x, axis: tf.unstack(x, axis=axis)[0],
    ],
)
def test_an_axis_may_count_from_either_end(tmp_path, along):
    last, second, first = (
        frozen(tmp_path, lambda x, y, axis=axis: tf.exp(along(x, axis)), (3, 3, 3))
        for axis in (-1, 2, 1)
    )
    block = Block(last, "end", "x")
    assert not block.results_in(first)
    assert Block(second, "end", "x").results_in(last)
    result = apply(second, block.as_graph())
    assert result.replaced == 1
    result.assert_same({"x": floats(3, 3, 3)})


def test_swapped_operands_match_and_a_weight_stays_the_weight(tmp_path):
    block = Block(frozen(tmp_path, lambda x, y: x * floats(3) + tf.exp(y)), "end", "x y")
    swapped = frozen(tmp_path, lambda x, y: tf.exp(x) + tf.constant(floats(3), name="w") * y)
    [copy] = block.match(swapped).copies
    assert copy.inputs == {"input_0": "y", "input_1": "x", "weight_0": "w"}


def test_a_size_matches_where_it_was_folded_to_the_same_value(tmp_path):
    def flat(x, y):
        return tf.reshape(x, [tf.shape(x)[0] * 2, -1])

    block = Block(frozen(tmp_path, flat, [None, 4]), "end", "x")
    assert block.summary.ops["Shape"] == 1
    assert len(block.match(frozen(tmp_path, flat, [3, 4])).copies) == 1
    found = block.match(frozen(tmp_path, lambda x, y: tf.reshape(x, [4, -1]), [3, 4]))
    assert "expected the size that Pack computes" in found.closest_miss.difference


def test_a_table_may_be_a_constant_in_one_export_and_a_variable_in_another(tmp_path, monkeypatch):
    def model(rows):
        def build():
            table = tf.Variable(floats(rows, 4), name="table")
            found = tf.gather(table, placeholder("ids", [None], tf.int32))
            return {"y": tf.matmul(found, tf.transpose(table), name="end")}

        return export(build, tmp_path)

    monkeypatch.setattr(variables, "LARGEST_CONSTANT_BYTES", 200)
    small, large = model(5), model(50)
    from_small, from_large = Block(small, "end", "ids"), Block(large, "end", "ids")
    assert from_small.summary.ops == from_large.summary.ops == {"GatherV2": 1, "MatMul": 1}
    assert from_small.results_in(large) == from_large.results_in(small) == ["end"]
    for recipe in (from_small.as_graph(), from_small.recipe(xla=True)):
        result = apply(large, recipe)
        assert (result.replaced, result.ops["ResourceGather"], result.ops["GatherV2"]) == (1, 1, 0)
        result.assert_same({"ids": [49, 0]})


def test_a_pattern_that_would_backtrack_without_end_is_refused(tmp_path):
    def tree(last):
        def build():
            level = [placeholder(f"x{n}", [2]) for n in range(64)]
            while len(level) > 1:
                level = [a + b for a, b in zip(level[::2], level[1::2], strict=True)]
            return {"y": tf.subtract(level[0], last(placeholder("z", [2])), "end")}

        return export(build, tmp_path, frozen=True)

    block = Block(tree(tf.exp), "end", ops="Placeholder")
    with pytest.raises(LimitError, match="still backtracking at 'end'"):
        block.match(tree(tf.tanh))


UNARY = [
    tf.tanh,
    tf.nn.relu,
    tf.transpose,
    lambda x: x * 0.5,
    lambda x: x + floats(4),
    lambda x: x - tf.reduce_mean(x, 1, keepdims=True),
    lambda x: tf.concat(tf.split(x, 2)[::-1], 0),
]
BINARY = [tf.add, tf.subtract, tf.multiply, tf.maximum, lambda a, b: tf.tanh(a @ b)]


def random_graph(rng):
    """Returns the graph, and the names of the tensors that its steps give."""
    with tf.Graph().as_default() as graph:
        tensors = [placeholder(name, [4, 4]) for name in "xy"]
        for _ in range(rng.randint(4, 14)):
            step = rng.choice(UNARY + BINARY)
            tensors.append(step(*(rng.choice(tensors[-4:]) for _ in range(1 + (step in BINARY)))))
        tf1.add_n([tf.sin(tensor) for tensor in tensors], "out")
    return graph.as_graph_def(), [tensor.op.name for tensor in tensors]


def disguised(graph_def, rng):
    """With other names, in another order, and with commuting operands swapped."""
    nodes = rng.sample(list(graph_def.node), len(graph_def.node))
    names = {node.name: f"n{number}" for number, node in enumerate(nodes)}
    other = tf1.GraphDef(node=nodes, versions=graph_def.versions)
    for node in other.node:
        node.name = names[node.name]
        inputs = [names[name] + colon + port for name, colon, port in map(_parts, node.input)]
        swap = node.op in ("AddV2", "Mul") and rng.random() < 0.5
        node.input[:] = inputs[::-1] if swap else inputs
    return other, names


def _parts(reference):
    return reference.partition(":")


def saved(graph_def, folder):
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.pb"
    path.write_bytes(graph_def.SerializeToString())
    return Source("frozen_graph", path)


@given(seed=st.integers(0, 2**32))
def test_a_random_block_is_found_again_in_disguise_and_replaced(tmp_path, seed):
    rng = random.Random(seed)
    graph_def, steps = random_graph(rng)
    source = saved(graph_def, tmp_path)
    # Steps that are equal get merged, so only those that are left are named.
    left = rewrite(source, "canonicalize").model.graph.nodes
    alive = [name for name in steps[2:] if name in left]
    seeds = rng.sample(alive, min(len(alive), rng.randint(1, 2)))
    barriers = [name for name in alive if name not in seeds and rng.random() < 0.25]
    block = Block(source, " ".join(seeds), " ".join(barriers), "Placeholder")

    other_def, names = disguised(graph_def, rng)
    other = saved(other_def, tmp_path)
    found = block.results_in(other)
    assert found if seeds[1:] else names[seeds[0]] in found
    result = apply(other, block.as_graph())
    assert result.replaced or "depends on one of its results" in result.misses
    result.assert_same({names["x"]: floats(4, 4), names["y"]: floats(4, 4, seed=1)})
