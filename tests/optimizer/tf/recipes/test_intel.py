"""The files of Intel's model_modifier, built from its message definitions."""

import pytest
import tensorflow as tf
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef

from opweld.errors import RecipeError
from opweld.recipes import parse_recipe
from opweld.tf.recipes.commands import match_pattern
from tests.support.blocks import apply
from tests.support.graphs import export, floats, placeholder

FLOAT = AttrValue(type=tf.float32.as_datatype_enum)
NODE = ".tensorflow.NodeDef"
MESSAGES = {
    "Pattern": {"seed_nodes": NODE, "internal_nodes": NODE, "inputs": None},
    "Recipe": {"source_pattern": ".modifier_test.Pattern", "target_node": NODE},
}


def message_classes():
    file = descriptor_pb2.FileDescriptorProto(name="modifier_test.proto", package="modifier_test")
    file.dependency.append(NodeDef.DESCRIPTOR.file.name)
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            message.field.add(
                name=field,
                number=number,
                type="TYPE_MESSAGE" if kind else "TYPE_STRING",
                type_name=kind,
                label="LABEL_REPEATED" if name == "Pattern" else "LABEL_OPTIONAL",
            )
    added = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(added.message_types_by_name[n]) for n in MESSAGES]


Pattern, Recipe = message_classes()


def node(name, op, *inputs, **attrs):
    return NodeDef(name=name, op=op, input=inputs, attr={"T": FLOAT, **attrs})


def written(message, folder):
    (path := folder / "intel.pb").write_bytes(message.SerializeToString())
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def build():
        x = placeholder("x", [None, 2])
        for n in range(2):
            difference = x @ tf.Variable(floats(2, 2, seed=n)) - tf.Variable(floats(2, seed=n))
            x = tf.add(difference * difference, 0.5, f"end{n}")
        return {"y": x}

    return export(build, tmp_path_factory.mktemp("model"))


def in_a_graph():
    nodes = [
        node("square", "Mul", "kept", "sub:0", "^check"),
        node("kept", "Identity", "sub", _output_shapes=AttrValue()),
        node("sub", "Sub", "product", "bias/read"),
        node("bias/read", "Identity", "bias"),
    ]
    return Pattern(seed_nodes=nodes[:1], internal_nodes=nodes[1:], inputs=["bias", "product"])


def in_a_function():
    nodes = [
        node("square", "Mul", "sub:z:0", "sub:z:0"),
        node("sub", "Sub", "product:product:0", "read:value:0"),
        NodeDef(name="read", op="ReadVariableOp", input=["bias"], attr={"dtype": FLOAT}),
    ]
    return Pattern(seed_nodes=nodes[:1], internal_nodes=nodes[1:], inputs=["bias", "product"])


@pytest.mark.parametrize("pattern", [in_a_graph, in_a_function])
def test_a_recipe_replaces_every_copy(model, tmp_path, pattern):
    target = node("fused", "SquaredDifference", "product", "bias")
    recipe = written(Recipe(source_pattern=pattern(), target_node=target), tmp_path)
    result = apply(model, recipe)
    assert (result.ops["SquaredDifference"], result.ops["Sub"]) == (2, 0)
    result.assert_same({"x": floats(3, 2)})


@pytest.mark.parametrize(("offset", "copies"), [(0.5, 2), (0.25, 0)])
def test_a_pattern_is_canonicalized_and_its_constants_compared(model, tmp_path, offset, copies):
    value = AttrValue(tensor=tf.make_tensor_proto(offset))
    constant = NodeDef(name="c", op="Const", attr={"dtype": FLOAT, "value": value})
    pattern = Pattern(
        seed_nodes=[node("end", "Add", "c", "x")], internal_nodes=[constant], inputs=["x"]
    )
    assert len(match_pattern(model.path, written(pattern, tmp_path)).copies) == copies
    with pytest.raises(RecipeError, match="a pattern with no replacement"):
        parse_recipe(pattern.SerializeToString())


@pytest.mark.parametrize(
    ("seed", "target", "cause"),
    [
        (node("a", "Neg", "x"), node("t", "Bert", "x"), "unknown op 'Bert'.*needs its library"),
        (node("a", "Neg", "x"), node("t", "Neg", "z"), "target node: unknown input 'z'"),
        (node("a", "Identity", "a"), node("t", "Neg", "x"), "form a cycle"),
        (node("a", "Sub", "x"), node("t", "Neg", "x"), "should have 2 inputs"),
        (NodeDef(name="a", op="Neg", input=["x"]), node("t", "Neg", "x"), "incomplete node"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(model, tmp_path, seed, target, cause):
    recipe = Recipe(source_pattern=Pattern(seed_nodes=[seed], inputs=["x"]), target_node=target)
    with pytest.raises(RecipeError, match=rf"intel\.pb: .*{cause}"):
        apply(model, written(recipe, tmp_path))
