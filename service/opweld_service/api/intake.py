"""From a form to a queued job, the same way for every kind."""

import hashlib
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase
from typing import Any, cast

from fastapi import Request, Response
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile

from opweld.errors import OpweldError
from opweld_service.api.auth import owner
from opweld_service.api.context import Context, context_of
from opweld_service.api.forms import Field, Form, declared_size, move_content, read_form, text
from opweld_service.api.problems import Refusal
from opweld_service.api.views import job_view, pacing
from opweld_worker.cluster import Cluster
from opweld_worker.records import JobRecord, JobSpec, Kind, Upload
from opweld_worker.stores import check_disk

logger = logging.getLogger(__name__)

MAX_LABEL = 200
MODEL = Field(
    "model",
    "A frozen graph, an ONNX model, or a zip, tar, tar.gz, tar.xz or tar.zst of a model.",
    file=True,
    required=True,
)
LABEL = Field("label", f"Up to {MAX_LABEL} characters, to find the job by.")
_MAX_FILENAME = 255

_Files = list[tuple[str, UploadFile]]


@dataclass(frozen=True)
class JobForm:
    kind: Kind
    fields: Sequence[Field]
    # Checks the fields that are not files, and gives them as the job's options.
    read_options: Callable[[Form], Awaitable[dict[str, Any]]]


async def accept(request: Request, job_form: JobForm, key: str | None) -> Response:
    return await _accepted(context_of(request), await queue(request, job_form, key))


async def queue(request: Request, job_form: JobForm, key: str | None) -> JobRecord:
    context = context_of(request)
    limit = context.settings.max_upload_size
    earlier = await context.ask(_admit, context, owner(request), key, declared_size(request, limit))

    async with read_form(request, job_form.fields, limit) as form:
        options = await job_form.read_options(form)
        files = [
            (field.name, part)
            for field in job_form.fields
            for part in form[field.name]
            if field.file
        ]
        spec = JobSpec(
            kind=job_form.kind,
            owner=owner(request),
            label=await _label(form),
            arch=options.get("arch", "any"),
            options=options,
        )
        if earlier:
            spec.fingerprint = _fingerprint(spec, await run_in_threadpool(_digests, files))
        job = earlier or await run_in_threadpool(_create, context.cluster, spec, files, key)

    if job.spec.fingerprint != spec.fingerprint:
        raise Refusal(
            "idempotency_conflict",
            f"this Idempotency-Key was used for job {job.id}, with other files or settings",
        )
    return job


def _admit(context: Context, owner: str, key: str | None, size: int) -> JobRecord | None:
    """Refuses before the upload what would be refused after it. Returns the job of a known key,
    which needs no place in the queue or the store."""
    cluster = context.cluster
    earlier = cluster.jobs.with_key(owner, key) if key else None
    if earlier is None:
        cluster.jobs.check_room()
        cluster.artifacts.store.check_room(size)
    check_disk(context.spool, size, context.settings.min_free_disk, "the API's disk")
    return earlier


async def _label(form: Form) -> str | None:
    label = await text(form, "label")
    if len(label) > MAX_LABEL:
        raise Refusal("invalid_request", f"the label is longer than {MAX_LABEL} characters")
    return label or None


def _digests(files: _Files) -> list[tuple[str, str]]:
    return [
        (field, hashlib.file_digest(cast(BufferedIOBase, part.file), "sha256").hexdigest())
        for field, part in files
    ]


def _fingerprint(spec: JobSpec, digests: list[tuple[str, str]]) -> str:
    content = json.dumps([spec.kind, spec.options, digests], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()


def _create(cluster: Cluster, spec: JobSpec, files: _Files, key: str | None) -> JobRecord:
    job_id = secrets.token_hex(12)
    with cluster.artifacts.new_folder(job_id) as folder:
        for index, (field, part) in enumerate(files):
            writer = cluster.artifacts.writer(folder, f"{field}-{index}")
            move_content(part, writer.write)
            filename = (part.filename or field).rpartition("/")[2][-_MAX_FILENAME:]
            spec.uploads.append(Upload(field=field, filename=filename, artifact=writer.finish()))
        if key:
            spec.fingerprint = _fingerprint(
                spec, [(u.field, u.artifact.sha256) for u in spec.uploads]
            )
        job = cluster.jobs.create(job_id, spec, folder, key)
    logger.info("job accepted", extra={"job_id": job.id, "kind": spec.kind, "label": spec.label})
    return job


async def _accepted(context: Context, job: JobRecord) -> Response:
    """The job is safe by now, so nothing here may fail the request."""
    workers = []
    with suppress(OpweldError):
        workers = await context.ask(context.cluster.fleet.workers)
    view = job_view(job, workers)
    return Response(
        view.model_dump_json(),
        202,
        {"Location": view.links.self, **pacing(job)},
        "application/json",
        wake_workers(context),
    )


def wake_workers(context: Context) -> BackgroundTask:
    async def wake() -> None:
        # If this fails, the reaper publishes instead.
        with suppress(OpweldError):
            await context.ask(context.cluster.broker.wake_workers)

    return BackgroundTask(wake)
