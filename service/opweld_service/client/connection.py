"""HTTP that outlasts a restart of the service."""

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from opweld.errors import ConfigError
from opweld_service.client.errors import ServiceError, UnreachableError
from opweld_service.schemas import ErrorResponse

T = TypeVar("T")
Resource = TypeVar("Resource", bound=BaseModel)

_PASSING_STATUSES = (408, 429, 502, 503, 504)
# A service that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS, _RETRY_SECONDS = 10, 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5


class _BusyError(Exception):
    def __init__(self, cause: ServiceError, pause: float) -> None:
        super().__init__(str(cause))
        self.pause = pause


class Connection:
    def __init__(self, url: str, token: str | None, retry_seconds: float | None) -> None:
        base = _parse_url(url)
        headers = {"Authorization": f"Bearer {header_text(token, 'token')}"} if token else {}
        headers["User-Agent"] = "opweld"
        self.http = httpx.Client(
            base_url=base, headers=headers, timeout=httpx.Timeout(30, connect=5)
        )
        self._shown_url = str(base.copy_with(username=None, password=None))
        self._retry_seconds = retry_seconds
        self._has_answered = False

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Only for requests that are safe to repeat."""
        return self.persist(lambda: self.accept(self.http.request(method, path, **options)))

    def persist(self, attempt: Callable[[], T]) -> T:
        """Repeats `attempt`, with back-off, while it fails for a reason that may pass."""
        failing_since, pause = None, _FIRST_PAUSE
        while True:
            try:
                return attempt()
            except (httpx.TransportError, _BusyError) as error:
                failing_since = failing_since or time.monotonic()
                left = failing_since + self._patience() - time.monotonic()
                if left <= 0:
                    cause = str(error) or type(error).__name__
                    raise UnreachableError(f"cannot reach {self._shown_url}: {cause}") from None
                asked = error.pause if isinstance(error, _BusyError) else 0
                time.sleep(min(left, max(asked, pause * random.uniform(0.5, 1))))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def accept(self, response: httpx.Response) -> httpx.Response:
        self._has_answered = True
        if response.is_success:
            return response
        refusal = _refusal(response)
        if response.status_code in _PASSING_STATUSES:
            raise _BusyError(refusal, retry_after(response))
        raise refusal

    def _patience(self) -> float:
        if self._retry_seconds is not None:
            return self._retry_seconds
        return _RETRY_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS


def parse(schema: type[Resource], response: httpx.Response) -> Resource:
    try:
        return schema.model_validate_json(response.content)
    except ValidationError:
        path = response.url.path
        raise ServiceError(f"the answer to {path} is not opweld's; check the URL") from None


def retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else 0


def header_text(value: str, what: str) -> str:
    value = value.strip()
    if not (value and value.isascii() and value.isprintable()):
        raise ConfigError(f"the {what} must be one line of ASCII text")
    return value


def _refusal(response: httpx.Response) -> ServiceError:
    status = response.status_code
    try:
        problem = ErrorResponse.model_validate_json(response.read()).error
    except ValidationError:
        moved = f" to {response.headers['Location']}" if response.has_redirect_location else ""
        said = f"{response.url.path} answered {status} {response.reason_phrase}{moved}"
        return ServiceError(said, status=status)
    return ServiceError(problem.message, problem.code, status)


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL as error:
        raise ConfigError(f"the service's URL is invalid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise ConfigError("the service's URL must start with http:// or https:// and a host")
    return parsed
