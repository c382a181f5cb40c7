"""The list of jobs with the upload form, and each job's own page."""

from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from opweld.config import Arch, validate_config
from opweld.passes import Target
from opweld_service.api.auth import owner
from opweld_service.api.context import context_of
from opweld_service.api.forms import Field, Form, text
from opweld_service.api.intake import MAX_LABEL, JobForm, queue, wake_workers
from opweld_service.api.jobs import CURSOR, cancel_job, delete_job, list_jobs
from opweld_service.api.rendering import render
from opweld_service.api.submitting import OPTIMIZE, VERIFY
from opweld_service.api.views import job_view, worker_views

router = APIRouter(include_in_schema=False)

_CHOICES = {"target": get_args(Target), "arch": get_args(Arch)}
_LOG_LINES = 30


@router.get("/")
async def overview(
    request: Request, cursor: Annotated[str | None, Query(pattern=CURSOR)] = None
) -> Response:
    if request.scope["owner"] is None:
        return render(request, "login.html", next="/")
    context = context_of(request)
    return render(
        request,
        "overview.html",
        page=await list_jobs(request, cursor=cursor),
        workers=await context.ask(worker_views, context.cluster, owner(request)),
        cursor=cursor,
        choices=_CHOICES,
        max_upload=int(context.settings.max_upload_size),
        max_label=MAX_LABEL,
    )


async def _config_with_choices(form: Form) -> dict[str, Any]:
    """What the person chose on the page overrides the config."""
    chosen = {name: value for name in _CHOICES if (value := await text(form, name))}
    config = validate_config(await OPTIMIZE.read_options(form) | chosen)
    return config.model_dump(mode="json", exclude_defaults=True)


_UPLOAD = JobForm(
    "optimize", [*OPTIMIZE.fields, *(Field(name, "") for name in _CHOICES)], _config_with_choices
)


@router.post("/jobs")
async def upload(request: Request) -> Response:
    return await _start(request, _UPLOAD)


@router.get("/verify")
async def verify_page(request: Request) -> Response:
    return render(request, "verify.html")


@router.post("/jobs/verify")
async def upload_to_verify(request: Request) -> Response:
    return await _start(request, VERIFY)


async def _start(request: Request, form: JobForm) -> Response:
    job = await queue(request, form, None)
    return RedirectResponse(f"/jobs/{job.id}", 303, background=wake_workers(context_of(request)))


@router.get("/jobs/{id}")
async def job_page(request: Request, id: str) -> Response:
    context = context_of(request)
    job = job_view(*await context.find(request, id))
    log = (await context.ask(context.cluster.jobs.log, id)).decode(errors="replace").splitlines()
    return render(request, "job.html", job=job, log=log[-_LOG_LINES:])


@router.get("/jobs/{id}/{action}")
async def confirm(request: Request, id: str, action: Literal["cancel", "delete"]) -> Response:
    job = job_view(*await context_of(request).find(request, id))
    return render(request, "confirm.html", job=job, action=action)


@router.post("/jobs/{id}/cancel")
async def cancel(request: Request, id: str) -> Response:
    answer = await cancel_job(request, id)
    return RedirectResponse(f"/jobs/{id}", 303, background=answer.background)


@router.post("/jobs/{id}/delete")
async def delete(request: Request, id: str) -> Response:
    answer = await delete_job(request, id)
    return RedirectResponse("/", 303, background=answer.background)
