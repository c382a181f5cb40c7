"""Extraction and matching as jobs. Importing this imports TensorFlow, so only the child does."""

from base64 import b64encode
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from opweld.config import validate_config
from opweld.recipes import Selection
from opweld.recipes.drawing import drawing_path
from opweld.report.text import counted
from opweld.tf.recipes.commands import extract_pattern, match_pattern
from opweld_worker.records import Summary
from opweld_worker.results import REPORT_HTML, REPORT_JSON
from opweld_worker.workspace import Task

_templates = Environment(
    loader=ChoiceLoader([PackageLoader("opweld_worker"), PackageLoader("opweld.report")]),
    autoescape=True,
    undefined=StrictUndefined,
)


def extract(task: Task, out: Path, progress: Callable[[str], None]) -> Summary:
    progress("extract")
    settings = dict(task.options)
    selection = Selection.model_validate(settings.pop("selection"))
    pattern = out / "pattern.yaml"
    found = extract_pattern(
        task.model, selection, pattern, validate_config(settings), task.op_libraries, task.limits
    )
    ops, inputs = counted(sum(found.ops.values()), "op"), counted(len(found.inputs), "input")
    summary = Summary(text=f"A pattern of {ops}, with {inputs}.")
    drawing = b64encode(drawing_path(pattern).read_bytes()).decode()
    _report(task, out, found, summary, drawing=drawing, pattern=pattern.read_text("utf-8"))
    return summary


def match(task: Task, out: Path, progress: Callable[[str], None]) -> Summary:
    progress("match")
    (pattern,) = task.files["pattern"]
    config = validate_config(task.options)
    found = match_pattern(task.model, pattern, config, task.op_libraries, task.limits)
    count = len(found.copies)
    text = f"{count:,} {'copy' if count == 1 else 'copies'}. {found.closest_miss or ''}"
    summary = Summary(text=text.strip(), matches=count)
    _report(task, out, found, summary, pattern=pattern.name)
    return summary


def _report(task: Task, out: Path, found: BaseModel, summary: Summary, **extra: Any) -> None:
    page = _templates.get_template(f"{task.kind}.html")
    html = page.render(name=task.model.name, found=found, summary=summary, **extra)
    out.mkdir(exist_ok=True)
    (out / REPORT_JSON).write_text(found.model_dump_json(indent=2) + "\n", "utf-8")
    (out / REPORT_HTML).write_text(html, "utf-8")
