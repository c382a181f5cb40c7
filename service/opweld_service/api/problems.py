"""Turns every failure into a status and a body: JSON for programs, and a page for people."""

import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from opweld.errors import OpweldError
from opweld_service.api.rendering import is_browser, render
from opweld_service.schemas import ErrorResponse
from opweld_worker.errors import UnavailableError

logger = logging.getLogger(__name__)

_STATUSES = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "upload_stalled": 408,
    "not_ready": 409,
    "no_result": 409,
    "already_final": 409,
    "idempotency_conflict": 409,
    "artifact_missing": 410,
    "upload_too_large": 413,
    "bad_range": 416,
    "invalid_request": 422,
    "invalid_config": 422,
    "invalid_recipe": 422,
    "queue_full": 429,
    "internal_error": 500,
    "unavailable": 503,
    "storage_full": 507,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "10"},
    503: {"Retry-After": "2"},
}


class Refusal(OpweldError):
    def __init__(self, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.headers = headers or {}


def documented(*codes: str) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI `responses` of a route that can fail with these codes."""
    return {
        _STATUSES[code]: {
            "model": ErrorResponse,
            "description": ", ".join(f"`{c}`" for c in codes if _STATUSES[c] == _STATUSES[code]),
        }
        for code in codes
    }


def respond_to(request: HTTPConnection, error: OpweldError) -> Response:
    status = _STATUSES.get(error.code, 422)
    headers = {**_HEADERS.get(status, {}), **getattr(error, "headers", {})}
    message = str(error)
    if isinstance(error, UnavailableError) and error.__cause__:
        # A library's words hold the server's paths and hosts, so they are for the log alone.
        _log_once(message, minute=int(time.monotonic() // 60))
        message = f"{message.partition(':')[0]}; try again shortly"
    return _response(request, status, error.code, message, headers)


@lru_cache
def _log_once(message: str, minute: int) -> None:
    logger.warning("%s", message)


def _response(
    request: HTTPConnection, status: int, code: str, message: str, headers: Mapping[str, str] | None
) -> Response:
    # A message may quote input that holds half of a surrogate pair.
    text = message.encode(errors="backslashreplace").decode()
    if not is_browser(request):
        return JSONResponse({"error": {"code": code, "message": text}}, status, headers)
    is_reading = request.scope["method"] == "GET"
    if status == HTTPStatus.UNAUTHORIZED:
        wanted = f"{request.url.path}?{request.url.query}".rstrip("?") if is_reading else "/"
        return render(request, "login.html", status, headers, next=wanted)
    # Retry-After marks what will pass, such as an outage or a report that is not ready.
    retries = is_reading and "Retry-After" in (headers or {})
    title = code.replace("_", " ").capitalize()
    return render(
        request, "error.html", status, headers, title=title, message=text, retries=retries
    )


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(OpweldError)
    async def expected(request: Request, error: OpweldError) -> Response:
        return respond_to(request, error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        problems = (f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return respond_to(request, Refusal("invalid_request", "; ".join(problems)))

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        code = HTTPStatus(error.status_code).name.lower()
        return _response(request, error.status_code, code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, _: Exception) -> Response:
        bug = Refusal("internal_error", "the service met a bug; its log has more")
        return respond_to(request, bug)
