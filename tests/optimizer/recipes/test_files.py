import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from opweld.errors import RecipeError
from opweld.recipes import MAX_FILE_BYTES, parse_pattern, parse_recipe
from opweld.recipes.drawing import draw
from opweld.recipes.files import render

PATTERN = """\
version: 1
inputs:
- {name: x, dtype: float32}
nodes:
- {name: rate, op: Const, attrs: {dtype: float32, value: 1e-1}}
- {name: scaled, op: Mul, inputs: [x, rate]}
- {name: leaky, op: Maximum, inputs: [x, scaled]}
results: [leaky]
"""
RECIPE = PATTERN + "op: {op: LeakyRelu, inputs: [x], attrs: {alpha: 0.1}}\n"


@pytest.mark.parametrize(
    "data",
    [
        b"\n" + RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.encode("utf-16"),
        json.dumps(yaml.safe_load(RECIPE.replace("1e-1", "0.1")), indent="\t").encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    assert parse_recipe(data) == parse_recipe(RECIPE.encode())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected keys with values"),
        (PATTERN, "a pattern with no replacement"),
        (RECIPE.replace("version: 1", "version: 2"), "version: Input should be 1"),
        (RECIPE.replace("results", "result"), "did you mean 'results'"),
        (RECIPE.replace("[x, scaled]", "[x, scald]"), "did you mean 'scaled'"),
        (RECIPE.replace("[x, rate]", "[leaky, rate]"), "'scaled' must come after 'leaky'"),
        (RECIPE.replace("name: rate", "name: x"), "the name 'x' is given 2 times"),
        (RECIPE.replace("[x, scaled]", "[x, x]"), "no result of the pattern needs 'scaled'"),
        (RECIPE.replace("[leaky]", "[leaky, x]"), "'x' must be an op"),
        (RECIPE.replace("inputs: [x],", "inputs: [scaled],"), "unknown input or node 'scaled'"),
        (RECIPE + "xla: true", "one replacement"),
        (RECIPE + "range: {y: [0, 1]}", "range: unknown input 'y'"),
        (RECIPE + "range: {x: [1, 0]}", "lower bound of x must come first"),
        (RECIPE.replace("alpha: 0.1", "alpha: {from: rat}"), "did you mean 'rate'"),
        (PATTERN + "graph: {nodes: [], results: [x, x]}", "has 2 results, and the pattern 1"),
        (RECIPE + "results: [scaled]", "the key 'results' is given 2 times"),
        (PATTERN + "op: !!python/name:len", "could not determine a constructor"),
        (RECIPE + "#" * MAX_FILE_BYTES, "larger than 1 MiB"),
        (PATTERN + "op: &loop [*loop]", "expands to more than"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_recipe_is_refused_with_its_name_and_the_cause(text, cause):
    with pytest.raises(RecipeError, match=rf"(?s)^mine\.yaml.*{cause}"):
        parse_recipe(text.encode(), "mine.yaml")


@given(st.binary(max_size=200))
def test_any_bytes_give_a_recipe_error(data):
    with pytest.raises(RecipeError):
        parse_recipe(b"\n" + data)


TEXT = st.text() | st.sampled_from(["1e-4", "no", "null", "a\nb", "</text><script>"])
VALUES = st.recursive(
    TEXT | st.binary() | st.integers() | st.floats(allow_nan=False) | st.booleans(),
    st.lists,
    max_leaves=5,
)


@given(VALUES, TEXT)
def test_any_value_comes_back_from_one_line_and_is_drawn_as_text(value, source):
    file = parse_recipe(RECIPE.encode())
    file.nodes[0].attrs["value"] = value
    file.inputs[0] = file.inputs[0].model_copy(update={"source": source})
    text = render(file)
    assert parse_recipe(text.encode()) == file
    assert len(text.splitlines()) == len(RECIPE.splitlines()) + 1
    assert not ElementTree.fromstring(draw(file)).findall(".//{*}script")


def test_the_drawing_has_each_op_below_its_operands():
    svg = ElementTree.fromstring(draw(parse_pattern(PATTERN.encode())))
    boxes = {box.find("{*}text").text: box for box in svg.findall("{*}g")}
    tops = {name: int(box.get("transform").split(",")[1][:-1]) for name, box in boxes.items()}
    assert sorted(tops, key=tops.get) == ["x", "Mul", "Maximum"]
    assert "0.1" in "".join(boxes["Mul"].itertext())


def test_reading_a_file_needs_no_runtime():
    script = (
        "import sys; sys.modules.update(tensorflow=None, numpy=None, google=None);"
        "from opweld.recipes import parse_recipe; parse_recipe(sys.stdin.buffer.read())"
    )
    result = subprocess.run([sys.executable, "-c", script], input=RECIPE.encode())
    assert result.returncode == 0
