"""Keeps the token in a cookie, which serves the pages, plain links and Swagger UI."""

import re
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from opweld_service.api.auth import COOKIE
from opweld_service.api.context import context_of
from opweld_service.api.forms import limited_body
from opweld_service.api.rendering import render

router = APIRouter(include_in_schema=False)

_MAX_FORM_BYTES = 8192
# Browsers take `//host` and `/\host` for another site.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/login")
async def home() -> Response:
    return RedirectResponse("/", 303)


@router.post("/login")
async def log_in(request: Request) -> Response:
    body = b"".join([chunk async for chunk in limited_body(request, _MAX_FORM_BYTES)])
    form = dict(parse_qsl(body.decode(errors="replace")))
    token = form.get("token", "").strip()
    wanted = form["next"] if _OWN_PATH.fullmatch(form.get("next", "")) else "/"
    context = context_of(request)
    if not context.settings.tokens or context.tokens.owner_of(token) is None:
        return render(request, "login.html", 401, refused=True, next=wanted)
    response = RedirectResponse(wanted, 303)
    # A proxy may not say that it speaks TLS, but the browser does.
    secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(COOKIE, token, httponly=True, samesite="lax", secure=secure)
    return response


@router.post("/logout")
async def log_out() -> Response:
    response = RedirectResponse("/", 303)
    response.delete_cookie(COOKIE)
    return response
