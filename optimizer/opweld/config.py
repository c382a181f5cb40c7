"""The one configuration that the command line, Python and the service share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from opweld.catalogue import CATALOGUE
from opweld.errors import ConfigError, unknown
from opweld.passes import Target
from opweld.strict import StrictModel, explain

Arch = Literal["any", "aarch64", "x86_64"]
_ARCH_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}


def _canonical_arch(name: Any) -> Any:
    return _ARCH_ALIASES.get(name, name) if isinstance(name, str) else name


class PassConfig(StrictModel):
    """A pass to run. A bare name stands for the pass with its default options."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_against_catalogue(self) -> Self:
        if self.name not in CATALOGUE:
            raise ValueError(unknown("pass", self.name, CATALOGUE))
        try:
            CATALOGUE[self.name].options_schema().model_validate(self.options)
        except ValidationError as error:
            raise ValueError(f"options of {self.name}: {explain(error)}") from None
        return self


class Config(StrictModel):
    """What to optimize for, and how to check and time the result."""

    version: Literal[1] = Field(default=1, description="The version of this format.")
    target: Target = Field(default="native", description="The runtime that will serve the result.")
    passes: list[PassConfig] | None = Field(
        default=None,
        max_length=100,
        description="Passes to apply as named. By default the benchmark chooses.",
    )
    signatures: list[str] | None = Field(
        default=None, min_length=1, description="Signatures to keep. By default, all."
    )
    tags: list[str] | None = Field(
        default=None, description="The meta graph to read. By default `serve`, or the only one."
    )
    outputs: list[str] | None = Field(
        default=None, min_length=1, description="A frozen graph's outputs. By default, inferred."
    )
    shared_inputs: list[str] | None = Field(
        default=None,
        max_length=10_000,
        description="Inputs that repeat for each of a user's candidates. By default, inferred.",
    )
    rtol: float = Field(default=1e-4, ge=0, description="Relative tolerance for float outputs.")
    atol: float = Field(default=1e-5, ge=0, description="Absolute tolerance for float outputs.")
    tables: Literal["float16", "int8"] | None = Field(
        default=None, description="Store embedding tables in this type, as far as max_error allows."
    )
    max_error: float | None = Field(
        default=None, gt=0, description="With `tables`, how much any float output may change."
    )
    benchmark: bool = Field(default=True, description="Whether to time the result.")
    batch_sizes: list[Annotated[int, Field(ge=1, le=65536)]] = Field(
        default=[1, 128, 512], min_length=1, max_length=16, description="Batch sizes to time."
    )
    threads: int = Field(
        default=1, ge=0, le=1024, description="Threads per request; 0 is the runtime's default."
    )
    clients: int = Field(
        default=1, ge=1, le=256, description="Requests in flight while timing and searching."
    )
    search_seconds: float = Field(
        default=20, ge=0, le=3600, description="Time budget for trying alternative sets of passes."
    )
    arch: Annotated[Arch, BeforeValidator(_canonical_arch)] = Field(
        default="any", description="The kind of worker that may run the job."
    )


def check_budget(config: Config, has_requests: bool) -> None:
    """Apart from validation, since a file may give one of the keys and an option the other."""
    if config.tables is None:
        if config.max_error is not None:
            raise ConfigError("max_error (--max-error) needs tables (--tables): float16 or int8")
    elif config.max_error is None:
        raise ConfigError(
            "tables (--tables) changes the outputs, so it needs max_error (--max-error): "
            "how much any float output may change"
        )
    elif config.target == "kunpeng":
        raise ConfigError("tables (--tables) does not apply to kunpeng, whose ops read float32")
    elif not has_requests:
        raise ConfigError("tables (--tables) needs real requests (--requests) to measure the error")


def validate_config(settings: Config | Mapping[str, Any] | None) -> Config:
    try:
        return Config.model_validate({} if settings is None else settings)
    except ValidationError as error:
        raise ConfigError(f"invalid config: {explain(error)}") from None
