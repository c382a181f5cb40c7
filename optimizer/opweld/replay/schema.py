"""What `opweld verify` finds. A field may be added, with a default, never changed."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from opweld.errors import ConfigError
from opweld.report.schema import Timing
from opweld.report.text import counted
from opweld.strict import explain


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    label: str | None = Field(default=None, min_length=1, max_length=1000)
    signature: str | None = Field(default=None, min_length=1, max_length=1000)
    # By default, those that the result was verified with.
    rtol: float | None = Field(default=None, ge=0)
    atol: float | None = Field(default=None, ge=0)
    batch_size: int = Field(default=512, ge=1, le=65_536)
    benchmark: bool = True


def validate_options(**given: object) -> Options:
    """None stands for the default."""
    try:
        return Options.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        raise ConfigError(f"invalid options: {explain(error)}") from None


class OutputErrors(BaseModel):
    """The errors are over the finite numbers of all rows that were compared."""

    signature: str
    name: str
    dtype: str
    max_abs_error: float = 0
    mean_abs_error: float = 0
    # Rows outside the tolerances or the budget, or with another id or string.
    differing_rows: int = 0
    # Rows whose values were not compared, because of this op.
    random_rows: int = 0
    random_op: str | None = None


class WorstRow(BaseModel):
    # Counted from 1 through the file, without its header.
    row: int
    # Its request's number, in a file of whole requests.
    request: int | None = None
    # None where only one model answered.
    output: str | None = None
    # None where the difference is no number.
    error: float | None = None
    original: str
    optimized: str
    fails: bool


class Quality(BaseModel):
    """`auc` is None where the labels are all alike."""

    auc: float | None
    log_loss: float


class Metrics(BaseModel):
    signature: str
    output: str
    rows: int
    positives: int
    # Scores outside 0 to 1 are taken for logits.
    scale: Literal["probabilities", "logits"]
    original: Quality
    optimized: Quality


class Replay(BaseModel):
    """How a result compares with its original on every row of a file."""

    version: Literal[1] = 1
    model: str
    requests: str
    # `partial` passes, though a random op kept some values from being compared.
    status: Literal["equal", "within_budget", "partial", "differs"]
    passed: bool
    rows: int
    failing_rows: int
    # Rows that both models refuse.
    refused_rows: int
    rtol: float
    atol: float
    # Of a result with smaller tables. It takes the place of the tolerances.
    error_budget: float | None = None
    outputs: list[OutputErrors]
    worst_rows: list[WorstRow]
    label: str | None = None
    metrics: list[Metrics] = []
    speedup: float | None = None
    timing: Timing | None = None
    ignored_columns: list[str] = []
    warnings: list[str] = []
    seconds: float

    @property
    def verdict(self) -> str:
        rows = counted(self.rows - self.refused_rows, "row")
        bound = f"rtol {self.rtol:g} and atol {self.atol:g}"
        if self.error_budget is not None:
            bound = f"the error budget of {self.error_budget:g}"
        return {
            "equal": f"Outputs are equal on all {rows}, within {bound}",
            "within_budget": f"Outputs stay within {bound} on all {rows}",
            "partial": f"What is not random stays within {bound} on all {rows}",
            "differs": f"Outputs differ on {self.failing_rows:,} of {rows}, by more than {bound}",
        }[self.status]
