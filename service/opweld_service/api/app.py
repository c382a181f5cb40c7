"""Puts the routes together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from opweld_service.api import downloads, jobs, metrics, status, submitting
from opweld_service.api.auth import PUBLIC_PATHS, STATIC, AuthMiddleware
from opweld_service.api.context import Context
from opweld_service.api.pages import jobs as job_pages
from opweld_service.api.pages import login, swagger
from opweld_service.api.problems import documented, handle_errors

_DESCRIPTION = """Upload a TensorFlow or ONNX model, poll its job, and download a faster model that
gives the same outputs. [Jobs and workers](/): a login there holds here too."""


def create_app(context: Context) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with context.cluster.upkeep():
            yield

    app: FastAPI = FastAPIOffline(
        title="opweld",
        version="1",
        description=_DESCRIPTION,
        openapi_tags=[{"name": "jobs"}, {"name": "service"}],
        docs_url=None,
        redoc_url=None,
        static_url=STATIC,
        lifespan=lifespan,
    )
    app.state.context = context
    app.include_router(status.probes)
    guarded = documented("unauthorized", "unavailable")
    for routes in (submitting, jobs, downloads, status, metrics, job_pages, login, swagger):
        app.include_router(routes.router, responses=guarded)
    handle_errors(app)
    app.add_middleware(AuthMiddleware, tokens=context.tokens)
    app.add_middleware(metrics.MetricsMiddleware)
    if context.settings.tokens:
        _declare_tokens(app.openapi())
    return app


def _declare_tokens(spec: dict[str, Any]) -> None:
    """Gives Swagger UI its Authorize button. The middleware does the checking."""
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path in spec["paths"].keys() - PUBLIC_PATHS:
        for operation in spec["paths"][path].values():
            operation["security"] = [{"token": []}]
