from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support.onnx_bags import PADDING, SPELLINGS, Spelling, bag_model, bag_requests
from tests.support.onnx_graphs import Optimized, answer, served

OLD_OPSETS = [
    Spelling("script", mode, weighted=mode == "sum", opset=opset)
    for opset in (12, 14, 17)
    for mode in ("sum", "mean", "max")
]


@pytest.mark.parametrize("spelling", SPELLINGS + OLD_OPSETS, ids=str)
def test_a_loop_is_replaced_and_answers_or_refuses_as_before(spelling):
    result = Optimized(bag_model(spelling), "replace_bags")
    assert result.rewrites == {"EmbeddingBag loops replaced": 1}
    assert "Loop" not in result.ops
    assert result.proto.opset_import == result.original.opset_import
    assert result.agrees_on(bag_requests([spelling])) > 75


@pytest.mark.parametrize("spelling", [s for s in SPELLINGS if s.form != "matrix"][::3], ids=str)
def test_bags_of_one_kind_share_their_ops(spelling):
    few, many = (Optimized(bag_model(*[spelling] * count), "replace_bags") for count in (2, 4))
    assert few.ops["ScatterElements"] - 2 * (spelling.form == "closed") <= 5
    assert many.ops["CumSum"] == few.ops["CumSum"]
    assert many.agrees_on(bag_requests([spelling] * 4)) > 75


def test_bags_of_different_kinds_in_one_model():
    spellings = [Spelling(), Spelling("dynamo", "mean"), Spelling(), Spelling("padding", "max")]
    result = Optimized(bag_model(*spellings), "replace_bags")
    assert "Loop" not in result.ops
    assert result.agrees_on(bag_requests(spellings)) > 75


def test_a_bag_whose_weights_come_from_another_is_not_merged_with_it():
    spelling = Spelling(weighted=True)
    model = bag_model(spelling, spelling)
    next(node for node in model.graph.node if "weights_1" in node.input).input[0] = "pooled_0"
    result = Optimized(model, "replace_bags")
    assert "Loop" not in result.ops
    assert result.agrees_on(bag_requests([spelling] * 2, wild=False)) > 75


@pytest.mark.parametrize(
    "spelling", [Spelling(), Spelling("dynamo"), Spelling(form="matrix")], ids=str
)
@pytest.mark.parametrize("wrong", [9, -10, 2**32])
def test_an_id_outside_the_table_is_an_error(spelling, wrong):
    running = served(Optimized(bag_model(spelling), "replace_bags").proto)
    feeds = {"ids_0": np.array([[1, 2, 3, 4, 5]] * 2)}
    if spelling.form != "matrix":
        feeds = {"ids_0": feeds["ids_0"].ravel(), "offsets_0": np.array([0, 5])}
    assert answer(running, feeds)
    feeds["ids_0"].flat[7] = wrong
    assert answer(running, feeds) is None


@pytest.mark.parametrize("form", ["offsets", "matrix"])
def test_a_nan_in_the_padding_row_stays_out(form):
    spelling = Spelling("padding", "mean", form)
    model = bag_model(spelling)
    table = numpy_helper.to_array(model.graph.initializer[-1]).copy()
    table[PADDING] = np.nan
    model.graph.initializer[-1].CopyFrom(numpy_helper.from_array(table, "table_0"))
    assert Optimized(model, "replace_bags").agrees_on(bag_requests([spelling], 20, False)) == 20


def test_threads_lose_no_entries():
    running = served(Optimized(bag_model(Spelling()), "replace_bags").proto, threads=4)
    feeds = {"ids_0": np.arange(100_000) % 9, "offsets_0": np.array([0, 3])}
    answers = {running.run(None, feeds)[0].tobytes() for _ in range(8)}
    assert len(answers) == 1


@pytest.mark.parametrize(
    ("spelling", "old", "new"),
    [
        (Spelling(), "Slice(i, s, e, first)", "Slice(i, e, s, first)"),
        (Spelling(), "Slice(bounds, second, far", "Slice(bounds, first, far"),
        (Spelling(), "Loop(count, go)", "Loop(one, go)"),
        (Spelling(), "x = Identity(found)", "x = Relu(found)"),
        (Spelling(weighted=True), "Slice(w, s, e)", "Slice(w, first, e)"),
        (Spelling("dynamo"), "{0, 0, 0, 0}", "{0, 0, 0, 1}"),
        (Spelling("dynamo"), "CastLike(one, k)", "CastLike(two, k)"),
        (Spelling("dynamo"), "any, zero, none", "any, one, none"),
        (Spelling("dynamo", "mean"), "Sub(size, s)", "Sub(size, e)"),
        (Spelling("padding"), "Not(is_padding)", "Identity(is_padding)"),
        (Spelling("padding"), "Add(id, rows)", "Add(id, five)"),
    ],
)
def test_a_loop_that_does_something_else_stays(spelling, old, new):
    assert old in spelling.nodes()
    result = Optimized(
        bag_model(spelling, edit=lambda text: text.replace(old, new)), "replace_bags"
    )
    assert not result.rewrites
    assert result.reasons


def test_an_opset_that_is_too_old_is_kept_and_named():
    result = Optimized(bag_model(replace(Spelling(), opset=11)), "replace_bags")
    assert result.ops["Loop"] == 1
    assert "takes opset 12, and the model has 11" in result.reasons


def test_a_site_that_is_not_allowed_stays():
    model = bag_model(Spelling(), Spelling())
    first, _ = Optimized(model, "replace_bags").sites
    result = Optimized(model, "replace_bags", allows=lambda site: site != first)
    assert result.ops["Loop"] == 1
    assert result.agrees_on(bag_requests([Spelling()] * 2, 10, False)) == 10
