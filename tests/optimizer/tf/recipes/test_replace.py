import pytest
import tensorflow as tf

import opweld
from opweld.errors import RecipeError, VerificationError
from tests.support.blocks import Block, apply, leaky, looped
from tests.support.graphs import export, floats, placeholder
from tests.support.user_op import build_user_library

LEAKY_RELU = {"op": "LeakyRelu", "inputs": ["input_0"], "attrs": {"alpha": 0.1}}
ANY_RATE = {**LEAKY_RELU, "attrs": {"alpha": {"from": "const_0"}}}
REQUEST = {"x": floats(5, 4)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def build():
        x = placeholder("x", [None, 4])
        first = leaky(x, "first")
        return {"y": leaky(tf.sin(first), "second"), "inner": tf.exp(first.op.inputs[1])}

    return export(build, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def block(model):
    return Block(model, "first", "x")


def test_both_copies_are_replaced_and_an_outside_user_keeps_its_value(model, block):
    result = apply(model, block.recipe(op=LEAKY_RELU), target="portable")
    assert (result.ops["LeakyRelu"], result.ops["Maximum"], result.ops["Mul"]) == (2, 0, 1)
    result.assert_same(REQUEST)


def test_a_graph_may_read_the_patterns_constants(model, block):
    nodes = [
        {"name": "zero", "op": "Const", "attrs": {"dtype": "float32", "value": 0}},
        {"name": "positive", "op": "Greater", "inputs": ["input_0", "zero"]},
        {"name": "small", "op": "Mul", "inputs": ["input_0", "const_0"]},
        {"name": "chosen", "op": "SelectV2", "inputs": ["positive", "input_0", "small"]},
    ]
    result = apply(model, block.recipe(graph={"nodes": nodes, "results": ["chosen"]}))
    assert (result.ops["SelectV2"], result.ops["Maximum"]) == (2, 0)
    result.assert_same(REQUEST)


def test_xla_compiles_each_copy_but_not_for_portable(model, block):
    recipe = block.recipe(xla=True)
    result = apply(model, recipe, recipe)
    assert result.contexts["recipes"].rewrites == {"copies compiled with XLA": 2}
    assert not result.model.graph.find("Maximum")
    result.assert_same(REQUEST)
    with pytest.raises(RecipeError, match="XLA is refused for the portable target"):
        apply(model, recipe, target="portable")


def test_one_of_our_ops_replaces_a_block_but_not_for_portable(tmp_path):
    def build():
        powers = tf.exp(placeholder("x", [None, 4]))
        return {"y": tf.identity(powers / tf.reduce_sum(powers, -1, keepdims=True), "end")}

    source = export(build, tmp_path)
    recipe = Block(source, "end", "x").recipe(op={"op": "OpweldSoftmax", "inputs": ["input_0"]})
    result = apply(source, recipe)
    assert (result.ops["OpweldSoftmax"], result.ops["Exp"]) == (1, 0)
    result.assert_same(REQUEST)
    with pytest.raises(RecipeError, match="OpweldSoftmax is refused for the portable target"):
        apply(source, recipe, target="portable")


def test_an_op_of_the_users_needs_its_library_and_is_not_portable(model, block, tmp_path):
    libraries = [build_user_library(tmp_path)]
    recipe = block.recipe(libraries, op={"op": "UserLeaky", "inputs": ["input_0"]})
    result = apply(model, recipe, op_libraries=libraries)
    assert (result.ops["UserLeaky"], result.ops["Maximum"]) == (2, 0)
    result.assert_same(REQUEST)
    with pytest.raises(RecipeError, match="UserLeaky is refused for the portable target"):
        apply(model, recipe, op_libraries=libraries, target="portable")
    # The op is stateful, and so is trusted only along with its library.
    with pytest.raises(RecipeError, match="UserLeaky may reach files"):
        apply(model, recipe)


@pytest.mark.parametrize(("length", "replaced", "left"), [(4, 2, 0), (5, 2, 1)])
def test_overlapping_copies_replace_no_node_twice(tmp_path, length, replaced, left):
    def build():
        x = placeholder("x", [None, 4])
        for number in range(length):
            x = tf.nn.relu(x, f"relu{number}")
        return {"y": x}

    source = export(build, tmp_path)
    block = Block(source, "relu1", "x")
    copies = block.match(source).copies
    assert (len(copies), sum(not copy.overlaps for copy in copies)) == (length - 1, replaced)
    result = apply(source, block.recipe(op={**LEAKY_RELU, "attrs": {"alpha": 0}}))
    assert (result.ops["LeakyRelu"], result.ops["Relu"]) == (replaced, left)
    result.assert_same(REQUEST)


def test_copies_that_share_an_inner_node_are_both_replaced(tmp_path):
    def build():
        x = placeholder("x", [None, 4])
        return {key: tf.add(tf.exp(x), floats(4, seed=n), key) for n, key in enumerate("ab")}

    source = export(build, tmp_path)
    result = apply(source, Block(source, "a", "x").as_graph())
    assert result.replaced == 2
    result.assert_same(REQUEST)


def test_two_results_become_the_outputs_of_one_op(tmp_path):
    def build():
        x = placeholder("x", [None, 4])
        halves = [tf.slice(x, [0, at], [-1, 2], f"half{at}") for at in (0, 2)]
        return {"y": halves[0] - halves[1]}

    source = export(build, tmp_path)
    nodes = [
        {"name": "axis", "op": "Const", "attrs": {"dtype": "int32", "value": 1}},
        {"name": "split", "op": "Split", "inputs": ["axis", "input_0"], "attrs": {"num_split": 2}},
    ]
    graph = {"nodes": nodes, "results": ["split:1", "split:0"]}
    result = apply(source, Block(source, "half2 half0", "x").recipe(graph=graph))
    assert (result.ops["Split"], result.ops["Slice"]) == (1, 0)
    result.assert_same(REQUEST)


def test_a_copy_whose_input_depends_on_its_result_is_left_alone(tmp_path):
    def build():
        first = tf.exp(placeholder("x", [None, 4]), "first")
        return {"y": tf.add(first, tf.sin(first, "between"), "second")}

    source = export(build, tmp_path)
    result = apply(source, Block(source, "first second", "x between").recipe(xla=True))
    assert not result.replaced
    assert "depends on one of its results" in result.misses


def test_a_random_copy_is_left_alone(tmp_path):
    def build():
        x = placeholder("x", [None, 4])
        return {"y": tf.add(x, tf.random.uniform(tf.shape(x)), "end")}

    source = export(build, tmp_path)
    result = apply(source, Block(source, "end", "x").as_graph())
    assert not result.replaced
    assert "RandomUniform is random" in result.misses


@pytest.mark.parametrize("frames", [True, False])
@pytest.mark.parametrize("outside", [True, False])
def test_a_copy_in_a_loop_is_replaced(tmp_path, block, frames, outside):
    def build():
        x, rate = placeholder("x", [None, 4]), tf.identity(0.1) if outside else 0.1
        return {"y": looped(lambda h: leaky(h, "h", rate), x, frames)}

    source = export(build, tmp_path)
    for recipe in (block.as_graph(), block.recipe(op=ANY_RATE)):
        result = apply(source, recipe)
        assert (result.replaced, result.ops["NextIteration"]) == (1, 2 * frames)
        result.assert_same(REQUEST)


@pytest.mark.parametrize("frames", [True, False])
def test_an_axis_in_a_loop_may_count_from_either_end(tmp_path, frames):
    def centered(x, axis):
        return tf.subtract(x, tf.reduce_mean(x, axis, keepdims=True), "end")

    def build():
        x = placeholder("x", [None, 4])
        return {"y": looped(lambda h: centered(h @ floats(4, 4), 1), x, frames)}

    plain = export(lambda: {"y": centered(placeholder("x", [None, 4]), -1)}, tmp_path)
    source = export(build, tmp_path)
    result = apply(source, Block(plain, "end", "x").as_graph())
    assert result.replaced == 1
    result.assert_same(REQUEST)


@pytest.mark.parametrize(("barriers", "name"), [("x", "const_0"), ("x mul/y", "input_1")])
def test_each_copy_gives_its_own_scalar_to_an_attribute(tmp_path, barriers, name):
    def build():
        x = leaky(leaky(placeholder("x", [None, 4]), "first", 0.1), "second", 0.25)
        return {"y": leaky(x, "computed", tf.reduce_max(tf.sigmoid(x)))}

    source = export(build, tmp_path)
    op = {**LEAKY_RELU, "attrs": {"alpha": {"from": name}}}
    result = apply(source, Block(source, "first", barriers).recipe(op=op))
    rates = [node.attr("alpha") for node in result.model.graph.find("LeakyRelu")]
    assert (rates, result.ops["Maximum"]) == (pytest.approx([0.1, 0.25]), 1)
    result.assert_same(REQUEST)


STORED = """\
version: 1
inputs:
- {name: input_0, dtype: float32}
- {name: weight_0, dtype: float32, weight: true}
nodes:
- {name: real_div_0, op: RealDiv, inputs: [input_0, weight_0]}
- {name: const_0, op: Const, attrs: {dtype: float32, value: 3.0}}
- {name: real_div_1, op: RealDiv, inputs: [real_div_0, const_0]}
- {name: softmax_0, op: Softmax, inputs: [real_div_1]}
- {name: log_0, op: Log, inputs: [softmax_0]}
results: [log_0]
graph:
  nodes:
  - {name: both, op: Mul, inputs: [weight_0, const_0]}
  - {name: scaled, op: DivNoNan, inputs: [input_0, both]}
  - {name: end, op: LogSoftmax, inputs: [scaled]}
  results: [end]
"""


def test_a_stored_recipe_matches_ops_that_grappler_would_respell(tmp_path):
    def build():
        return {"y": tf.math.log(tf.nn.softmax(placeholder("x", [None, 4]) / floats(4) / 3))}

    (tmp_path / "stored.yaml").write_text(STORED)
    result = apply(export(build, tmp_path), tmp_path / "stored.yaml")
    assert (result.replaced, result.ops["LogSoftmax"]) == (1, 1)
    result.assert_same(REQUEST)


def text(value):
    return {"name": "text", "op": "Const", "attrs": {"dtype": "string", "value": value}}


def through(node):
    """A graph that runs `node`, and parses its text."""
    parse = {"name": "parse", "op": "StringToNumber", "inputs": ["it"]}
    return {"graph": {"nodes": [text("a"), {"name": "it", **node}, parse], "results": ["parse"]}}


PYTHON = {"token": "pyfunc_0", "Tout": ["string"]}
CALL = {"op": "PartitionedCall", "inputs": ["input_0"], "attrs": {"f": "f", "Tout": ["float32"]}}


@pytest.mark.parametrize(
    ("replacement", "cause"),
    [
        ({"op": {**LEAKY_RELU, "op": "LeakyRelo"}}, "did you mean 'LeakyRelu'"),
        ({"op": {**LEAKY_RELU, "attrs": {"alfa": 1}}}, "did you mean 'alpha'"),
        ({"op": {**LEAKY_RELU, "attrs": {"alpha": "x"}}}, "alpha must be of type float"),
        ({"op": {**LEAKY_RELU, "attrs": {"T": "int32"}}}, "TensorFlow refuses it"),
        ({"op": {"op": "Maximum", "inputs": ["input_0"]}}, r"takes \(x, y\), but has 1 inputs"),
        ({"op": {"op": "Cast", "inputs": ["input_0"]}}, "needs the attribute DstT"),
        ({"op": {"op": "IsNan", "inputs": ["input_0"]}}, "is float32, but its replacement bool"),
        ({"op": {"op": "Unpack", "inputs": ["input_0"], "attrs": {"num": 10**9}}}, "between 0"),
        ({"op": CALL}, "calls a function"),
        (through({"op": "ReadFile", "inputs": ["text"]}), "ReadFile reads files"),
        (through({"op": "PyFuncStateless", "attrs": PYTHON}), "PyFuncStateless runs Python"),
        (through({"op": "Const", "attrs": {"dtype": "int32", "value": 1.5}}), "does not fit"),
    ],
)
def test_a_bad_replacement_is_refused_with_the_cause(block, replacement, cause):
    with pytest.raises(RecipeError, match=cause):
        block.recipe(**replacement)


def test_a_recipe_with_no_copy_says_what_differs(tmp_path, block):
    source = export(lambda: {"y": leaky(placeholder("x", [None, 4]), "end", 0.5)}, tmp_path)
    result = apply(source, block.recipe(op=LEAKY_RELU))
    assert "recipe.yaml has no copy: expected the constant 0.1" in result.misses


def test_a_recipe_that_changes_the_outputs_fails_the_job(model, block, tmp_path):
    recipe = block.recipe(op={**LEAKY_RELU, "attrs": {"alpha": 0.2}})
    config = {"passes": [], "benchmark": False}
    with pytest.raises(VerificationError, match=r"a recipe changes the outputs: .*'y'.* 0\.\d"):
        opweld.optimize(model.path, tmp_path / "out", config, recipes=[recipe])
    assert not (tmp_path / "out").exists()
