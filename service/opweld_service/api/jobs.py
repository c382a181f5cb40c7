"""The routes that follow and manage jobs."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.background import BackgroundTask

from opweld.config import Arch, validate_config
from opweld_service.api.auth import owner
from opweld_service.api.context import Context, context_of, unknown_job
from opweld_service.api.intake import MAX_LABEL
from opweld_service.api.problems import Refusal, documented
from opweld_service.api.views import job_view, known_to, pacing
from opweld_service.schemas import Job, JobPage, Kind, State
from opweld_worker.errors import StorageFullError
from opweld_worker.records import FINAL_STATES, JobRecord

logger = logging.getLogger(__name__)
router = APIRouter(tags=["jobs"], responses=documented("not_found", "invalid_request"))

CURSOR = r"^[0-9]{1,12}\.[0-9]{6}$"
_MAX_WAIT_SECONDS = 300
_WAIT_STEP_SECONDS = 0.25
_FULL_DISK_TRIES = 12


@router.get("/v1/jobs/{id}", response_model=Job)
async def get_job(
    request: Request,
    id: str,
    wait: Annotated[
        float,
        Query(
            ge=0,
            allow_inf_nan=False,
            description=f"Seconds to wait for the job to end, cut to {_MAX_WAIT_SECONDS}.",
        ),
    ] = 0,
) -> Response:
    """The job. Until it ends, `Retry-After` says when to ask again."""
    context = context_of(request)
    deadline = time.monotonic() + min(wait, _MAX_WAIT_SECONDS)
    job, workers = await context.find(request, id)
    while job.state not in FINAL_STATES and (left := deadline - time.monotonic()) > 0:
        if context.stopping or await request.is_disconnected():
            break
        # Waking on the same ticks lets all waiters share one read.
        await asyncio.sleep(min(left, _WAIT_STEP_SECONDS - time.monotonic() % _WAIT_STEP_SECONDS))
        job, workers = await context.find(request, id)
    view = known_to(request, job_view(job, workers))
    return Response(view.model_dump_json(), 200, pacing(job), "application/json")


@router.get("/v1/jobs")
async def list_jobs(
    request: Request,
    state: State | None = None,
    kind: Kind | None = None,
    arch: Literal[Arch, "arm64", "amd64"] | None = None,
    label: Annotated[str | None, Query(max_length=MAX_LABEL)] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Annotated[
        str | None, Query(pattern=CURSOR, description="The last page's `next_cursor`.")
    ] = None,
) -> JobPage:
    """Your jobs, newest first."""
    context = context_of(request)
    machine = arch and validate_config({"arch": arch}).arch

    def read_page() -> JobPage:
        jobs, next_cursor = context.cluster.jobs.page(
            owner(request), limit, cursor, state=state, kind=kind, arch=machine, label=label or None
        )
        workers = context.cluster.fleet.workers()
        views = [job_view(job, workers) for job in jobs]
        # Whoever asks for a kind knows it.
        return JobPage(
            jobs=views if kind else [known_to(request, view) for view in views],
            next_cursor=next_cursor,
        )

    return await context.ask(read_page)


@router.get(
    "/v1/jobs/{id}/log",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def get_log(request: Request, id: str) -> Response:
    """The last 1,000 lines of the job's log."""
    context = context_of(request)
    job, _ = await context.find(request, id)
    log = await context.ask(context.cluster.jobs.log, job.id)
    return PlainTextResponse(log, headers={"X-Content-Type-Options": "nosniff"})


@router.post(
    "/v1/jobs/{id}/cancel",
    response_model=Job,
    responses=documented("forbidden", "already_final", "storage_full"),
)
async def cancel_job(request: Request, id: str) -> Response:
    """Cancels a queued or running job. Cancelling twice is the same as once."""
    context = context_of(request)
    await context.find(request, id)
    job = await context.ask(context.cluster.jobs.cancel, id)
    if job is None:
        raise unknown_job(id)
    if job.state != "cancelled":
        raise Refusal("already_final", f"the job has already {job.state}")
    logger.info("job cancelled", extra={"job_id": id})
    return Response(
        known_to(request, job_view(job, [])).model_dump_json(),
        media_type="application/json",
        background=BackgroundTask(context.cluster.artifacts.try_sweep),
    )


@router.delete("/v1/jobs/{id}", status_code=204, responses=documented("forbidden", "storage_full"))
async def delete_job(request: Request, id: str) -> Response:
    """Stops the job if it has not ended, and deletes it with its files."""
    context = context_of(request)
    job, _ = await context.find(request, id)
    try:
        await context.ask(context.cluster.jobs.delete, id)
    except StorageFullError:
        await _delete_on_a_full_disk(context, job)
    logger.info("job deleted", extra={"job_id": id})
    return Response(status_code=204, background=BackgroundTask(context.cluster.artifacts.try_sweep))


async def _delete_on_a_full_disk(context: Context, job: JobRecord) -> None:
    """Redis refuses every change until its disk has room, which the job's files may give it."""
    with suppress(StorageFullError):
        for folder in job.folders:
            await context.ask(context.cluster.artifacts.store.delete, folder)
    # Redis tries its disk again once a second.
    for _ in range(_FULL_DISK_TRIES):
        with suppress(StorageFullError):
            return await context.ask(context.cluster.jobs.delete, job.id)
        await asyncio.sleep(_WAIT_STEP_SECONDS)
    await context.ask(context.cluster.jobs.delete, job.id)
