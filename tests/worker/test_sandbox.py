import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from opweld_worker import sandbox

needs_landlock = pytest.mark.skipif(not sandbox.available(), reason="the kernel has no Landlock")

CHILD = """
import json, os, socket, subprocess, sys
from pathlib import Path
from opweld_worker import sandbox
{before}
results = {{"report": sandbox.confine(Path({job!r}))}}
for name, attempt in {attempts!r}.items():
    try:
        exec(attempt)
        results[name] = "allowed"
    except (PermissionError, subprocess.CalledProcessError):
        results[name] = "denied"
print(json.dumps(results))
"""


@pytest.fixture
def confined(tmp_path, monkeypatch):
    """Tries pieces of Python in a confined child, beside a secret and a kernel cache."""
    job = tmp_path / "job"
    job.mkdir()
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "cache/kernels/built").mkdir(parents=True)
    (tmp_path / "cache/kernels/built/lib.so").write_text("kernel")
    monkeypatch.setenv("OPWELD_CACHE_DIR", str(tmp_path / "cache"))

    def attempt(before="", **attempts):
        script = CHILD.format(job=str(job), attempts=attempts, before=before)
        command = [sys.executable, "-c", script]
        env = sandbox.environment(job)
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        results = json.loads(done.stdout)
        return results.pop("report"), results

    return attempt


@needs_landlock
def test_a_job_can_do_its_work(confined):
    cached = "from opweld.kernels.toolchain import cached;"
    report, results = confined(
        write="os.makedirs('job/a/b'); Path('job/a/b/c').write_text('x')",
        move="os.rename('job/a/b', 'job/b')",
        temporary="import tempfile; tempfile.TemporaryFile()",
        cached_kernel=f"{cached} assert cached('built/lib.so', None).read_text() == 'kernel'",
        new_kernel=f"{cached} cached('built/new.so', Path.touch)",
        python="subprocess.run([sys.executable, '-Pc', 'import numpy, opweld'], check=True)",
        own_facts="subprocess.run(['grep', '-q', 'grep', '/proc/self/cmdline'], check=True)",
        pipes="socket.socketpair()",
    )
    assert set(results.values()) == {"allowed"}, results
    assert "NOT" not in report


@needs_landlock
def test_a_job_reaches_nothing_else(confined, tmp_path):
    _, results = confined(
        read="open('secret')",
        list="os.listdir('.')",
        write="open('planted', 'w')",
        remove="os.remove('secret')",
        through_link="os.symlink('../secret', 'job/link'); open('job/link')",
        through_child="subprocess.run(['cat', 'secret'], check=True)",
        shared_kernel="open('cache/kernels/built/lib.so', 'a')",
        worker_environment=f"open('/proc/{os.getpid()}/environ')",
        worker_memory=f"open('/proc/{os.getpid()}/mem')",
        worker_folder=f"open('/proc/{os.getpid()}/root{tmp_path}/secret')",
        child_environment=f"subprocess.run(['cat', '/proc/{os.getpid()}/environ'], check=True)",
    )
    assert set(results.values()) == {"denied"}, results
    assert (tmp_path / "secret").exists()


@pytest.mark.parametrize("landlock", [True, False])
def test_no_network_with_or_without_landlock(confined, tmp_path, monkeypatch, landlock):
    monkeypatch.chdir(tmp_path)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server("redis.sock", family=socket.AF_UNIX),
    ):
        udp.bind(("127.0.0.1", 0))
        report, results = confined(
            before="" if landlock else "sandbox.available = lambda: False",
            tcp=f"socket.socket().connect({tcp.getsockname()})",
            udp=f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            unix="socket.socket(socket.AF_UNIX).connect('redis.sock')",
        )
    assert set(results.values()) == {"denied"}, results
    assert ("Landlock is unavailable" in report) != (landlock and sandbox.available())


def test_secrets_stay_with_the_worker(tmp_path, monkeypatch):
    for name in ("OPWELD_REDIS_URL", "OPWELD_TOKENS", "AWS_SECRET_ACCESS_KEY", "TF_TOKEN_app"):
        monkeypatch.setenv(name, "hunter2")
    assert "hunter2" not in sandbox.environment(tmp_path).values()


@needs_landlock
def test_a_job_can_compile(confined):
    build = """
        from opweld.kernels.toolchain import platform, run_compiler
        Path('job/k.cc').write_text('#include <cstdint>\\nint32_t k;')
        run_compiler(platform.machine(), ['-shared', 'job/k.cc', '-o', 'job/k.so'])
        import ctypes; ctypes.CDLL('job/k.so')
    """
    assert confined(build=textwrap.dedent(build))[1] == {"build": "allowed"}
