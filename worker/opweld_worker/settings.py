"""The service's settings. Each is an environment variable: `job_seconds` is OPWELD_JOB_SECONDS."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from opweld.errors import ConfigError
from opweld.strict import explain

_GIB = 2**30
# What RFC 6750 allows in a bearer token.
_TOKEN = r"^[A-Za-z0-9._~+/=-]+$"


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return [part.strip() for part in value.split(",") if part.strip()]


_CommaSeparated = BeforeValidator(_split)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPWELD_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    # The API and the workers must agree on these.
    redis_url: SecretStr | None = None
    store: str = "redis"
    store_options: dict[str, Any] = Field(default={}, repr=False)
    retention_seconds: float = Field(default=7 * 24 * 3600, ge=1)
    lease_seconds: float = Field(default=20, ge=1)
    max_attempts: int = Field(default=3, ge=1)

    # Each process has its own.
    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("opweld"))
    min_free_disk: ByteSize = ByteSize(_GIB // 4)
    log_level: Annotated[
        Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)
    ] = "INFO"

    # The API.
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    tokens: Annotated[list[Annotated[str, Field(pattern=_TOKEN)]], NoDecode, _CommaSeparated] = (
        Field(default=[], repr=False)
    )
    allow_anonymous: bool = False
    max_upload_size: ByteSize = ByteSize(16 * _GIB)
    max_queued_jobs: int = Field(default=1000, ge=1)

    # A worker. A limit that is not set keeps the default of `opweld.sources.Limits`.
    job_seconds: float = Field(default=3600, gt=0)
    job_memory: ByteSize | None = None
    max_unpacked_size: ByteSize | None = None
    max_files: int | None = Field(default=None, ge=1)
    max_graph_size: ByteSize | None = None
    max_graph_nodes: int | None = Field(default=None, ge=1)
    max_nesting: int | None = Field(default=None, ge=1)
    shutdown_seconds: float = Field(default=5, ge=0)
    node: str | None = None
    op_libraries: Annotated[list[Path], NoDecode, _CommaSeparated] = []

    # The private Redis of `opweld serve`.
    redis_memory: ByteSize | None = None

    @property
    def work_dir(self) -> Path:
        return self.data_dir.resolve() / "work"

    @property
    def beat_seconds(self) -> float:
        """How often leases are renewed and checked."""
        return self.lease_seconds / 10

    @property
    def backstop_seconds(self) -> int:
        """Redis's own expiry for every key, in case no reaper runs: past a full wait in the
        queue, a day's run and a full retention."""
        return int(2 * self.retention_seconds) + 24 * 3600


def load_settings(**flags: Any) -> Settings:
    """The environment's settings, overridden by the flags that were given."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(f"invalid OPWELD_* setting: {explain(error)}") from None
    except SettingsError as error:
        raise ConfigError(f"invalid OPWELD_* setting: {error}") from None
