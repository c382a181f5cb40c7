"""A certificate for loopback, and nginx set up as docs/deployment.md says."""

import re
import shutil
import socket
import subprocess

import pytest

from tests.support.deployment import documented, eventually, free_port

needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")


def new_certificate(folder):
    key, certificate = folder / "opweld.key", folder / "opweld.pem"
    openssl = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=test"]
    openssl += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(openssl, check=True, capture_output=True)
    return key, certificate


def start_proxy(deployment, api):
    """Returns its URL."""
    port = free_port()
    folder = deployment.folder / f"nginx-{port}"
    folder.mkdir()
    new_certificate(folder)
    server = documented("nginx").replace("/etc/ssl", str(folder))
    server = re.sub(r"listen 443", f"listen 127.0.0.1:{port}", server)
    server = server.replace(":8000", f":{api.base_url.port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}"
        f"http {{ access_log off; {scratch} {server} }}"
    )
    proxy = deployment.spawn("nginx", ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"])

    def listens():
        assert proxy.poll() is None, proxy.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listens)
    return f"https://127.0.0.1:{port}"
