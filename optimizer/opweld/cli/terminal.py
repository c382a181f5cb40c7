"""Prints text that may come from a user's model, so never as markup or as escape codes."""

import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opweld.errors import LimitError, OpweldError


def plain(text: object, style: str = "") -> Text:
    shown = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return Text("".join(shown).encode(encoding, "backslashreplace").decode(encoding), style)


def say(text: object = "", style: str = "", stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    grid = Table(box=None, header_style="bold", padding=(0, 0, 0, 2))
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*map(plain, row))
    Console().print(grid)


@contextmanager
def progress_bar(*columns: str | bars.ProgressColumn) -> Iterator[Callable[..., None]]:
    """Gives what updates it, with Rich's keywords. It appears then, and leaves a log one line."""
    bar = bars.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task("")

    def update(**fields: Any) -> None:
        bar.update(task, **fields)
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def say_error(error: OpweldError) -> None:
    for line in f"Error: {error}".splitlines():
        say(line, "red", stderr=True)


@contextmanager
def cleanup_on_sigterm() -> Iterator[None]:
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def time_limit(seconds: int) -> Iterator[None]:
    """Zero is no limit."""

    def expire(number: int, frame: object) -> None:
        raise LimitError(f"the job reached its time limit of {seconds} s (--time-limit)")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def command() -> Iterator[None]:
    """Quiets TensorFlow, cleans up on SIGTERM, and turns an expected failure into exit code 1."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with cleanup_on_sigterm():
            yield
    except OpweldError as error:
        say_error(error)
        raise typer.Exit(1) from None
