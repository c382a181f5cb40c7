"""Swagger UI, on a page of our own so that it can take a plugin."""

from fastapi import APIRouter, Request, Response

from opweld_service.api.auth import STATIC
from opweld_service.api.rendering import render

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def swagger_ui(request: Request) -> Response:
    return render(request, "swagger.html", static=STATIC)
