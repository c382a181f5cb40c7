"""Jobs that narrow tables within an error budget."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

import opweld
from opweld.backend import Sample, Signature, TensorSpec
from opweld.cli import app
from opweld.errors import ConfigError, RequestsError
from opweld.measure.budget import with_twins
from opweld.pipeline.storages import choose, options_of
from opweld.plans.tables import Found, as_int8
from tests.support.narrow_tables import noise, write_ids, write_model, write_request
from tests.support.onnx_graphs import served

INT8 = {"tables": "int8", "max_error": 0.01, "benchmark": False}


def storages(report):
    return {choice.name: choice.storage for choice in report.tables.choices}


def test_each_table_is_as_narrow_as_the_budget_allows(tmp_path):
    model = write_model(tmp_path, small=noise(1), middle=noise(10), large=noise(1000))
    requests, out = write_ids(tmp_path, [*range(49)] * 2), tmp_path / "out"
    options = ["--requests", requests, "--tables", "int8", "--max-error", 0.01, "--no-benchmark"]
    done = CliRunner().invoke(app, [*map(str, ["optimize", model, "-o", out, *options])])
    assert done.exit_code == 0, done.output

    report = opweld.Report.model_validate_json((out / "report.json").read_bytes())
    assert storages(report) == {"small": "int8", "middle": "float16", "large": "float32"}
    reasons = {choice.name: choice.reason for choice in report.tables.choices}
    assert reasons["small"] is None
    assert "as int8, the error was" in reasons["middle"]
    assert "as float16, the error was" in reasons["large"]
    assert report.verification.status == report.verification.signatures[0].status == "within_budget"
    assert (report.tables.chosen_on.rows, report.tables.checked_on.rows) == (49, 49)
    assert report.tables.is_held_out
    assert (report.error_budget, report.libraries) == (0.01, [])

    feeds = {"ids": np.arange(49)}
    want, got = (served(onnx.load(p)).run(["y"], feeds)[0] for p in (model, out / "model.onnx"))
    assert 0 < np.abs(want - got).max() == pytest.approx(report.tables.error)
    for text in (done.output, (out / "report.html").read_text()):
        assert "within the budget of 0.01" in " ".join(text.split())
        assert "middle" in text
        assert "are equal" not in text


def test_a_table_that_fails_only_the_check_is_widened_and_the_report_says_so(tmp_path):
    uneven = noise(1)
    uneven[1] *= 10
    model = write_model(tmp_path, even=noise(1, 49), uneven=uneven)
    requests = write_request(tmp_path, [0, 1, 2, 3])
    report = opweld.optimize(model, tmp_path / "out", INT8, requests=requests)
    assert storages(report) == {"even": "int8", "uneven": "float16"}
    assert not report.tables.is_held_out
    assert "chosen again on all rows" in " ".join(report.warnings)


def test_verify_holds_the_result_to_its_budget(tmp_path):
    table = noise(1)
    table[49] *= 100
    model, out = write_model(tmp_path, table=table), tmp_path / "out"
    opweld.optimize(model, out, INT8, requests=write_ids(tmp_path, range(40)))
    for ids, code in ((range(49), 0), (range(50), 3)):
        arguments = ["verify", model, out, "--requests", write_ids(tmp_path, ids)]
        done = CliRunner().invoke(app, [*map(str, arguments)])
        assert done.exit_code == code, done.output
        assert "budget" in done.output


def test_an_output_that_is_no_float_may_change_and_is_counted(tmp_path):
    table = np.tile(np.float32([0.999, 1, 0, 0]), (9, 1))
    model, requests = write_model(tmp_path, close=table), write_ids(tmp_path, range(8))
    report = opweld.optimize(model, tmp_path / "out", INT8, requests=requests)
    assert "changed 8 values of the output 'best'" in " ".join(report.warnings)


def test_a_result_in_which_no_table_fits_is_still_equal(tmp_path):
    model, requests = write_model(tmp_path, large=noise(1000)), write_ids(tmp_path, range(8))
    report = opweld.optimize(model, tmp_path / "out", INT8, requests=requests)
    assert (report.verification.status, report.error_budget) == ("equal", None)
    assert "No table was narrowed (large: " in " ".join(report.warnings)


def test_one_row_is_too_few(tmp_path):
    model, requests = write_model(tmp_path, small=noise(1)), write_ids(tmp_path, [1])
    with pytest.raises(RequestsError, match="others to check on"):
        opweld.optimize(model, tmp_path / "out", INT8, requests=requests)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (INT8, "needs real requests"),
        ({"tables": "int8"}, "needs max_error"),
        ({"max_error": 0.1}, "needs tables"),
        (INT8 | {"tables": "int4"}, "'float16' or 'int8'"),
        (INT8 | {"max_error": 0}, "greater than 0"),
        (INT8 | {"target": "kunpeng"}, "does not apply to kunpeng"),
    ],
)
def test_an_incomplete_budget_is_refused(tmp_path, config, message):
    with pytest.raises(ConfigError, match=message):
        opweld.optimize(tmp_path / "model", tmp_path / "out", config)


@pytest.mark.parametrize(
    ("values", "asked", "options", "reason"),
    [
        (noise(1), "int8", ["int8", "float16"], None),
        (noise(1, width=1), "int8", ["float16"], "so short"),
        (noise(1e6), "int8", ["int8"], None),
        (noise(1e6), "float16", [], "past float16's range"),
        (noise(1e6, width=1), "int8", [], "so short"),
        (np.float32([[1, np.nan]]), "float16", [], "NaN"),
    ],
)
def test_a_storage_must_hold_even_the_rows_that_no_request_reads(values, asked, options, reason):
    found, why = options_of(Found("t", values.shape, [lambda: values], frozenset()), asked)
    assert found == options
    assert reason in why if reason else why is None


@given(st.lists(st.integers(0, 20), max_size=12), st.integers(0, 60), st.integers(1, 64))
def test_the_choice_was_tried_and_explains_every_wider_table(costs, budget, most_trials):
    tried = []

    def objection(chosen):
        tried.append(chosen)
        cost = sum(costs[int(name)] * (8 if s == "int8" else 1) for name, s in chosen.items())
        return "too much" if cost > budget else None

    options = {str(number): ["int8", "float16"] for number in range(len(costs))}
    choice = choose(options, objection, most_trials)
    assert len(tried) <= most_trials
    assert not choice.storages or choice.storages in tried
    assert not objection(choice.storages)
    assert set(choice.reasons) == {name for name in options if choice.storages.get(name) != "int8"}


@pytest.mark.parametrize("counts", [[127], [127, 128, 126, 125]])
@given(arrays("f", (3, 5), elements=st.floats(-(2.0**120), 2.0**120, width=32)))
def test_an_int8_value_is_within_a_step_of_its_row(counts, rows):
    steps, scales = as_int8(rows, counts)
    step = np.abs(rows).max(axis=1, keepdims=True) / (127.9 if len(counts) > 1 else 253.9)
    assert (steps.dtype, scales.dtype) == (np.int8, np.float32)
    assert (np.abs(steps * scales - rows) <= step + 2e-36).all()


def test_a_request_also_measures_the_signatures_that_take_its_tensors():
    def taking(key, tensor):
        return Signature({key: TensorSpec(tensor, "int64", (None,))}, {})

    signatures = {"a": taking("x", "in:0"), "b": taking("y", "in:0"), "c": taking("z", "other:0")}
    signatures["d"] = taking("x", "copy:0")
    twins = with_twins(Sample("a", {"x": np.arange(2)}, "requests"), signatures)
    assert [(twin.signature, *twin.feeds) for twin in twins] == [("a", "x"), ("b", "y"), ("d", "x")]
