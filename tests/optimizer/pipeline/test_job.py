import json
import signal
import subprocess
import sys

import psutil
import pytest

import opweld
from opweld.errors import CompilerError, LimitError, ModelError, OutputError, VerificationError
from opweld.measure.runner import Runner
from opweld.pipeline import STAGES, choosing, job
from tests.support.job_models import endless_model
from tests.support.toy_jobs import harmless, marks, raising, toy_model, wrong

UNTIMED = {"benchmark": False}


def statuses(report):
    return {entry.name: entry.status for entry in report.passes}


def requests_file(folder, *inputs):
    path = folder / "requests.json"
    path.write_text(json.dumps([{"inputs": value} for value in inputs]))
    return path


def test_a_whole_job(tmp_path, catalogue):
    catalogue.add("tidy")
    model, out, stages = toy_model(tmp_path), tmp_path / "out", []
    before, children = model.read_bytes(), psutil.Process().children()
    requests = requests_file(tmp_path, [[1, -2, 3, 4]])

    report = opweld.optimize(
        model, out, {"batch_sizes": [32]}, requests=requests, progress=stages.append
    )

    assert tuple(stages) == STAGES
    assert {path.name for path in out.iterdir()} == {"model.onnx", "report.json", "report.html"}
    assert {path.name for path in tmp_path.iterdir()} == {"out", model.name, requests.name}
    assert model.read_bytes() == before
    assert psutil.Process().children() == children
    assert opweld.Report.model_validate_json((out / "report.json").read_bytes()) == report
    assert report.passes[0].rewrites == {"things improved": 1}
    [check] = report.verification.signatures
    assert (check.status, check.samples["requests"]) == ("equal", 1)
    assert check.samples["generated"] > 1
    [timing] = report.benchmark.timings
    assert (timing.batch, report.benchmark.request_origin) == (32, "requests")
    assert 0 < timing.optimized.p50_us <= timing.optimized.p99_us
    assert timing.speedup_low <= report.speedup + 1e-9 <= timing.speedup_high + 2e-9
    assert {op.op for op in report.benchmark.profiles[0].optimized} == {"Relu", "Neg"}


@pytest.mark.parametrize("large", [False, True])
def test_passes_at_fault_are_found_and_left_out(tmp_path, catalogue, monkeypatch, large):
    if large:
        monkeypatch.setattr(job, "_LARGE_MODEL_BYTES", 0)
    catalogue.add("first")
    catalogue.add("buggy", raising)
    catalogue.add("breaks", wrong)
    catalogue.add("dependent", needs=("breaks",))
    catalogue.add("last")

    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED)

    assert marks(tmp_path / "out/model.onnx") == ["first", "last"]
    left_out = {p.name: p.reason for p in report.passes if p.status == "left_out"}
    assert left_out.keys() == {"buggy", "breaks", "dependent"}
    assert "IndexError: half done" in left_out["buggy"]
    assert "output 'y' is off by up to" in left_out["breaks"]
    assert sum("was left out" in warning for warning in report.warnings) == 3
    assert report.verification.status == "equal"


@pytest.mark.parametrize("faulty", [["b"], ["a", "f"], list("abcde")])
def test_only_the_sites_at_fault_are_left_out(tmp_path, catalogue, faulty):
    def rewrite_sites(model, context):
        for site in filter(context.claim, "abcdef"):
            (wrong if site in faulty else harmless)(model, context)

    catalogue.add("spotty", rewrite_sites)
    catalogue.add("dependent", needs=("spotty",))
    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED)

    entry = report.passes[0]
    assert report.verification.status == "equal"
    if len(faulty) > 4:
        assert set(statuses(report).values()) == {"left_out"}
    else:
        assert marks(tmp_path / "out/model.onnx") == ["spotty", "dependent"]
        assert [site.node for site in entry.left_out_sites] == faulty
        assert entry.rewrites == {"things improved": 6 - len(faulty)}
        assert f"The pass spotty was left out at {faulty[0]}: on a generated" in report.warnings[0]


def test_a_crash_of_the_runtime_counts_against_the_pass(tmp_path, catalogue, monkeypatch):
    catalogue.add("crashes")
    catalogue.add("fine")
    run = Runner.run

    def crashing(runner, source, samples):
        if samples and "crashes" in marks(source.path):
            runner._process._child.send_signal(signal.SIGSEGV)
        return run(runner, source, samples)

    monkeypatch.setattr(Runner, "run", crashing)
    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED)
    assert statuses(report) == {"crashes": "left_out", "fine": "applied"}
    assert "crashed (signal 11" in report.passes[0].reason


@pytest.mark.parametrize("origin", ["generated", "requests"])
def test_a_crash_of_the_original_is_forgiven_only_on_made_up_input(
    tmp_path, catalogue, monkeypatch, origin
):
    run, pending = Runner.run, [origin]

    def crashing(runner, source, samples):
        if samples and samples[0].origin in pending:
            pending.clear()
            runner._process._child.send_signal(signal.SIGABRT)
        return run(runner, source, samples)

    monkeypatch.setattr(Runner, "run", crashing)
    requests = requests_file(tmp_path, [[1, 2, 3, 4]])
    try:
        report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED, requests=requests)
        outcome = f"{report.verification.status}: {report.warnings[0]}"
    except ModelError as error:
        outcome = str(error)
    expected = {"generated": "equal: A generated request", "requests": "The original does not run"}
    assert outcome.startswith(expected[origin])
    assert "crashed (signal 6" in outcome


def test_a_recipe_that_changes_the_outputs_fails_the_job(tmp_path, catalogue):
    catalogue.add("tidy")
    catalogue.add("recipes", wrong, default=False)
    model = toy_model(tmp_path)
    with pytest.raises(VerificationError, match=r"a recipe changes .*'y' is off by up to \d"):
        opweld.optimize(model, tmp_path / "out", UNTIMED, recipes=[model])
    assert list(tmp_path.iterdir()) == [model]


def test_a_failure_that_the_user_can_mend_is_not_hidden(tmp_path, catalogue):
    def needs_a_compiler(model, context):
        raise CompilerError("no compiler")

    catalogue.add("native", needs_a_compiler)
    with pytest.raises(CompilerError):
        opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED)


def test_force_never_replaces_the_folder_of_the_input(tmp_path):
    model = toy_model(tmp_path)
    with pytest.raises(OutputError, match="holds the input"):
        opweld.optimize(model, tmp_path, force=True)
    assert list(tmp_path.iterdir()) == [model]


def test_a_result_must_refuse_what_the_original_refuses(tmp_path, catalogue):
    def drop_the_bounds_check(model, context):
        model.ir_model.graph[0].op_type = "Sign"
        harmless(model, context)

    catalogue.add("lenient", drop_the_bounds_check)
    graph = """toy (int64[N] ids) => (float[N] y) <float[2] table = {5, 5}> {
        rows = Neg(ids)\n y = Gather(table, rows) }"""
    model = toy_model(tmp_path, graph)
    requests = requests_file(tmp_path, [0], [-2], [9])
    report = opweld.optimize(model, tmp_path / "out", UNTIMED, requests=requests)
    assert statuses(report) == {"lenient": "left_out"}
    assert "accepts what the original refuses" in report.passes[0].reason
    assert "refuses 2 of your 3 requests" in report.warnings[0]
    assert "Request 2" in report.warnings[0]


def test_a_signature_that_nothing_can_run_is_unverified(tmp_path, catalogue):
    graph = """toy (float[N] x) => (float[1] y) <int64[1] far = {1000000}> { y = Gather(x, far) }"""
    report = opweld.optimize(toy_model(tmp_path, graph), tmp_path / "out")
    assert report.verification.status == "unverified"
    assert "no sample could run" in report.verification.signatures[0].reason
    assert report.benchmark is None
    assert any("Nothing was timed" in warning for warning in report.warnings)


def test_requests_alone_will_do_where_none_can_be_generated(tmp_path, catalogue, monkeypatch):
    monkeypatch.setattr(
        "opweld.onnx.sampling.sampler.OnnxSampler.checks", lambda self, name: {}[name]
    )
    requests = requests_file(tmp_path, [[1, 2, 3, 4]])
    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED, requests=requests)
    assert report.verification.signatures[0].samples == {"requests": 1}
    assert "No requests could be generated" in report.warnings[0]


def test_a_key_that_the_signature_lacks_gives_a_warning(tmp_path, catalogue):
    requests = requests_file(tmp_path, {"x": [[1, 2, 3, 4]], "label": [1]})
    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out", UNTIMED, requests=requests)
    assert report.verification.signatures[0].samples["requests"] == 1
    assert "requests.json have keys that their signature lacks" in report.warnings[0]
    assert "'label'" in report.warnings[0]


def test_an_original_that_hangs_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("opweld.measure.reference._PATIENCE", (0.3, 0))
    (model := tmp_path / "endless.onnx").write_bytes(endless_model())
    with pytest.raises(LimitError, match="the original model had not answered"):
        opweld.optimize(model, tmp_path / "out")


def test_concurrent_clients_and_what_serving_takes(tmp_path, catalogue, monkeypatch):
    monkeypatch.setattr(choosing, "_BENCHMARK_SECONDS", 0)
    model, config = toy_model(tmp_path), {"clients": 3, "batch_sizes": [8]}
    report = opweld.optimize(model, tmp_path / "out", config)

    [timing] = report.benchmark.timings
    assert timing.speedup == pytest.approx(timing.optimized.per_second / timing.original.per_second)
    sizes = [path.stat().st_size for path in (model, tmp_path / "out/model.onnx")]
    assert list(report.disk_bytes.values()) == sizes
    assert all(side.load_seconds > 0 for side in report.benchmark.footprints.values())
    page = (tmp_path / "out/report.html").read_text()
    for expected in ("3 concurrent clients", "Requests/s", "Memory when served", "a generated"):
        assert expected in page


def test_a_model_of_fixed_size_is_timed_once(tmp_path, catalogue, monkeypatch):
    monkeypatch.setattr(choosing, "_BENCHMARK_SECONDS", 0)
    model = toy_model(tmp_path, "toy (float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }")
    assert list(opweld.optimize(model, tmp_path / "out").speedups) == [None]


def test_a_busy_machine_is_reported(tmp_path, catalogue, monkeypatch):
    monkeypatch.setattr(choosing, "_BENCHMARK_SECONDS", 0)
    monkeypatch.setattr("opweld.measure.benchmark._UNDISTURBED_SHARE", float("inf"))
    report = opweld.optimize(toy_model(tmp_path), tmp_path / "out")
    assert report.benchmark.disturbed
    assert "The machine was busy" in report.notes[0]


SCRIPT = """
import sys, opweld
print("started", flush=True)
def progress(stage):
    if stage == "rewrite":
        print("waiting", flush=True)
        input()
opweld.optimize(sys.argv[1], sys.argv[2], progress=progress)
"""


def test_an_unguarded_script_runs_once_and_its_helper_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", toy_model(tmp_path), tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        lines = [script.stdout.readline(), script.stdout.readline()]
        [helper] = psutil.Process(script.pid).children()
        script.kill()
    assert lines == [b"started\n", b"waiting\n"]
    assert ends(helper)
    assert not (tmp_path / "out").exists()


def ends(process):
    """Nothing may be there to reap an orphan, so a zombie counts as ended."""
    for _ in range(300):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        psutil.wait_procs([process], timeout=0.1)
    return False
