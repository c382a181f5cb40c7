"""The routes that stream a job's files out of the store."""

import base64
import io
import itertools
import re
import tarfile
from typing import IO, Literal, cast

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from opweld.report import Report
from opweld_service.api.context import context_of
from opweld_service.api.problems import Refusal, documented
from opweld_service.api.views import is_first_client, pacing
from opweld_worker.records import FINAL_STATES, Artifact, JobRecord
from opweld_worker.results import REPORT_HTML, REPORT_JSON, RESULT

router = APIRouter(
    tags=["jobs"],
    responses=documented(
        "not_found", "not_ready", "no_result", "artifact_missing", "bad_range", "invalid_request"
    ),
)

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})")
_GZIP = {"content": {"application/gzip": {"schema": {"type": "string", "format": "binary"}}}}
_YAML = {"content": {"application/yaml": {"schema": {"type": "string"}}}}
_PATTERN = "pattern.yaml"
# The page was written beside an untrusted model, so it gets no origin and no network.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@router.head("/v1/jobs/{id}/result", include_in_schema=False)
@router.get("/v1/jobs/{id}/result", response_class=Response, responses={200: _GZIP, 206: _GZIP})
async def get_result(request: Request, id: str) -> Response:
    """The output folder as a tar.gz. `ETag` is its SHA-256, and `Range` resumes a download."""
    artifact = await _artifact(request, id, RESULT)
    headers = {"Content-Disposition": f'attachment; filename="opweld-{id}.tar.gz"'}
    return await _stream(request, artifact, "application/gzip", headers)


@router.get("/v1/jobs/{id}/report", responses={200: {"content": {"text/html": {}}}})
async def get_report(
    request: Request, id: str, format: Literal["json", "html"] | None = None
) -> Response:
    """The report: JSON, or the page for `format=html` and for browsers."""
    headers = {"Vary": "Accept", "Content-Security-Policy": _REPORT_POLICY}
    if format == "html" or (format is None and "text/html" in request.headers.get("accept", "")):
        name, media_type = REPORT_HTML, "text/html"
    else:
        name, media_type = REPORT_JSON, "application/json"
    job = await _succeeded(request, id)
    artifact = job.outcome.files[name]
    if name == REPORT_JSON and job.spec.options.get("tables") and is_first_client(request):
        chunks = context_of(request).cluster.artifacts.read(artifact)
        report = Report.model_validate_json(await run_in_threadpool(b"".join, chunks))
        body = report.with_first_statuses().model_dump_json(indent=2)
        return Response(body, headers=headers, media_type=media_type)
    return await _stream(request, artifact, media_type, headers)


@router.get("/v1/jobs/{id}/pattern", response_class=Response, responses={200: _YAML})
async def get_pattern(request: Request, id: str) -> Response:
    """The pattern.yaml of an extract job's result."""
    job = await _succeeded(request, id)
    if job.spec.kind != "extract":
        raise Refusal("not_found", "only an extract job has a pattern in its result")

    def unpack() -> bytes:
        archive = b"".join(context_of(request).cluster.artifacts.read(job.outcome.files[RESULT]))
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            return cast(IO[bytes], tar.extractfile(_PATTERN)).read()

    headers = {"Content-Disposition": f'attachment; filename="{_PATTERN}"'}
    return Response(await run_in_threadpool(unpack), 200, headers, "application/yaml")


async def _artifact(request: Request, job_id: str, name: str) -> Artifact:
    return (await _succeeded(request, job_id)).outcome.files[name]


async def _succeeded(request: Request, job_id: str) -> JobRecord:
    job, _ = await context_of(request).find(request, job_id)
    if job.state not in FINAL_STATES:
        raise Refusal("not_ready", f"the job is still {job.state}", pacing(job))
    if job.state != "succeeded":
        error = job.outcome.error
        cause = f"failed: {error.message}" if error else "was cancelled"
        raise Refusal("no_result", f"the job {cause}")
    return job


async def _stream(
    request: Request, artifact: Artifact, media_type: str, extra: dict[str, str]
) -> Response:
    etag = f'"{artifact.sha256}"'
    wanted = None
    if request.headers.get("if-range", etag) == etag:
        wanted = byte_range(request.headers.get("range", ""), artifact.size)
    start, stop = wanted or (0, artifact.size)
    headers = {
        **extra,
        "Accept-Ranges": "bytes",
        "Content-Length": str(stop - start),
        "ETag": etag,
        "Repr-Digest": f"sha-256=:{base64.b64encode(bytes.fromhex(artifact.sha256)).decode()}:",
        "X-Checksum-SHA256": artifact.sha256,
        "X-Content-Type-Options": "nosniff",
    }
    if wanted:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{artifact.size}"
    status = 206 if wanted else 200
    if request.method == "HEAD":
        return Response(None, status, headers, media_type)

    chunks = context_of(request).cluster.artifacts.read(artifact, start, stop)
    # While the first chunk is read, a failure can still be answered with a status.
    first = await run_in_threadpool(next, chunks, b"")
    return StreamingResponse(itertools.chain([first], chunks), status, headers, media_type)


def byte_range(header: str, size: int) -> tuple[int, int] | None:
    """The start and stop that a `Range` header asks for, or None to send everything, which HTTP
    allows for several ranges and for a malformed one."""
    found = _ONE_RANGE.fullmatch(header)
    if not found or not any(found.groups()):
        return None
    first, last = found.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(size - int(last), 0)
    if start >= size:
        message = f"the range starts past the end of the file, which has {size} bytes"
        raise Refusal("bad_range", message, {"Content-Range": f"bytes */{size}"})
    return start, min(int(last) + 1, size) if first and last else size
