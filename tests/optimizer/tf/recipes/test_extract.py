import numpy as np
import pytest
import tensorflow as tf
from pydantic import ValidationError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from typer.testing import CliRunner

from opweld.cli import app
from opweld.errors import RecipeError
from tests.support.blocks import Block, apply, leaky
from tests.support.graphs import export, export_function, floats, placeholder, tf1


@pytest.fixture(scope="module", params=[False, True], ids=["saved_model", "frozen"])
def model(request, tmp_path_factory):
    def build():
        x = placeholder("x", [None, 4])
        hidden = tf.identity(tf.tanh(x, "tanh"), "hidden")
        left, right = tf.split(hidden, 2, axis=1, name="Split")
        with tf.control_dependencies([tf1.assert_less(x, 100.0)]):
            square = tf.multiply(left, left, "square")
        gain = tf1.get_variable("gain", [2], initializer=tf1.constant_initializer([2, 3]))
        scaled = tf.multiply(square - right, gain, "scaled")
        twice = tf.multiply(scaled, tf.constant(2.0, name="factor"), "twice")
        shifted = tf.add(twice, tf.constant(2.0, name="offset"), "shifted")
        return {"y": tf.identity(shifted, "result"), "z": square}

    return export(build, tmp_path_factory.mktemp("model"), frozen=request.param)


def test_a_square_with_a_control_input_has_one_input(model):
    block = Block(model, "square", "Split")
    assert block.inputs == {"input_0": "Split:0"}
    assert block.summary.ops == {"Mul": 1}
    assert block.results_in(model) == ["square"]
    result = apply(model, block.recipe(op={"op": "Square", "inputs": ["input_0"]}))
    assert result.ops["Square"] == 1
    result.assert_same({"x": floats(3, 4)})
    result.assert_both_reject({"x": np.full((1, 4), 200)})


@pytest.mark.parametrize(
    ("barriers", "ops"), [("Split", ""), ("Split:1 Split:0", ""), ("", "Split")]
)
def test_two_outputs_of_a_barrier_are_two_inputs_in_one_order(model, barriers, ops):
    block = Block(model, "scaled", barriers, ops)
    assert block.inputs == {"input_0": "Split:0", "input_1": "Split:1", "weight_0": "gain"}


def test_names_of_removed_identities_stand_for_what_took_their_place(model):
    block = Block(model, "result", "hidden")
    assert [port.source for port in block.summary.results] == ["shifted"]
    assert block.inputs["input_0"] == "tanh"
    assert block.path.read_text() == Block(model, "shifted/(shifted)", "tanh").path.read_text()
    assert Block(model, "result", ops="Identity").inputs["input_0"] == "tanh"


def test_a_barrier_frees_one_constant_and_not_its_equal(model):
    block = Block(model, "shifted", "scaled offset")
    assert block.inputs == {"input_0": "scaled", "input_1": "offset"}
    assert block.summary.constants == 1
    assert Block(model, "shifted", "scaled", "Const").summary.constants == 0


def test_a_barrier_that_is_not_reached_is_noted(model):
    assert Block(model, "twice", "scaled tanh").summary.notes == [
        "The block does not reach the barrier 'tanh'."
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("scaeld", "Split"), "unknown seed 'scaeld'; did you mean 'scaled'"),
        (("scaled", "split"), "unknown barrier 'split'; did you mean 'Split'"),
        (("scaled", "", "Splitt"), "unknown barrier op 'Splitt'; did you mean 'Split'"),
        (("scaled", "Split:2"), "no output 'Split:2': that node has 2"),
        (("scaled scaled", "Split"), "the seed 'scaled' is given 2 times"),
        (("scaled scaled:0", "Split"), "the seed 'scaled:0' repeats 'scaled'"),
        (("scaled", "tanh tanh"), "the barrier 'tanh' is given 2 times"),
        (("scaled", "scaled"), "'scaled' is both a seed and a barrier"),
        (("scaled", "scaled:0"), "'scaled' is both a seed and a barrier"),
        (("shifted result", "tanh"), "the seeds 'shifted' and 'result' have one value"),
        (("hidden", "tanh"), "'hidden' computes nothing"),
        (("factor", "tanh"), "'factor' is a weight or a constant"),
        (("square",), r"(?s)graph input 'x' with no barrier.*square\s+<- Split\s+<- tanh\s+<- x$"),
    ],
)
def test_errors_name_the_cause(model, arguments, cause):
    with pytest.raises((RecipeError, ValidationError), match=cause):
        Block(model, *arguments)


def test_the_model_is_never_overwritten(model):
    file = model.path if model.path.is_file() else model.path / "saved_model.pb"
    before = file.read_bytes()
    words = ["extract", str(model.path), "--seed", "tanh", "--barrier", "x", "-o", str(file)]
    result = CliRunner().invoke(app, [*words, "--force"])
    assert (result.exit_code, file.read_bytes()) == (1, before)
    assert "the input" in " ".join(result.output.split())


def test_every_variable_is_a_weight_of_its_own(tmp_path):
    """Although canonicalization makes constants of them, and merges the equal ones."""

    def build(values):
        first, second, scalar, order = (tf.Variable(value) for value in values)
        x = placeholder("x", [None, 2])
        return {"y": tf.gather((x * first + second) * scalar, order, axis=1, name="end")}

    block = Block(export(lambda: build([[2.0, 3], [2.0, 3], 4.0, [1, 0]]), tmp_path), "end", "x")
    assert list(block.inputs) == ["input_0", *(f"weight_{n}" for n in range(4))]
    other = export(lambda: build([[5.0, 6], [7.0, 8], 9.0, [0, 0]]), tmp_path)
    assert block.results_in(other) == ["end"]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    """Calls `layer` twice, loops over a third copy, and keeps a fourth that nothing calls."""
    kernels = [tf.Variable(floats(3, 3, seed=seed), name=f"kernel{seed}") for seed in range(2)]

    def dense(features, kernel):
        return leaky(tf.matmul(features, kernel, name="product"), "end")

    @tf.function(autograph=False)
    def layer(features, kernel):
        return dense(features, kernel)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    def unused(features):
        return dense(features, kernels[0])

    def step(i, state):
        return i + 1, dense(state, kernels[1])

    def serve(x):
        hidden = layer(layer(x, kernels[0].read_value()), kernels[1].read_value())
        return {"y": tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, [0, hidden])[1]}

    specs = [tf.TensorSpec([None, 3], name="x")]
    return export_function(serve, specs, tmp_path_factory.mktemp("nested"), kernels, unused)


def function_named(source, stem):
    [meta] = SavedModel.FromString((source.path / "saved_model.pb").read_bytes()).meta_graphs
    return next(
        f.signature.name for f in meta.graph_def.library.function if stem in f.signature.name
    )


@pytest.mark.parametrize(
    ("stem", "seed", "barriers"),
    [
        ("_layer_", "end", ""),
        ("_layer_", "Identity", "features kernel"),
        ("_layer_", "end:z:0", "features"),
        ("_unused_", "end", ""),
        ("while_body", "while/end", ""),
    ],
)
def test_a_block_from_any_function_is_found_in_all_of_them(nested, stem, seed, barriers):
    block = Block(nested, seed, barriers, function=function_named(nested, stem))
    assert block.summary.ops == {"MatMul": 1, "Mul": 1, "Maximum": 1}
    assert len(block.inputs) == 2
    assert [bool(copy.function) for copy in block.match(nested).copies] == [False, False, True]


def test_the_function_may_be_left_out_and_its_copies_are_replaced(nested):
    block = Block(nested, "end", "product")
    leaky_relu = {"op": "LeakyRelu", "inputs": ["input_0"], "attrs": {"alpha": 0.1}}
    result = apply(nested, block.recipe(op=leaky_relu))
    assert (result.ops["LeakyRelu"], result.ops["Maximum"]) == (3, 0)
    result.assert_same({"x": floats(2, 3)})


def test_calls_are_named_as_their_caller_shows_them(nested):
    serve = function_named(nested, "inference_serve")
    block = Block(nested, "PartitionedCall_1", "PartitionedCall", function=serve)
    assert block.summary.ops == {"MatMul": 1, "Mul": 1, "Maximum": 1}
    with pytest.raises(RecipeError, match="a pattern holds no control flow"):
        Block(nested, "while", function=serve)


def test_an_unknown_function_gives_the_nearest(nested):
    name = function_named(nested, "_layer_")
    with pytest.raises(RecipeError, match=f"unknown function .* did you mean '{name}'"):
        Block(nested, "end", function=name.replace("layer", "layr"))
