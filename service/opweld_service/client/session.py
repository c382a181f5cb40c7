"""What the client's commands share: progress on stderr, one outcome on stdout, an exit code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import typer
from rich import progress as bars

from opweld.cli import terminal
from opweld.cli.terminal import cleanup_on_sigterm, say, say_error
from opweld.cli.verify import show
from opweld.errors import OpweldError, OutputError, VerificationError
from opweld.replay.schema import Replay
from opweld.report import Report, text
from opweld_service.client.api import Client
from opweld_service.client.errors import JobFailedError, UnreachableError, WaitTimeoutError
from opweld_service.client.summary import markdown_summary
from opweld_service.client.transfers import Progress
from opweld_service.schemas import Job


class MissedSpeedupError(OpweldError):
    code = "missed_speedup"


# Any other error gives 1, and a mistake on the command line 2.
_EXIT_CODES = {
    JobFailedError: 3,
    VerificationError: 3,
    MissedSpeedupError: 4,
    UnreachableError: 5,
    WaitTimeoutError: 6,
}


@dataclass
class Session:
    """One command's run. It remembers the job, so that even a failure can tell of it."""

    as_json: bool
    markdown: Path | None = None
    min_speedup: float | None = None
    job: Job | None = None
    report: Report | None = None
    replay: Replay | None = None
    out: Path | None = None
    _last_step: str = field(default="", init=False)

    @contextmanager
    def connect(self, url: str, token: str | None, retry_seconds: float | None) -> Iterator[Client]:
        try:
            with cleanup_on_sigterm(), Client(url, token, retry_seconds) as client:
                yield client
            self._write_markdown()
        except OpweldError as error:
            with suppress(OutputError):
                self._write_markdown()
            self._conclude(error)
            raise typer.Exit(_EXIT_CODES.get(type(error), 1)) from None
        except (KeyboardInterrupt, SystemExit):
            if self.job and not self.job.is_final:
                say(f"The job goes on. To stop it: opweld cancel {self.job.id}", stderr=True)
            raise
        self._conclude(None)

    def follow(self, job: Job) -> None:
        self.job = job
        if not job.is_final and (step := _headline(job)) != self._last_step:
            self._last_step = step
            say(step, "dim", stderr=True)

    def _conclude(self, error: OpweldError | None) -> None:
        if self.as_json:
            outcome = self.job.model_dump(mode="json") if self.job else {}
            if error and not outcome.get("error"):
                outcome["error"] = {"code": error.code, "message": str(error)}
            typer.echo(json.dumps(outcome, indent=2))
        elif self.job and not self._markdown_to_stdout:
            self._print_job(self.job)
        if error:
            say_error(error)

    def _print_job(self, job: Job) -> None:
        say(_headline(job), "bold")
        if self.report:
            is_equal = self.report.verification.status == "equal"
            say(text.verdict(self.report), "green" if is_equal else "yellow")
            benchmark = self.report.benchmark
            for label, timing in text.labelled_timings(benchmark) if benchmark else ():
                before, after = map(
                    text.duration, (timing.original.p50_us, timing.optimized.p50_us)
                )
                say(f"Speed-up at {label}: {text.speedup(timing)} ({before} to {after})")
            if benchmark:
                say(text.conditions(benchmark), "dim")
            for note in self.report.notes:
                say(f"Note: {note}")
            for warning in self.report.warnings:
                say(f"Warning: {warning}", "yellow")
        elif self.replay:
            show(self.replay)
        elif job.summary:
            say(job.summary.text)
        if self.out:
            say(f"Result: {self.out}")

    @property
    def _markdown_to_stdout(self) -> bool:
        return self.markdown == Path("-")

    def _write_markdown(self) -> None:
        if self.markdown is None or self.job is None:
            return
        summary = markdown_summary(self.job, self.report, self.min_speedup)
        if self._markdown_to_stdout:
            typer.echo(summary, nl=False, err=self.as_json)
            return
        try:
            self.markdown.parent.mkdir(parents=True, exist_ok=True)
            self.markdown.write_text(summary, "utf-8")
        except OSError as error:
            raise OutputError(f"cannot write {self.markdown}: {error.strerror}") from None


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Appears with the first byte. In a log, it leaves one line."""
    columns = (title, bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn())
    with terminal.progress_bar(*columns) as update:
        yield lambda done, total: update(completed=done, total=total)


def _headline(job: Job) -> str:
    detail = f"waiting for {job.waiting_for}" if job.waiting_for else job.stage
    return f"Job {job.id}: {job.state}" + (f" ({detail})" if detail and not job.result else "")
