"""A real S3 server on loopback: SeaweedFS, whose `weed` must be on PATH."""

import contextlib
import json
import shutil

import fsspec
import pytest

from tests.support.deployment import eventually, free_port

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS is not installed")

_KEY, _SECRET = "test-key", "test-secret"
# A key with only the rights that a bucket's policy gives it.
GUEST = "guest"


def start_s3(deployment):
    """Returns the server, and the settings of a store in it."""
    folder = deployment.folder / "s3"
    folder.mkdir()
    credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    guest = {"name": GUEST, "credentials": [{"accessKey": GUEST, "secretKey": _SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, guest]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=16", "-master.raftHashicorp"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    command += [f"-{part}.localSocket={deployment.socket}.{part}" for part in ("filer", "s3")]
    server = deployment.spawn("s3", command, {"cwd": folder})

    options = {
        "key": _KEY,
        "secret": _SECRET,
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "client_kwargs": {"region_name": "us-east-1"},
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    files = fsspec.filesystem("s3", **options)

    def accepts_files():
        assert server.poll() is None, server.log.read_text()
        with contextlib.suppress(Exception):
            files.makedirs("models", exist_ok=True)
            files.pipe_file("models/probe", b"x" * 2**20)
            return True

    eventually(accepts_files)
    return server, {"store": "s3://models/opweld", "store_options": options}
