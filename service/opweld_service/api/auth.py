"""Decides who is asking, before any of the body is read."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from opweld_service.api.problems import Refusal, respond_to

COOKIE = "opweld_token"
STATIC = "/static"
PUBLIC_PATHS = frozenset(
    {"/", "/login", "/logout", "/healthz", "/readyz", "/docs", "/openapi.json"}
)
_ANONYMOUS = "anonymous"
_READING = ("GET", "HEAD")


class Tokens:
    def __init__(self, tokens: Sequence[str]) -> None:
        self._owners = frozenset(map(_owner, tokens))

    def owner_of(self, token: str) -> str | None:
        """Compares hashes, so the time that it takes gives nothing away."""
        if not self._owners:
            return _ANONYMOUS
        owner = _owner(token)
        return owner if owner in self._owners else None


def _owner(token: str) -> str:
    return hashlib.sha256(token.strip().encode()).hexdigest()


def owner(connection: HTTPConnection) -> str:
    return str(connection.scope["owner"])


class AuthMiddleware:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._check(request := HTTPConnection(scope))):
            await respond_to(request, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, request: HTTPConnection) -> Refusal | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        has_header = scheme.lower() == "bearer"
        may_use_cookie = True
        if request.scope["method"] not in _READING:
            sender = _sender(request, has_header)
            # Any web page can make its visitor's browser post a form, even to loopback.
            if sender == "other site":
                return Refusal("forbidden", "a page of another site may not change anything here")
            may_use_cookie = sender == "this site"
        if not has_header:
            token = request.cookies.get(COOKIE, "") if may_use_cookie else ""

        request.scope["owner"] = self._tokens.owner_of(token)
        path = request.scope["path"]
        if request.scope["owner"] or path in PUBLIC_PATHS or path.startswith(f"{STATIC}/"):
            return None
        problem = "the token is not known here" if token else "this service needs a token"
        return Refusal(
            "unauthorized",
            f"{problem}; send `Authorization: Bearer TOKEN`. "
            "In Swagger UI, press Authorize, or log in at /",
        )


def _sender(request: HTTPConnection, has_header: bool) -> Literal["this site", "other site"] | None:
    """Whose page sent the request, if a browser says so."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        return "this site" if site in ("same-origin", "none") else "other site"
    # Over plain HTTP there is only Origin. No other site's page can add an Authorization header.
    if "origin" not in headers or has_header:
        return None
    ours = headers.get("host"), headers.get("x-forwarded-host")
    return (
        "this site" if headers["origin"].partition("://")[2] in filter(None, ours) else "other site"
    )
