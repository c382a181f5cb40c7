"""The commands that run the service."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from opweld_worker.settings import Settings

app = typer.Typer()
_PANEL = "Run the service"
# Another application's. Celery would let them override what we configure.
_CELERY_SETTINGS = ("CELERY_", "KOMBU_", "DJANGO_SETTINGS_MODULE", "FORKED_BY_MULTIPROCESSING")

Host = Annotated[
    str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
]
Port = Annotated[int | None, typer.Option(help="0 picks a free one.", show_default="8000")]
DataDir = Annotated[
    Path | None, typer.Option(help="Where to keep files.", show_default="~/.local/share/opweld")
]
RedisUrl = Annotated[str | None, typer.Option(help="A redis://, rediss:// or unix:// URL.")]
AllowAnonymous = Annotated[
    bool | None,
    typer.Option("--allow-anonymous", help="Listen beyond loopback with no OPWELD_TOKENS."),
]


@app.command(rich_help_panel=_PANEL)
def serve(
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    redis_url: RedisUrl = None,
    allow_anonymous: AllowAnonymous = None,
) -> None:
    """Run the API and one worker, with a private Redis unless one is named."""
    settings = _prepare(
        host=host,
        port=port,
        data_dir=data_dir,
        redis_url=redis_url,
        allow_anonymous=allow_anonymous,
    )
    from opweld_service.serve import serve

    serve(settings)


@app.command(rich_help_panel=_PANEL)
def api(
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    redis_url: RedisUrl = None,
    allow_anonymous: AllowAnonymous = None,
) -> None:
    """Run the API alone."""
    settings = _prepare(
        host=host,
        port=port,
        data_dir=data_dir,
        redis_url=redis_url,
        allow_anonymous=allow_anonymous,
    )
    from opweld_service.api.server import listen, serve_api

    with listen(settings) as listener:
        serve_api(settings, listener)


@app.command(rich_help_panel=_PANEL)
def worker(data_dir: DataDir = None, redis_url: RedisUrl = None) -> None:
    """Run one worker, which takes one job at a time."""
    settings = _prepare(data_dir=data_dir, redis_url=redis_url)
    from opweld_worker.worker import Worker

    raise typer.Exit(Worker(settings).run())


def _prepare(**flags: Any) -> "Settings":
    """Comes before Celery is imported, which already reads the environment."""
    from opweld_worker.errors import StartupError
    from opweld_worker.logs import configure_logging
    from opweld_worker.settings import load_settings

    for name in [name for name in os.environ if name.startswith(_CELERY_SETTINGS)]:
        del os.environ[name]
    settings = load_settings(**flags)
    try:
        settings.data_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"cannot use {settings.data_dir} for data: {error.strerror}") from None
    configure_logging(settings.log_level)
    return settings
