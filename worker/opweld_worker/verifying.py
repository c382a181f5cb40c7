"""A replay of traffic as a job."""

from collections.abc import Callable
from pathlib import Path

from opweld.replay import text
from opweld.replay.job import Job, run
from opweld.replay.schema import validate_options
from opweld_worker.records import Summary
from opweld_worker.results import REPORT_HTML, REPORT_JSON
from opweld_worker.workspace import Task


def verify(task: Task, out: Path, progress: Callable[[str], None]) -> Summary:
    """The job succeeds where the outputs differ too, so that its report can be read."""
    (result,), (requests,) = task.files["result"], task.files["requests"]
    options = validate_options(**task.options | {"arch": None})
    job = Job(
        task.model, result, requests, options, task.op_libraries, task.limits, is_trusted=False
    )
    found, page = run(job, stage=progress)
    out.mkdir(exist_ok=True)
    (out / REPORT_JSON).write_text(found.model_dump_json(indent=2) + "\n", "utf-8")
    (out / REPORT_HTML).write_text(page, "utf-8")
    return Summary(
        text=f"{found.verdict}. {text.speed(found)}.",
        speedup=found.speedup,
        speedups={found.timing.batch or 0: found.timing.speedup} if found.timing else {},
        verified=found.status == "equal",
        passed=found.passed,
    )
