"""Options that several commands share, and how they override a config file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opweld.config import Config, validate_config
from opweld.config_files import MAX_CONFIG_BYTES, parse_config
from opweld.errors import ConfigError

MODEL_HELP = "A SavedModel, frozen graph or ONNX model, or an archive of one."
REQUESTS_HELP = "Requests as JSON, CSV, Parquet, TFRecord or .npz."

ConfigFile = Annotated[
    Path | None, typer.Option("--config", help="A JSON or YAML config. Other options override it.")
]
TargetName = Annotated[
    str | None, typer.Option("--target", help="native (the default), portable or kunpeng.")
]
PassNames = Annotated[
    list[str] | None,
    typer.Option("--passes", metavar="P,Q", help="Apply these passes. See `opweld passes`."),
]
OutputNames = Annotated[
    list[str] | None,
    typer.Option("--outputs", metavar="A:0,B:0", help="A frozen graph's output tensors."),
]
SharedInputs = Annotated[
    list[str] | None,
    typer.Option("--shared-inputs", metavar="A,B", help="Inputs that repeat for each candidate."),
]
Tables = Annotated[
    str | None,
    typer.Option(metavar="float16|int8", help="Store embedding tables in fewer bits."),
]
MaxError = Annotated[
    float | None, typer.Option(help="With --tables, how much any float output may change.")
]
Recipes = Annotated[list[Path] | None, typer.Option("--recipe", help="A recipe to apply.")]
OpLibraries = Annotated[
    list[Path] | None, typer.Option("--op-library", help="A library of your own TensorFlow ops.")
]


def build_config(
    file: Path | None,
    target: str | None = None,
    passes: list[str] | None = None,
    outputs: list[str] | None = None,
    benchmark: bool | None = None,
    clients: int | None = None,
    shared_inputs: list[str] | None = None,
    tables: str | None = None,
    max_error: float | None = None,
) -> Config:
    base = _read(file) if file else Config()
    overrides: dict[str, Any] = {"target": target, "benchmark": benchmark, "clients": clients}
    overrides |= {"tables": tables, "max_error": max_error}
    if outputs:
        overrides["outputs"] = _split(outputs)
    if shared_inputs:
        overrides["shared_inputs"] = _split(shared_inputs)
    if passes:
        options = {entry.name: entry.options for entry in base.passes or ()}
        overrides["passes"] = [{"name": n, "options": options.get(n, {})} for n in _split(passes)]
    given = {key: value for key, value in overrides.items() if value is not None}
    return validate_config(base.model_dump() | given)


def _split(values: list[str]) -> list[str]:
    return [name for value in values for part in value.split(",") if (name := part.strip())]


def _read(file: Path) -> Config:
    try:
        with file.open("rb") as stream:
            return parse_config(stream.read(MAX_CONFIG_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"cannot read the config {file}: {error.strerror}") from None
