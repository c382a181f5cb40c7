"""Pages escape all that they show, and load nothing: their style and script are inline."""

import secrets
from collections.abc import Mapping
from typing import Any

import jinja2
from fastapi.responses import HTMLResponse
from starlette.requests import HTTPConnection

from opweld_worker.stores import readable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader(name) for name in (__package__, "opweld_worker", "opweld.report")]
    ),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["size"] = readable
_POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def is_browser(request: HTTPConnection) -> bool:
    """Whether a person will read the answer. Java's default `Accept` asks for HTML too."""
    is_java = request.headers.get("user-agent", "").startswith("Java/")
    return "text/html" in request.headers.get("accept", "") and not is_java


def render(
    request: HTTPConnection,
    template: str,
    status: int = 200,
    headers: Mapping[str, str] | None = None,
    **values: Any,
) -> HTMLResponse:
    nonce = secrets.token_hex(16)
    is_logged_in = request.scope.get("owner") and request.app.state.context.settings.tokens
    page = _TEMPLATES.get_template(template).render(values, nonce=nonce, is_logged_in=is_logged_in)
    policy = f"{_POLICY}; script-src 'nonce-{nonce}'"
    own = {"Content-Security-Policy": policy, "Cache-Control": "no-store"}
    return HTMLResponse(page, status, {**(headers or {}), **own})
