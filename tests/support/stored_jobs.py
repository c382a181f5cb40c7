"""Jobs put straight into a real Redis, for tests that need no model to run."""

import platform
import secrets

from opweld_worker.records import JobSpec, Outcome, Summary, Upload
from opweld_worker.results import REPORT_HTML, REPORT_JSON, RESULT

ABSENT_ARCH = "aarch64" if platform.machine() == "x86_64" else "x86_64"


def write(cluster, folder, name, data):
    writer = cluster.artifacts.writer(folder, name)
    writer.write(data)
    return writer.finish()


def queue_job(cluster, owner="anonymous", key=None, **spec):
    job_id = secrets.token_hex(12)
    with cluster.artifacts.new_folder(job_id) as folder:
        upload = Upload(field="model", filename="m", artifact=write(cluster, folder, "m", b"model"))
        spec = JobSpec(owner=owner, uploads=[upload], **spec)
        return cluster.jobs.create(job_id, spec, folder, key)


def succeed(cluster, job_id, token, result=b"result", summary=None):
    contents = {RESULT: result, REPORT_JSON: b'{"version": 1}', REPORT_HTML: b"<h1>Report</h1>"}
    with cluster.artifacts.new_folder(job_id) as folder:
        files = {name: write(cluster, folder, name, data) for name, data in contents.items()}
        outcome = Outcome(summary=summary or Summary(text="done"), files=files)
        return cluster.jobs.finish(job_id, token, outcome, folder)


def complete_next(cluster, result=b"result", arch="any", summary=None):
    """Does a worker's part for the oldest queued job, and returns its id."""
    job = cluster.jobs.claim(arch, "worker", "token")
    assert succeed(cluster, job.id, "token", result, summary)
    return job.id
