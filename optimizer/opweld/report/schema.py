"""`report.json`. Reports are kept forever: a field may be added, with a default, never changed."""

import statistics
from typing import Any, Literal

from pydantic import BaseModel


class TensorInfo(BaseModel):
    dtype: str
    shape: list[int | None] | None

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class SignatureInfo(BaseModel):
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


class ModelInfo(BaseModel):
    name: str
    kind: Literal["saved_model", "frozen_graph", "onnx"]
    tags: list[str] = []
    signatures: dict[str, SignatureInfo]


class MissGroup(BaseModel):
    """Places that nearly matched for one reason. `nodes` holds the first few."""

    reason: str
    count: int
    nodes: list[str]


PassStatus = Literal["applied", "no_match", "not_applicable", "not_chosen", "left_out"]


class LeftOutSite(BaseModel):
    """A place that a pass left as it was, because rewriting it changed the outputs."""

    node: str
    reason: str


class PassReport(BaseModel):
    name: str
    status: PassStatus
    reason: str | None = None
    rewrites: dict[str, int] = {}
    misses: list[MissGroup] = []
    misses_omitted: int = 0
    left_out_sites: list[LeftOutSite] = []
    notes: list[str] = []
    seconds: float = 0


class OutputCheck(BaseModel):
    """The largest errors of one output, over the samples on which its values were compared."""

    name: str
    dtype: str
    max_abs_error: float = 0
    max_rel_error: float = 0
    random_op: str | None = None
    # The samples on which that op changed the output, and what could still be compared on them.
    random_samples: int = 0
    compared: Literal["values", "shape", "rank"] = "values"


Status = Literal["equal", "within_budget", "partial", "unverified"]


class SignatureCheck(BaseModel):
    name: str
    status: Status
    reason: str | None = None
    # Samples that both models ran, by origin, and those that both refused.
    samples: dict[str, int] = {}
    rejected: int = 0
    # Extreme, malformed and resized variants of those samples, on which both models agreed.
    probes: int = 0
    # Inputs on which only the result refuses a shape that contradicts the signature.
    stricter_on: list[str] = []
    outputs: list[OutputCheck] = []


class Verification(BaseModel):
    status: Status
    rtol: float
    atol: float
    signatures: list[SignatureCheck]


class TableChoice(BaseModel):
    name: str
    shape: list[int]
    storage: Literal["float32", "float16", "int8"]
    bytes_before: int
    bytes_after: int
    # Why it is wider than was asked.
    reason: str | None = None


class MeasuredRows(BaseModel):
    rows: int = 0
    error: float = 0


class TableBudget(BaseModel):
    """What came of `tables` and `max_error`. An error is the largest of any float output."""

    status: Literal["within_budget", "unchanged"] = "unchanged"
    asked: Literal["float16", "int8"]
    max_error: float
    error: float = 0
    chosen_on: MeasuredRows = MeasuredRows()
    checked_on: MeasuredRows = MeasuredRows()
    # False if the check failed, and its rows then had a part in the choice.
    is_held_out: bool = True
    choices: list[TableChoice] = []


class Latency(BaseModel):
    p50_us: float
    p99_us: float
    calls: int
    per_second: float | None = None


class Timing(BaseModel):
    """`speedup` is the ratio of the medians, or with several clients that of the throughputs.

    Low and high are its quartiles over the bursts.
    """

    # None for a model whose inputs have a fixed size.
    batch: int | None
    original: Latency
    optimized: Latency
    speedup: float
    speedup_low: float
    speedup_high: float

    @property
    def label(self) -> str:
        return batch_label(self.batch)

    @property
    def is_within_noise(self) -> bool:
        return abs(self.speedup - 1) < 0.03 or self.speedup_low <= 1 <= self.speedup_high


def batch_label(batch: int | None) -> str:
    return "fixed batch" if batch is None else f"batch {batch}"


class OpTime(BaseModel):
    op: str
    count: int
    microseconds: float


class Profile(BaseModel):
    """Where one request's time goes, by op type, slowest first."""

    batch: int | None
    original: list[OpTime]
    optimized: list[OpTime]


class Hotspot(BaseModel):
    """A kind of work that takes over a tenth of the result's time."""

    work: str
    ops: list[str]
    # The largest share, and the batch size at which it has it.
    share: float
    batch: int | None
    reason: str
    advice: str


class Footprint(BaseModel):
    """What serving a model takes, beyond the runtime itself."""

    memory_bytes: int
    load_seconds: float
    first_request_seconds: float


class RecipeTiming(BaseModel):
    """The result against the same passes without this recipe."""

    recipe: str
    timings: list[Timing]


class Benchmark(BaseModel):
    signature: str
    request_origin: Literal["requests", "generated"]
    threads: int
    clients: int = 1
    # Whether other work took the CPU for much of the time.
    disturbed: bool = False
    timings: list[Timing]
    # At the largest batch size, under the runtime's default threads.
    default_threads: Timing | None = None
    # For a ranking model: generated requests in which each row is another user's.
    all_different: list[Timing] = []
    recipes: list[RecipeTiming] = []
    # By "original" and "optimized".
    footprints: dict[str, Footprint] = {}
    profiles: list[Profile] = []
    hotspots: list[Hotspot] = []


class Trial(BaseModel):
    """One set of pass families. `speedups` follows the order of the benchmark's timings."""

    families: list[str]
    # False for the last resort: the model as it was loaded.
    cleaned: bool = True
    outcome: Literal["chosen", "not_chosen", "failed", "not_tried"]
    reason: str | None = None
    speedups: list[float] = []


class Search(BaseModel):
    budget_seconds: float
    seconds: float
    trials: list[Trial]


class Environment(BaseModel):
    cpu: str
    arch: str
    cores: int
    versions: dict[str, str]


class Usage(BaseModel):
    """One way to load the result."""

    title: str
    code: str


class Report(BaseModel):
    """What a run changed, and the evidence that the result is equal and faster."""

    version: Literal[1] = 1
    model: ModelInfo
    target: str
    config: dict[str, Any]
    passes: list[PassReport]
    # As `passes` in a config, they give this result again without a search.
    chosen_passes: list[str] = []
    # The inputs that were taken to repeat for each of a user's candidates.
    shared_inputs: list[str] = []
    ops_before: dict[str, int]
    ops_after: dict[str, int]
    verification: Verification
    tables: TableBudget | None = None
    benchmark: Benchmark | None = None
    search: Search | None = None
    environment: Environment
    # Relative to the output folder.
    model_path: str
    libraries: list[str] = []
    # By "original" and "optimized", whose libraries for this machine count too.
    disk_bytes: dict[str, int] = {}
    usage: list[Usage] = []
    warnings: list[str] = []
    notes: list[str] = []
    seconds: float

    @property
    def error_budget(self) -> float | None:
        """How much a float output may differ from the original's, if any table is narrow."""
        is_narrow = self.tables and self.tables.status == "within_budget"
        return self.tables.max_error if self.tables and is_narrow else None

    def with_first_statuses(self) -> "Report":
        """For a reader that does not know `within_budget`, to which that is `partial`."""
        report = self.model_copy(deep=True)
        if report.verification.status == "within_budget":
            report.verification.status = "partial"
        for check in report.verification.signatures:
            if check.status == "within_budget":
                check.status, check.reason = "partial", "its tables are narrow, so outputs differ"
        return report

    @property
    def speedups(self) -> dict[int | None, float]:
        """By batch size. Empty if nothing was timed."""
        return {t.batch: t.speedup for t in self.benchmark.timings} if self.benchmark else {}

    @property
    def speedup(self) -> float | None:
        """The geometric mean over the batch sizes."""
        return statistics.geometric_mean(self.speedups.values()) if self.speedups else None


class Inspection(BaseModel):
    """What `opweld inspect` finds, without running the model."""

    version: Literal[1] = 1
    model: ModelInfo
    target: str
    passes: list[PassReport]
    ops_before: dict[str, int]
    ops_after: dict[str, int]
    notes: list[str] = []
