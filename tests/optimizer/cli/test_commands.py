import json

import pytest
from typer.testing import CliRunner

from opweld.catalogue import CATALOGUE
from opweld.cli import app
from opweld.cli.options import build_config
from tests.support.job_models import endless_model
from tests.support.toy_jobs import toy_model

TRICKY = "[bold]x[/]\x1b[2J"
REDUNDANT = f'toy (float[N, 4] x) => (float[N, 4] "{TRICKY}") {{ a = Relu(x)\n b = Relu(x)\n "{TRICKY}" = Add(a, b) }}'  # noqa: E501


def opweld(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


def test_optimize_shows_progress_then_a_summary(tmp_path):
    model, config = toy_model(tmp_path, REDUNDANT), tmp_path / "config.yaml"
    config.write_text("batch_sizes: [2]\nsearch_seconds: 0")
    arguments = ["optimize", model, "-o", tmp_path / "out", "--config", config]

    result = opweld(*arguments)

    assert result.exit_code == 0, result.output
    assert "Verifying" in result.stderr
    for expected in ("3 nodes became 2", "Outputs are equal", "batch 2", "out/report.html"):
        assert expected in result.stdout
    refused = opweld(*arguments)
    assert (refused.exit_code, "--force" in refused.stderr) == (1, True)
    assert opweld(*arguments, "--force", "--no-benchmark").exit_code == 0
    assert json.loads((tmp_path / "out/report.json").read_bytes())["benchmark"] is None


def test_the_time_limit_ends_an_original_that_hangs(tmp_path):
    (model := tmp_path / "endless.onnx").write_bytes(endless_model())
    result = opweld("optimize", model, "-o", tmp_path / "out", "--time-limit", 4)
    assert result.exit_code == 1
    assert "time limit of 4 s" in result.stderr
    assert "the original model had not" in result.stderr
    assert list(tmp_path.iterdir()) == [model]


def test_inspect_shows_names_as_text(tmp_path):
    model = toy_model(tmp_path, REDUNDANT)
    shown = opweld("inspect", model).stdout
    assert "[bold]x[/]\\x1b[2J  float32[?, 4]" in shown
    assert "\x1b" not in shown
    found = json.loads(opweld("inspect", model, "--json").stdout)
    assert (found["ops_before"]["Relu"], found["ops_after"]["Relu"]) == (2, 1)


def test_passes_lists_the_catalogue_in_order():
    lines = opweld("passes").stdout.splitlines()
    assert [line for line in lines if not line.startswith(" ")] == list(CATALOGUE)


def test_options_override_the_config_file(tmp_path):
    (tmp_path / "c").write_text("target: portable\nrtol: 1e-2\nbenchmark: false")
    config = build_config(tmp_path / "c", "native", ["flatten, canonicalize"], ["a:0,b:0", "c:1"])
    assert (config.target, config.rtol, config.benchmark) == ("native", 0.01, False)
    assert [entry.name for entry in config.passes] == ["flatten", "canonicalize"]
    assert config.outputs == ["a:0", "b:0", "c:1"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("toy.onnx", 2, "MODEL -o OUT"),
        ("-I toy.onnx -O out --target native", 2, "-I and -O"),
        ("missing -o out", 1, "'missing' does not exist"),
        ("toy.onnx -o out --passes canonicalise", 1, "did you mean 'canonicalize'"),
        ("toy.onnx -o out --target arm", 1, "'native', 'portable' or 'kunpeng'"),
        ("toy.onnx -o out --config none.yaml", 1, "cannot read the config none.yaml"),
        ("toy.onnx -o out --requests none.json", 1, "cannot read none.json"),
        ("toy.onnx -o out --recipe none.json", 1, "recipe none.json does not exist"),
        ("toy.onnx -o out --op-library none.so", 1, "none.so does not exist"),
    ],
)
def test_a_mistake_gets_its_cause(tmp_path, monkeypatch, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    model = toy_model(tmp_path)
    result = opweld("optimize", *arguments.split())
    assert result.exit_code == code
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == [model]
