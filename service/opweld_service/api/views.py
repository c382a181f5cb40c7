"""From stored records to the resources that callers see."""

from datetime import UTC, datetime

from fastapi import Request

from opweld_service.schemas import Job, Links, Result, Worker
from opweld_worker.cluster import Cluster
from opweld_worker.records import FINAL_STATES, JobRecord, WorkerInfo
from opweld_worker.results import RESULT

_MAX_RETRY_SECONDS = 10


def job_view(job: JobRecord, workers: list[WorkerInfo]) -> Job:
    path = f"/v1/jobs/{job.id}"
    result = job.outcome.files.get(RESULT)
    return Job(
        id=job.id,
        kind=job.spec.kind,
        state=job.state,
        stage=job.stage,
        waiting_for=_waiting_for(job, workers),
        label=job.spec.label,
        filename=job.spec.uploads[0].filename,
        pattern=next((u.filename for u in job.spec.uploads if u.field == "pattern"), None),
        arch=job.spec.arch,
        config=job.spec.options,
        attempts=job.attempts,
        worker=job.worker,
        created_at=job.created,
        started_at=job.started,
        finished_at=job.finished,
        expires_at=job.expires,
        summary=job.outcome.summary,
        error=job.outcome.error,
        result=Result(size=result.size, sha256=result.sha256) if result else None,
        links=Links(
            self=path,
            log=f"{path}/log",
            cancel=None if job.state in FINAL_STATES else f"{path}/cancel",
            result=f"{path}/result" if result else None,
            report=f"{path}/report" if result else None,
            pattern=f"{path}/pattern" if result and job.spec.kind == "extract" else None,
        ),
    )


def known_to(request: Request, job: Job) -> Job:
    """The first release's client has no name of its own, and refuses a kind that it does not know.

    Of the kinds that it knows, `match` is the one for which it shows just the summary.
    """
    is_new = job.kind not in ("optimize", "extract", "match")
    return job.model_copy(update={"kind": "match"}) if is_first_client(request) and is_new else job


def is_first_client(request: Request) -> bool:
    """The first release's client does not name itself."""
    return request.headers.get("user-agent", "").startswith("python-httpx/")


def _waiting_for(job: JobRecord, workers: list[WorkerInfo]) -> str | None:
    if job.waits_for_benchmark:
        return "another job's benchmark on the same node to end"
    if job.state != "queued":
        return None
    arch = job.spec.arch
    wanted = "a worker" if arch == "any" else f"a worker on {arch}"
    if any(arch in ("any", worker.arch) for worker in workers):
        return f"{wanted} to be free"
    return f"{wanted}; none is up"


def pacing(job: JobRecord) -> dict[str, str]:
    """Headers that ask for rarer polls as a job grows older."""
    if job.state in FINAL_STATES:
        return {}
    age = (datetime.now(UTC) - job.created).total_seconds()
    return {"Retry-After": str(min(max(int(age / 10), 1), _MAX_RETRY_SECONDS))}


def worker_views(cluster: Cluster, owner: str) -> list[Worker]:
    running = {job.worker: job for job in cluster.jobs.running()}
    views = []
    for worker in cluster.fleet.workers():
        job = running.get(worker.id)
        visible = job.id if job and job.spec.owner == owner else None
        views.append(Worker(**dict(worker), busy=job is not None, job=visible))
    return views
