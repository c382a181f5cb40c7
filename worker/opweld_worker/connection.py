"""Connections to Redis that fail fast, with errors that a user can read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import NoPermissionError
from redis.retry import Retry

from opweld.errors import ConfigError
from opweld_worker.errors import StorageFullError, UnavailableError
from opweld_worker.settings import Settings

TIMEOUT_SECONDS = 3

_POSITIVE = ("socket_timeout", "socket_connect_timeout", "socket_read_size")
_PATHS = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
# redis-py passes any other option on as text, where it needs an object.
_OPTIONS = {
    *(*_POSITIVE, *_PATHS, "host", "port", "path", "db", "username", "password", "protocol"),
    *("socket_keepalive", "retry_on_timeout", "retry_on_error", "health_check_interval"),
    *("client_name", "lib_name", "lib_version", "ssl_cert_reqs", "ssl_check_hostname"),
    *("ssl_ca_data", "ssl_password", "ssl_min_version", "ssl_ciphers"),
    *("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
}
# These describe the code that reads the answers, and a URL may be shared with other programs.
_IGNORED = {
    *("decode_responses", "encoding", "encoding_errors", "legacy_responses"),
    *("max_connections", "timeout"),
}


def connection_options(settings: Settings) -> dict[str, Any]:
    """The arguments of a connection pool, from the URL. Refuses an option that cannot work."""
    if settings.redis_url is None:
        raise ConfigError("name the Redis to use, with --redis-url or OPWELD_REDIS_URL")
    try:
        given = parse_url(settings.redis_url.get_secret_value().strip())  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise ConfigError(f"invalid Redis URL: {error}") from None
    kind = given.pop("connection_class", redis.Connection)
    if not isinstance(kind, type):
        raise ConfigError("invalid Redis URL: the option 'connection_class' is not supported")
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    for name, value in options.items():
        if problem := _problem(kind, name, value):
            raise ConfigError(f"invalid Redis URL: the option {name!r} {problem}")
    defaults = {"db": 0, "socket_connect_timeout": TIMEOUT_SECONDS, "retry": Retry(NoBackoff(), 0)}
    return defaults | options | {"connection_class": kind}


def _problem(kind: type, name: str, value: Any) -> str | None:
    if name not in _OPTIONS:
        return "is not supported"
    if name in _POSITIVE and not 0 < value < 2**31:
        return "must be a positive number"
    if name in _PATHS and not Path(value).exists():
        return f"names {value!r}, which does not exist"
    if name == "client_name" and not re.fullmatch("[!-~]+", value):
        return "must be ASCII, with no spaces"
    try:
        kind(**{name: value})
    except TypeError:
        return "does not go with this URL's scheme"
    except (redis.RedisError, ValueError) as error:
        return f"is refused: {error}"
    return None


def connect(settings: Settings, timeout: float = TIMEOUT_SECONDS) -> redis.Redis:
    options: dict[str, Any] = {"socket_timeout": timeout} | connection_options(settings)
    return redis.Redis.from_pool(redis.ConnectionPool(**options))


@contextmanager
def redis_errors() -> Iterator[None]:
    try:
        yield
    except redis.OutOfMemoryError as error:
        raise StorageFullError("Redis is out of memory; delete old jobs, or raise it") from error
    except NoPermissionError as error:
        raise UnavailableError(f"Redis's ACL refuses opweld's user: {error}") from error
    except redis.RedisError as error:
        if "MISCONF" in str(error):
            raise StorageFullError("Redis cannot write to its disk, which may be full") from error
        raise UnavailableError(f"Redis is unavailable: {error}") from error
