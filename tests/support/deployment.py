"""A service made of real processes, each with a folder of its own, on loopback."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import redis

from opweld_worker.cluster import Cluster
from opweld_worker.settings import Settings
from tests.support.shared import REPOSITORY

OPWELD = (sys.executable, "-m", "opweld_service")
# Generous, since it is only spent when a test fails.
PATIENCE = 180
_given_ports = set()


def eventually(probe, seconds=PATIENCE):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.05)
    return value


def documented(language, start=""):
    """A block of code from docs/deployment.md."""
    text = (REPOSITORY / "docs/deployment.md").read_text()
    return re.search(f"```{language}\n({re.escape(start)}.*?)```", text, re.DOTALL)[1]


def free_port():
    """Never the same one twice, since its user may not be listening yet."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        if port not in _given_ports:
            _given_ports.add(port)
            return port


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process(psutil.Popen):
    """A process whose output goes to a file."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(command, stdout=output, stderr=output, **options)

    def events(self):
        """Its JSON log lines. Anything else in the log fails the test."""
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def wait_for_event(self, start):
        def find():
            ended = self.poll() is not None
            event = next((e for e in self.events() if e["message"].startswith(start)), None)
            assert event or not ended, self.log.read_text()
            return event

        return eventually(find)

    def stop(self, number=signal.SIGKILL):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.send_signal(number)
        return self.wait(PATIENCE)


class Api(httpx.Client):
    def submit(self, model=b"model", config=None, *, filename="model.onnx", headers=None, **fields):
        if config is not None:
            fields["config"] = json.dumps(config)
        files = {"model": (filename, model)}
        return self.post("/v1/jobs", files=files, data=fields, headers=headers)

    def start(self, *arguments, **options):
        """Submits a job, and returns its id."""
        response = self.submit(*arguments, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, **parameters):
        return self.get(f"/v1/jobs/{job_id}", params=parameters).raise_for_status().json()

    def ended(self, job_id):
        job = self.job(job_id, wait=PATIENCE)
        assert job["finished_at"], self.get(job["links"]["log"]).text
        return job

    def reach(self, job_id, stage):
        def probe():
            job = self.job(job_id)
            assert not job["finished_at"], job
            return job["stage"] == stage and job

        return eventually(probe)


class Deployment(contextlib.ExitStack):
    """Keyword arguments are settings. Those given here hold for every process."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.folder = folder
        # Not in `folder`, whose path may be too long for a socket.
        self.socket = Path(self.enter_context(tempfile.TemporaryDirectory())) / "redis.sock"
        self.settings = {"redis_url": f"unix://{self.socket}", **settings}
        self.redis = self.enter_context(redis.Redis(unix_socket_path=str(self.socket)))
        # No compiler: these jobs need no kernels, and workers would each start to build them.
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("OPWELD_")},
            **{"CXX": "no-such-compiler", "OPWELD_CROSS_COMPILE": "0"},
            **{"OPWELD_CACHE_DIR": str(folder / "cache"), "AWS_EC2_METADATA_DISABLED": "true"},
        }

    def spawn(self, name, command, options=None, **settings):
        home = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.folder))
        settings = {"data_dir": home / "data", **self.settings, **settings}
        environment = self.environment | {
            f"OPWELD_{key.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
            for key, value in settings.items()
        }
        process = Process(command, home / "log", env=environment, **options or {})
        self.callback(process.stop)
        return process

    def start_redis(self, *options):
        command = [shutil.which("redis-server"), "--port", "0", "--unixsocket", self.socket]
        command += ["--dir", self.folder, "--appendonly", "yes", "--save", "", *options]
        # SIGXFSZ stays ignored, so that a limit on file size acts like a full disk.
        process = self.spawn("redis", command, {"restore_signals": False})

        def answers():
            with contextlib.suppress(redis.ConnectionError):
                return self.redis.ping()

        eventually(answers)
        return process

    def start_api(self, command=(*OPWELD, "api"), token=None, **settings):
        """A client, with the server as its `process`."""
        process = self.spawn("api", command, **{"port": 0, **settings})
        api = self.client(process.wait_for_event("listening")["url"], token)
        api.process = process
        api.get("/healthz").raise_for_status()
        return api

    def client(self, url, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        client = Api(base_url=url, headers=headers, timeout=2 * PATIENCE, trust_env=False)
        self.callback(client.close)
        return client

    def start_worker(self, command=(*OPWELD, "worker"), **settings):
        return self.spawn("worker", command, **settings)

    def cluster(self, **settings):
        """The shared state, as this process sees it."""
        return Cluster(Settings(**{"data_dir": self.folder, **self.settings, **settings}))

    def stored_folders(self):
        return self.redis.keys("opweld:files:*")


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def begin_upload(api, size, headers=""):
    """A connection that has promised a form of `size` bytes, and has sent only its start."""
    connection = socket.create_connection((api.base_url.host, api.base_url.port), PATIENCE)
    connection.sendall(
        f"POST /v1/jobs HTTP/1.1\r\nHost: test\r\nContent-Length: {size}\r\n{headers}"
        "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="model"; filename="m"\r\n\r\n'.encode()
    )
    return connection
