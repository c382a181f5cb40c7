"""Listens, and serves the API until SIGTERM or SIGINT."""

import ipaddress
import logging
import signal
import socket
import tempfile
from contextlib import suppress
from types import FrameType

import uvicorn

from opweld_service.api.app import create_app
from opweld_service.api.context import Context
from opweld_worker.errors import StartupError
from opweld_worker.settings import Settings

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3
# Longer than clients and proxies keep an idle connection, so that they close it, not we.
_KEEP_ALIVE_SECONDS = 75


def listen(settings: Settings) -> socket.socket:
    """Binds the port, unless that would open the service to a network with no token."""
    try:
        family, _, _, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (is_loopback or settings.tokens or settings.allow_anonymous):
            raise StartupError(
                f"anyone who can reach {settings.host} could run models here: set OPWELD_TOKENS, "
                "or pass --allow-anonymous"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise StartupError(f"cannot listen on {where}: {error.strerror}") from None


def serve_api(settings: Settings, listener: socket.socket) -> None:
    context = Context(settings)
    context.spool.mkdir(exist_ok=True)
    # An upload has a name there only for an instant, on some file systems, and never needs it.
    for leftover in context.spool.iterdir():
        with suppress(OSError):
            leftover.unlink()
    # Starlette spools uploads here. /tmp is often small, or is memory.
    tempfile.tempdir = str(context.spool.absolute())
    server = _Server(context)
    # Uvicorn raises the signal again once it is done, which would skip our callers' clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)

    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("listening on %s", url, extra={"url": url})
    server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, context: Context) -> None:
        config = uvicorn.Config(
            create_app(context),
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._context = context

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._context.stopping = True
        super().handle_exit(sig, frame)
