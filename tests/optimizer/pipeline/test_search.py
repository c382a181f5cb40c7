"""The models are really built and verified. Only their timings are made up."""

import time

import numpy as np
import pytest

import opweld
from opweld.measure.runner import Runner
from opweld.measure.timing import Ratio
from opweld.pipeline import job
from opweld.pipeline.search import wins
from tests.support.toy_jobs import idle, marks, toy_model, wrong


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Runs a job in which each pass gives the stated speed-ups at batch 1 and 64.

    A third figure is for the largest batch under default threads.
    """

    def run(gains, recipes=(), **settings):
        def time(runner, sources, sample, seconds):
            column = int(len(sample.feeds["x"]) > 1) if runner.config.threads else 2
            speeds = [
                np.prod([gains[m][column] for m in marks(s.path) if m in gains]) for s in sources
            ]
            return [[[1 / speed]] * 4 for speed in speeds]

        monkeypatch.setattr(Runner, "time", time)
        config = {"batch_sizes": [1, 64], "search_seconds": 600, **settings}
        report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", config, recipes=recipes)
        return report, marks(tmp_path / "out/model.onnx")

    return run


def outcomes(report):
    return {"+".join(trial.families): trial.outcome for trial in report.search.trials}


def test_only_the_families_that_pay_are_kept(catalogue, search):
    catalogue.add("clean")
    for name in ("large", "harmful", "neutral", "small"):
        catalogue.add(name, family=name)
    catalogue.add("unmatched", idle, family="unmatched")
    gains = {"large": (8, 4), "harmful": (1.5, 0.5), "neutral": (1.01, 1.01), "small": (1.05, 1)}

    report, kept = search(gains)

    assert kept == ["clean", "large", "small"]
    assert report.speedups == pytest.approx({1: 8.4, 64: 4})
    assert outcomes(report)["large+small"] == "chosen"
    assert len(report.search.trials) == 5
    assert [p.name for p in report.passes if p.status == "not_chosen"] == ["harmful", "neutral"]
    assert catalogue.calls.count("clean") == catalogue.calls.count("large") == 1


def test_xla_is_chosen_where_it_wins_and_its_flag_is_named(catalogue, search):
    catalogue.add("xla", family="xla", default=False)
    report, kept = search({"xla": (1.5, 1.2)})
    assert kept == ["xla"]
    assert "--xla_cpu_compilation_enabled" in report.warnings[0]


def test_a_faster_candidate_that_does_not_verify_loses(catalogue, search):
    catalogue.add("xla", wrong, family="xla", default=False)
    report, kept = search({"xla": (9, 9)})
    assert kept == []
    assert outcomes(report) == {"": "chosen", "xla": "failed"}


def test_a_loss_at_one_batch_size_gives_the_cleaned_model_even_with_no_budget(catalogue, search):
    catalogue.add("clean")
    catalogue.add("lopsided", family="lopsided")
    catalogue.add("neutral", family="neutral")
    report, kept = search({"lopsided": (3, 0.8)}, search_seconds=0)
    assert kept == ["clean"]
    assert outcomes(report)["lopsided"] == "not_tried"
    assert "the result is the cleaned model" in report.notes[-1]


def test_even_clean_up_goes_if_it_makes_the_model_slower(catalogue, search):
    catalogue.add("clean")
    report, kept = search({"clean": (1, 0.8)})
    assert (kept, report.speedups) == ([], {1: 1, 64: 1})
    assert "the model as it was loaded" in report.notes[-1]


def test_xla_may_take_the_place_of_the_dense_fusions(catalogue, search):
    def compile_stock_ops(model, context):
        context.rewrote("clusters", int("dense" not in model.ir_model.doc_string))

    catalogue.add("columns", family="columns")
    catalogue.add("dense", family="dense")
    catalogue.add("xla", compile_stock_ops, family="xla", default=False)
    _, kept = search({"columns": (3, 3), "dense": (1.2, 1.2), "xla": (2, 2)})
    assert kept == ["columns", "xla"]


def test_a_large_model_begins_no_trial_that_its_budget_cannot_hold(catalogue, search, monkeypatch):
    def slow(model, context):
        time.sleep(0.3)
        context.rewrote("columns")

    monkeypatch.setattr(job, "_LARGE_MODEL_BYTES", 0)
    catalogue.add("fast", family="fast")
    catalogue.add("slow", slow, family="slow")
    report, _ = search({"fast": (2, 2)}, search_seconds=0.2)
    assert outcomes(report) == {"fast+slow": "chosen", "fast": "not_tried", "slow": "not_tried"}


def test_a_family_that_loses_under_default_threads_goes(catalogue, search):
    for name in ("serial", "sound"):
        catalogue.add(name, family=name)
    gains = {"serial": (1.5, 1.1, 0.7), "sound": (1.2, 1.2, 1.1)}
    report, kept = search(gains, batch_sizes=[1, 512])
    assert kept == report.chosen_passes == ["sound"]
    assert report.speedups == pytest.approx({1: 1.2, 512: 1.2})
    assert report.benchmark.default_threads.speedup == pytest.approx(1.1)
    assert outcomes(report) == {
        "serial+sound": "not_chosen",
        "serial": "not_chosen",
        "sound": "chosen",
    }
    assert "under default threads: 0.77x at batch 512" in report.notes[-1]


def test_a_recipe_that_costs_time_is_named(catalogue, search, tmp_path):
    def apply_recipes(model, context):
        model.ir_model.doc_string = " ".join(path.stem for path in context.recipes)
        context.rewrote("copies replaced")

    catalogue.add("recipes", apply_recipes, default=False)
    recipes = [tmp_path / "good.yaml", tmp_path / "costly.yaml"]
    for recipe in recipes:
        recipe.touch()
    report, _ = search({"good": (3, 3), "costly": (1, 0.8)}, recipes)
    assert [entry.timings[1].speedup for entry in report.benchmark.recipes] == pytest.approx(
        [3, 0.8]
    )
    [warning] = report.warnings
    assert "costly.yaml costs time" in warning
    assert warning.endswith("runs at 0.80x at batch 64.")


def test_named_passes_are_applied_even_at_a_loss(catalogue, search):
    catalogue.add("slow", family="slow")
    report, kept = search({"slow": (1, 0.5)}, passes=["slow"])
    assert (kept, report.search) == (["slow"], None)
    assert report.warnings == ["The result is slower than the original at batch 64."]


@pytest.mark.parametrize(
    ("champion", "relative", "margin", "simpler", "expected"),
    [
        pytest.param([5, 5], [1, 0.99], 0.005, True, True, id="as fast and simpler"),
        pytest.param([5, 5], [0.95, 0.95], 0.005, True, False, id="a real 5% stays"),
        pytest.param([5, 5], [1.02, 1], 0.3, True, False, id="noise drops no fusion"),
        pytest.param([5, 5], [1.1, 1.1], 0.3, False, False, id="noise adds no XLA"),
        pytest.param([5, 5], [1.05, 1.05], 0.005, False, True, id="a real 5% is taken"),
        pytest.param([1, 1], [3, 0.8], 0.01, False, False, id="never slower anywhere"),
        pytest.param([3, 0.8], [0.34, 1.25], 0.01, True, True, id="a loss is mended"),
        pytest.param([9, 0.9], [0.11, 1.1], 0.3, True, False, id="an unclear loss is not"),
    ],
)
def test_who_wins(champion, relative, margin, simpler, expected):
    ratios = [[Ratio(value, margin) for value in values] for values in (champion, relative)]
    assert wins(*ratios, simpler) is expected
