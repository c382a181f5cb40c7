"""One run, from the input's path to the published output folder."""

import pkgutil
import platform
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from opweld.backend import Arrays, Sample, backend_for
from opweld.config import Config, check_budget
from opweld.errors import ConfigError, RecipeError
from opweld.measure import benchmark
from opweld.measure.reference import Reference
from opweld.measure.runner import Runner
from opweld.measure.verify import Verifier
from opweld.pipeline import describe, intake, output
from opweld.pipeline.budget import Narrower
from opweld.pipeline.candidates import Builder, Candidate
from opweld.pipeline.choosing import Progress, best_result
from opweld.pipeline.plan import make_plan
from opweld.pipeline.users import find_users
from opweld.pipeline.workshop import Workshop
from opweld.report.page import render_page
from opweld.report.schema import Report
from opweld.sources import Limits, locate
from opweld.traffic.files import open_requests
from opweld.traffic.reading import Traffic

_LARGE_MODEL_BYTES = 512 * 2**20
# Steps that only TensorFlow has. They are named, so that other jobs do not import it.
_VERIFY_RECIPES = "opweld.tf.recipes.verifying:verify_recipes"
_EQUIP = "opweld.tf.serving:equip"


@dataclass(frozen=True)
class Job:
    model: Path
    out: Path
    config: Config
    requests: Path | None = None
    recipes: Sequence[Path] = ()
    op_libraries: Sequence[Path] = ()
    force: bool = False
    limits: Limits | None = None
    # Whether a SavedModel goes directly into `out`, instead of `out/model`.
    bare: bool = False


def run(job: Job, progress: Progress) -> Report:
    progress("load")
    check_budget(job.config, job.requests is not None)
    _check_paths(job)
    with output.workspace(job.out, job.force) as work:
        scratch = work / "scratch"
        scratch.mkdir()
        report, folder = _optimize(job, scratch, progress)
        (folder / "report.json").write_text(report.model_dump_json(indent=2) + "\n", "utf-8")
        (folder / "report.html").write_text(render_page(report), "utf-8")
        output.publish(folder, job.out, work, job.force)
    return report


def _check_paths(job: Job) -> None:
    for path in job.recipes:
        if not path.is_file():
            raise RecipeError(f"the recipe {path} does not exist")
    for path in job.op_libraries:
        if not path.is_file():
            raise ConfigError(f"the op library {path} does not exist")
    inputs = [job.model, job.requests, *job.recipes, *job.op_libraries]
    output.protect_inputs(job.out, [path for path in inputs if path and path.exists()])


def _optimize(job: Job, scratch: Path, progress: Progress) -> tuple[Report, Path]:
    start = time.monotonic()
    requests = open_requests(job.requests) if job.requests else None
    source = locate(job.model, scratch, job.limits or Limits())
    output.protect_inputs(job.out, [] if source.path.is_relative_to(scratch) else [source.path])
    plan = make_plan(job.config, source.format, bool(job.recipes))
    large = describe.model_bytes(source) > _LARGE_MODEL_BYTES
    libraries = [path.resolve() for path in job.op_libraries]
    # Started first, so that its import of the runtime overlaps ours.
    runner = Runner(source.format, job.config, scratch, libraries, capacity=2 if large else 3)
    with closing(runner):
        model = intake.load(source, job.config, scratch, libraries, job.limits)
        traffic = Traffic(requests, model) if requests else None
        own = traffic.sample() if traffic else []
        users = find_users(model, own, job.config, plan)
        plan = users.told_to(plan)
        progress("sample")
        reference = Reference(runner, source)
        baseline = intake.record(reference, model, own, job.config, users.layouts)
        baseline.warnings += traffic.warnings if traffic else []
        notes = [*model.notes, *users.notes, *(traffic.notes if traffic else ())]
        if job.recipes and source.format == "tensorflow":
            verify_recipes = pkgutil.resolve_name(_VERIFY_RECIPES)
            checked = verify_recipes(model, job.recipes, own, runner, job.config, scratch)
            baseline.warnings += checked.warnings
            notes += checked.notes
            reference.excuses = checked.is_outside
        reuse = plan.searched and not large
        builder = Builder(model, plan, job.config.target, scratch, job.recipes, reuse)
        workshop = Workshop(
            builder, reference, Verifier(reference, model, job.config), runner, large
        )
        narrower = (
            Narrower(workshop, traffic, job.config) if traffic and job.config.tables else None
        )
        narrow = narrower.narrow if narrower else None
        result = best_result(workshop, baseline.workload, job.config, progress, narrow)
        baseline.warnings += narrower.warnings if narrower else []
    progress("report")
    candidate = result.candidate
    theirs = _ship_libraries(candidate, job.op_libraries)
    disk_bytes = describe.disk_bytes(source, candidate)
    model_path = candidate.source.path.relative_to(candidate.folder)
    if job.bare and source.kind == "saved_model":
        output.unwrap_model(candidate.folder)
        model_path = Path()
    assert candidate.verification
    report = Report(
        model=describe.model_info(job.model, source, model),
        target=job.config.target,
        config=job.config.model_dump(mode="json"),
        passes=builder.account(candidate.reports),
        chosen_passes=list(candidate.steps),
        shared_inputs=users.shared,
        ops_before=describe.most_first(model.op_counts()),
        ops_after=describe.most_first(candidate.op_counts),
        verification=candidate.verification,
        tables=narrower.report if narrower else None,
        benchmark=result.benchmark,
        search=result.search,
        environment=benchmark.environment(backend_for(source).versions()),
        model_path=model_path.as_posix(),
        libraries=describe.libraries(candidate.folder),
        disk_bytes=disk_bytes,
        warnings=baseline.warnings,
        notes=notes,
        seconds=round(time.monotonic() - start, 1),
    )
    if source.kind == "saved_model":
        saved = replace(candidate.source, path=candidate.folder / model_path)
        examples, flags = _examples(reference, report), describe.server_flags(report)
        pkgutil.resolve_name(_EQUIP)(model, saved, candidate.folder, examples, job.config, flags)
    describe.advise(report, [path.name for path in theirs])
    return report, candidate.folder


def _examples(reference: Reference, report: Report) -> list[tuple[Sample, Arrays]]:
    """Requests that hold nothing of the user's, each with the outputs that are not random."""
    checks = report.verification.signatures
    random = {(check.name, o.name) for check in checks for o in check.outputs if o.random_op}
    return [
        (sample, {key: v for key, v in outcome.items() if (sample.signature, key) not in random})
        for sample, outcome in ((answer.sample, answer.outcome) for answer in reference.answers)
        if sample.origin == "generated"
        and not (sample.probe or sample.is_resized or isinstance(outcome, str))
    ]


def _ship_libraries(candidate: Candidate, op_libraries: Sequence[Path]) -> list[Path]:
    """Copies those of the user's libraries that the result needs, to lie beside ours."""
    needed = backend_for(candidate.source).needed_libraries(op_libraries, candidate.op_counts)
    folder, copies = candidate.folder / "lib" / platform.machine(), []
    for number, library in enumerate({path.resolve(): path for path in needed}.values()):
        folder.mkdir(parents=True, exist_ok=True)
        is_taken = (folder / library.name).exists()
        copies.append(folder / (f"{number}_" * is_taken + library.name))
        shutil.copyfile(library, copies[-1])
    return copies
