"""What is stored about jobs and workers. Records outlive releases, so new fields need defaults."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Kind = Literal["optimize", "extract", "match", "verify"]
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")


class Problem(BaseModel):
    """Why a job or a request failed."""

    code: str = Field(description="Stable, for programs.", examples=["invalid_model"])
    message: str = Field(description="Names the cause, for people.")


class Summary(BaseModel):
    """The headline of a job's report."""

    text: str = ""
    speedup: float | None = Field(default=None, description="The geometric mean of `speedups`.")
    speedups: dict[int, float] = Field(
        default={}, description="By batch size; 0 stands for a model whose batch is fixed."
    )
    verified: bool | None = Field(
        default=None, description="Whether every signature was compared, and found equal."
    )
    ops_before: int | None = None
    ops_after: int | None = None
    matches: int | None = Field(default=None, description="Copies that a match job found.")
    passed: bool | None = Field(
        default=None, description="Whether a verify job found every row within its bounds."
    )


class Artifact(BaseModel):
    """A stored file, as numbered chunks."""

    folder: str
    name: str
    size: int
    sha256: str
    chunk_size: int


class Upload(BaseModel):
    """A file that came with a job."""

    field: str
    filename: str
    artifact: Artifact


class JobSpec(BaseModel):
    """What was asked for. It never changes."""

    version: Literal[1] = 1
    kind: Kind = "optimize"
    owner: str
    label: str | None = None
    arch: str = "any"
    # Plain data, so that the record still opens after a pass or an option is retired.
    options: dict[str, Any] = {}
    uploads: list[Upload] = []
    fingerprint: str = ""


class Outcome(BaseModel):
    error: Problem | None = None
    summary: Summary | None = None
    files: dict[str, Artifact] = {}


class JobRecord(BaseModel):
    id: str
    spec: JobSpec
    state: State
    stage: str | None = None
    waits_for_benchmark: bool = False
    attempts: int = 0
    worker: str | None = None
    created: datetime
    started: datetime | None = None
    finished: datetime | None = None
    expires: datetime | None = None
    outcome: Outcome = Outcome()

    @property
    def folders(self) -> set[str]:
        """Where the store has its files, or had them."""
        uploads = (upload.artifact for upload in self.spec.uploads)
        return {artifact.folder for artifact in (*uploads, *self.outcome.files.values())}


class WorkerInfo(BaseModel):
    id: str
    hostname: str
    node: str = Field(description="Workers of one node take turns to benchmark.")
    arch: str
    cpu: str
    cores: int
    memory_limit: int = Field(description="Bytes that a job may use.")
    versions: dict[str, str]
    sandbox: bool = Field(description="Whether jobs are confined with Landlock.")
    started_at: datetime
