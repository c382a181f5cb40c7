"""The API's resources, shared with the client: this module needs nothing but pydantic."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field

from opweld_worker.records import FINAL_STATES, Kind, Problem, State, Summary, WorkerInfo

__all__ = [
    "ErrorResponse",
    "Health",
    "Job",
    "JobPage",
    "Kind",
    "Links",
    "PassInfo",
    "PassList",
    "Problem",
    "Result",
    "ServiceLimits",
    "State",
    "Summary",
    "Worker",
    "WorkerList",
]


class ErrorResponse(BaseModel):
    """The body of every 4xx and 5xx answer."""

    error: Problem


class Result(BaseModel):
    """The tar.gz of the output folder, whose members have no wrapping folder."""

    size: int
    sha256: str


class Links(BaseModel):
    """Paths on this service. Those that do not apply in the job's state are null."""

    self: str
    log: str
    cancel: str | None = None
    result: str | None = None
    report: str | None = None
    pattern: str | None = None


class Job(BaseModel):
    id: str
    kind: Kind
    state: State
    stage: str | None = Field(default=None, description="The step it is in, or failed in.")
    waiting_for: str | None = Field(default=None, description="What holds the job up, in words.")
    label: str | None = None
    filename: str = Field(description="The name of the uploaded model.")
    pattern: str | None = Field(default=None, description="The name of a match job's pattern.")
    arch: str
    config: dict[str, Any] = Field(description="The settings that were sent.")
    attempts: int = Field(description="How many times a worker has started it.")
    worker: str | None = None
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None
    expires_at: datetime | None = Field(default=None, description="When a final job is deleted.")
    summary: Summary | None = None
    error: Problem | None = None
    result: Result | None = None
    links: Links

    @property
    def is_final(self) -> bool:
        return self.state in FINAL_STATES


class JobPage(BaseModel):
    """Jobs, newest first."""

    jobs: list[Job]
    next_cursor: str | None = Field(description="The `cursor` of the next page, if there is one.")


class Worker(WorkerInfo):
    busy: bool
    job: str | None = Field(description="The id of its job, if that is one of yours.")


class WorkerList(BaseModel):
    workers: list[Worker]


class PassInfo(BaseModel):
    name: str
    summary: str
    formats: list[str]
    targets: list[str]
    default: bool
    options: dict[str, Any] = Field(description="The JSON Schema of each option.")


class PassList(BaseModel):
    passes: list[PassInfo]


class ServiceLimits(BaseModel):
    max_upload_size: int = Field(description="Bytes in one request.")
    max_queued_jobs: int
    retention_seconds: float


class Health(BaseModel):
    status: str = "ok"
