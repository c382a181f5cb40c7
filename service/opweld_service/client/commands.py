"""`opweld submit`, `status`, `download` and `cancel`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from opweld.cli import options
from opweld.config import check_budget, validate_config
from opweld.errors import ConfigError, VerificationError
from opweld.pipeline import output
from opweld_service.client.api import DEFAULT_URL, Client
from opweld_service.client.errors import JobFailedError
from opweld_service.client.session import MissedSpeedupError, Session, progress_bar
from opweld_service.client.summary import shortfall

app = typer.Typer()

_EXIT_CODES = (
    "Exit codes: 0 done, 1 refused, 2 usage, 3 the job failed, was cancelled or found that "
    "outputs differ, "
    "4 the speed-up was missed, 5 the service is unreachable, 6 --timeout passed."
)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The job's id.")]
Url = Annotated[str, typer.Option(envvar="OPWELD_URL", help="The service.")]
Token = Annotated[
    str | None,
    typer.Option(envvar="OPWELD_TOKEN", help="A bearer token. The variable keeps it out of `ps`."),
]
RetrySeconds = Annotated[
    float | None,
    typer.Option(min=0, help="How long the service may be down: 120, or 10 if it never answered."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the job as JSON.")]
Markdown = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a Markdown summary; - for stdout.")
]
MinSpeedup = Annotated[
    float | None, typer.Option(min=0, help="Exit with 4 if any batch size gains less than this.")
]
Timeout = Annotated[float | None, typer.Option(min=0, help="Seconds to wait for the job to end.")]
Force = Annotated[bool, typer.Option("--force", help="Replace a folder in use.")]


@app.command(epilog=_EXIT_CODES)
def submit(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help=options.MODEL_HELP)],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The folder to unpack the result into.")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
    min_speedup: MinSpeedup = None,
    requests: Annotated[
        Path | None, typer.Option(help=f"{options.REQUESTS_HELP} To verify and time with.")
    ] = None,
    config: options.ConfigFile = None,
    target: options.TargetName = None,
    outputs: options.OutputNames = None,
    passes: options.PassNames = None,
    recipe: options.Recipes = None,
    benchmark: Annotated[bool | None, typer.Option(help="Time the result.")] = None,
    shared_inputs: options.SharedInputs = None,
    clients: Annotated[
        int | None, typer.Option(help="Time with this many callers at once.")
    ] = None,
    verify: Annotated[
        Path | None,
        typer.Option(metavar="RESULT", help="Do not optimize: replay --requests through this too."),
    ] = None,
    label_column: Annotated[
        str | None, typer.Option(help="With --verify, the labels for AUC and log loss.")
    ] = None,
    tables: options.Tables = None,
    max_error: options.MaxError = None,
    arch: Annotated[str | None, typer.Option(help="Run on aarch64, x86_64 or any worker.")] = None,
    label: Annotated[str | None, typer.Option(help="Text to find the job by.")] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(help="The same key and content give the same job.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Or print the job's id, and leave.")] = True,
    timeout: Timeout = None,
    retry_seconds: RetrySeconds = None,
    force: Force = False,
    as_json: AsJson = False,
    markdown: Markdown = None,
) -> None:
    """Upload a model to a service, wait for the job, and download the result."""
    if not wait and (out or min_speedup is not None):
        raise typer.BadParameter("-o and --min-speedup need the job to end; drop --no-wait")
    optimizing = config or target or outputs or passes or recipe or clients or benchmark is not None
    if (verify and (optimizing or not requests)) or (label_column and not verify):
        raise typer.BadParameter("--verify takes --requests and --label-column, and no config")
    session = Session(as_json, markdown, min_speedup)
    with session.connect(url, token, retry_seconds) as client:
        settings = options.build_config(
            config, target, passes, outputs, benchmark, clients, shared_inputs, tables, max_error
        )
        check_budget(settings, requests is not None)
        if arch:
            settings = validate_config(settings.model_dump() | {"arch": arch})
        if min_speedup is not None and not settings.benchmark:
            raise ConfigError("--min-speedup needs the benchmark, which is turned off")
        if out:
            inputs = [model, config, requests, verify, *(recipe or ())]
            output.protect_inputs(out, filter(None, inputs))
            _check_writable(out, force)
        with progress_bar("Uploading") as progress:
            start = partial(client.submit, model, settings, requests=requests, recipes=recipe or ())
            if verify and requests:
                start = partial(
                    client.verify, model, verify, requests, label_column=label_column, arch=arch
                )
            job = start(label=label, idempotency_key=idempotency_key, progress=progress)
        session.follow(job)
        if wait:
            _collect(session, client, job.id, timeout, out, force)
        elif not as_json:
            typer.echo(job.id)
            session.job = None


@app.command(epilog=_EXIT_CODES)
def status(
    job_id: JobId,
    url: Url = DEFAULT_URL,
    token: Token = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the job to end.")] = False,
    timeout: Timeout = None,
    retry_seconds: RetrySeconds = None,
    as_json: AsJson = False,
    markdown: Markdown = None,
) -> None:
    """Show a job."""
    session = Session(as_json, markdown)
    with session.connect(url, token, retry_seconds) as client:
        session.job = client.status(job_id)
        if wait or session.job.is_final:
            _collect(session, client, job_id, timeout)


@app.command(epilog=_EXIT_CODES)
def download(
    job_id: JobId,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to unpack the result into.")],
    url: Url = DEFAULT_URL,
    token: Token = None,
    min_speedup: MinSpeedup = None,
    timeout: Timeout = None,
    retry_seconds: RetrySeconds = None,
    force: Force = False,
    as_json: AsJson = False,
    markdown: Markdown = None,
) -> None:
    """Wait for a job, then download, check and unpack its result."""
    session = Session(as_json, markdown, min_speedup)
    with session.connect(url, token, retry_seconds) as client:
        _check_writable(out, force)
        _collect(session, client, job_id, timeout, out, force)


@app.command()
def cancel(
    job_id: JobId,
    url: Url = DEFAULT_URL,
    token: Token = None,
    retry_seconds: RetrySeconds = None,
    as_json: AsJson = False,
) -> None:
    """Cancel a queued or running job."""
    session = Session(as_json)
    with session.connect(url, token, retry_seconds) as client:
        session.job = client.cancel(job_id)


def _check_writable(out: Path, force: bool) -> None:
    """Fails now, and not after the upload and the wait."""
    with output.workspace(out, force):
        pass


def _collect(
    session: Session,
    client: Client,
    job_id: str,
    timeout: float | None,
    out: Path | None = None,
    force: bool = False,
) -> None:
    job = client.wait(job_id, timeout, session.follow)
    if job.state != "succeeded":
        raise JobFailedError(job)
    if job.kind == "optimize":
        session.report = client.report(job_id)
    elif job.kind == "verify":
        session.replay = client.replay(job_id)
    if out:
        with progress_bar("Downloading") as progress:
            client.download(job_id, out, force=force, progress=progress)
        session.out = out
    if session.replay and not session.replay.passed:
        raise VerificationError(session.replay.verdict)
    if session.min_speedup is not None and (missed := shortfall(job, session.min_speedup)):
        raise MissedSpeedupError(missed)
