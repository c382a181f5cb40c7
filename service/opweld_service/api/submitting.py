"""The routes that start a job, each with its form."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError
from starlette.concurrency import run_in_threadpool

from opweld.config import validate_config
from opweld.config_files import parse_config
from opweld.errors import ConfigError
from opweld.recipes import MAX_FILE_BYTES, Selection, parse_pattern, parse_recipe
from opweld.replay.schema import validate_options
from opweld.strict import explain
from opweld_service.api.forms import Field, Form, form_schema, small_content, text
from opweld_service.api.intake import LABEL, MODEL, JobForm, accept
from opweld_service.api.problems import Refusal, documented
from opweld_service.schemas import Job

router = APIRouter(tags=["jobs"])

_MAX_RECIPES = 20

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=255,
        description="The same key and content give the same job; other content gives a 409.",
    ),
]


def _route(job_form: JobForm) -> dict[str, Any]:
    return {
        "status_code": 202,
        "response_model": Job,
        "openapi_extra": form_schema(job_form.fields),
        "responses": documented(
            "bad_request",
            "forbidden",
            "upload_stalled",
            "idempotency_conflict",
            "upload_too_large",
            "invalid_request",
            "invalid_config",
            "invalid_recipe",
            "queue_full",
            "storage_full",
        ),
    }


async def _config(form: Form) -> dict[str, Any]:
    config = await run_in_threadpool(parse_config, await small_content(form, "config"))
    try:
        return dict(json.loads(config.model_dump_json(exclude_defaults=True)))
    except PydanticSerializationError:
        raise ConfigError("invalid config: a string in it is not valid Unicode") from None


async def _check_files(form: Form, field: str, parse: Callable[[bytes, str], object]) -> None:
    """Refuses now what a worker would. Only ops and their attributes are left for it to check."""
    if len(form[field]) > _MAX_RECIPES:
        raise Refusal("invalid_request", f"a job takes at most {_MAX_RECIPES} {field}")
    for part in form[field]:
        data = await part.read(MAX_FILE_BYTES + 1)
        await part.seek(0)
        await run_in_threadpool(parse, data, (part.filename or field)[-200:])


async def _config_with_recipes(form: Form) -> dict[str, Any]:
    await _check_files(form, "recipes", parse_recipe)
    return await _config(form)


async def _config_with_pattern(form: Form) -> dict[str, Any]:
    await _check_files(form, "pattern", parse_pattern)
    return await _config(form)


async def _config_and_selection(form: Form) -> dict[str, Any]:
    lists = ("seeds", "barriers", "barrier_ops")
    names = {field: (await text(form, field)).replace(",", " ").split() for field in lists}
    try:
        selection = Selection(**names, function=await text(form, "function") or None)
    except ValidationError as error:
        raise Refusal("invalid_request", explain(error)) from None
    return await _config(form) | {"selection": selection.model_dump(exclude_defaults=True)}


async def _replay_options(form: Form) -> dict[str, Any]:
    given = {name: await text(form, name) or None for name in _REPLAYING}
    arch = validate_config({"arch": given.pop("arch") or "any"}).arch
    options = validate_options(label=given.pop("label_column"), **given)
    return options.model_dump(exclude_defaults=True) | ({} if arch == "any" else {"arch": arch})


_REQUESTS = "Requests as JSON, CSV, Parquet, TFRecord or .npz."
_REPLAYING = {
    "label_column": "The column of labels, 0 and 1, for AUC and log loss.",
    "signature": "The signature to replay, if not the one that the file fits.",
    "rtol": "A relative tolerance, instead of the result's own.",
    "atol": "An absolute tolerance, instead of the result's own.",
    "batch_size": "Rows in a request: 512.",
    "arch": "The kind of worker: any, aarch64 or x86_64.",
}
_LOADING = Field("config", "JSON or YAML, for `signatures`, `tags` or `outputs`. Rarely needed.")
OPTIMIZE = JobForm(
    "optimize",
    [
        MODEL,
        Field(
            "config",
            "JSON or YAML, as a field or a file. `GET /v1/passes` lists the passes.",
            prefilled='{"target": "native", "arch": "any"}',
        ),
        Field("requests", _REQUESTS, file=True),
        Field("recipes", "Recipe files to apply.", file=True, repeats=True),
        LABEL,
    ],
    _config_with_recipes,
)
_EXTRACT = JobForm(
    "extract",
    [
        MODEL,
        Field("seeds", "The block's results: node names, separated by commas.", required=True),
        Field("barriers", "Nodes that become its inputs, separated by commas."),
        Field("barrier_ops", "Op types whose nodes are all barriers, separated by commas."),
        Field("function", "The function that holds these nodes, if it is not the main graph."),
        _LOADING,
        LABEL,
    ],
    _config_and_selection,
)
_MATCH = JobForm(
    "match",
    [MODEL, Field("pattern", "A pattern or recipe.", file=True, required=True), _LOADING, LABEL],
    _config_with_pattern,
)
VERIFY = JobForm(
    "verify",
    [
        MODEL,
        Field("result", "An archive of the result, as downloaded.", file=True, required=True),
        Field("requests", _REQUESTS, file=True, required=True),
        *(Field(name, description) for name, description in _REPLAYING.items()),
        LABEL,
    ],
    _replay_options,
)


@router.post("/v1/jobs", **_route(OPTIMIZE))
async def optimize(request: Request, key: IdempotencyKey = None) -> Response:
    """Queues a model to be optimized, verified and timed."""
    return await accept(request, OPTIMIZE, key)


@router.post("/v1/jobs/extract", **_route(_EXTRACT))
async def extract(request: Request, key: IdempotencyKey = None) -> Response:
    """Queues the cutting of a block out of a model. The result has pattern.yaml and its drawing."""
    return await accept(request, _EXTRACT, key)


@router.post("/v1/jobs/match", **_route(_MATCH))
async def match(request: Request, key: IdempotencyKey = None) -> Response:
    """Queues a search for a pattern's copies. The report lists them, or else the closest miss."""
    return await accept(request, _MATCH, key)


@router.post("/v1/jobs/verify", **_route(VERIFY))
async def verify(request: Request, key: IdempotencyKey = None) -> Response:
    """Queues a replay of every row through a model and its result. See `summary.passed`."""
    return await accept(request, VERIFY, key)
