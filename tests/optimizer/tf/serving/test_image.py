"""The Dockerfile's check, against a stand-in that answers as Serving's REST API should."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.support.graphs import export, placeholder, strings

_SERVER = """#!{python}
import http.server, pathlib, sys
here = pathlib.Path(__file__).parent
(here / "flags").write_text(" ".join(sys.argv[1:]))
if not (here / "answer").exists():
    sys.exit("Op type not registered 'OpweldSoftmax'")

class Handler(http.server.BaseHTTPRequestHandler):
    def reply(self, body):
        self.send_response(400 if b"error" in body else 200)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply(b'{{"model_version_status": [{{"state": "AVAILABLE"}}]}}')

    def do_POST(self):
        assert self.path == "/v1/models/model:predict"
        (here / "request").write_bytes(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply((here / "answer").read_bytes())

port = dict(flag.partition("=")[::2] for flag in sys.argv[1:])["--rest_api_port"]
http.server.HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
"""
REQUEST = {"x": np.float32([[3, 0]]), "word": strings([b'a: "b", [c]', b"\xff"])}
RIGHT = {"y": [[0.333333, float("inf")]], "word": ['a: "b", [c]'], "id": [2**60], "raw": ["?"]}
FLAGS = ["--saved_model_tags=serve,$(a 'b')"]


@pytest.fixture(scope="module")
def folder(equipped, tmp_path_factory):
    def build():
        x, word = placeholder("x", [None, 2]), placeholder("word", [None], tf.string)
        big = tf.size(word, tf.int64)[None] * 2**59
        return {"y": 1 / x, "word": word[:1], "raw": word[1:], "id": big}

    return equipped(export(build, tmp_path_factory.mktemp("model")), REQUEST, flags=FLAGS)


def check(folder, tmp_path, answer):
    """Runs the Dockerfile's own command, with its files where they are now."""
    server = tmp_path / "tensorflow_model_server"
    server.write_text(_SERVER.format(python=sys.executable))
    server.chmod(0o755)
    if answer:
        (tmp_path / "answer").write_text(json.dumps(answer, indent=4))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = re.search(r"^RUN (\[.*)", (folder / "serving/Dockerfile").read_text(), re.M)[1]
    command = [word.replace("/opt/opweld", str(folder / "serving")) for word in json.loads(line)]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OPWELD_CHECK_PORT": str(port)}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


def test_the_right_answer_passes_in_any_order_and_rounding(folder, tmp_path):
    done = check(folder, tmp_path, {"outputs": RIGHT})
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "flags").read_text().endswith(FLAGS[0])
    assert json.loads((tmp_path / "request").read_text()) == {
        "signature_name": "serving_default",
        "inputs": {"x": [[3, 0]], "word": ['a: "b", [c]', {"b64": "/w=="}]},
    }


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"outputs": RIGHT | {"y": [[0.334, float("inf")]]}}, '"y" has 0.334 instead of 0.3333'),
        ({"outputs": RIGHT | {"y": [[float("nan"), float("inf")]]}}, '"y" has NaN'),
        ({"outputs": RIGHT | {"y": [0.333333, float("inf")]}}, "another shape"),
        ({"outputs": RIGHT | {"id": [2**60 + 1]}}, '"id" has'),
        ({"outputs": RIGHT | {"word": ["a"]}}, '"word" has "a"'),
        ({"outputs": {"y": RIGHT["y"]}}, "is missing"),
        ({"error": "no such input"}, "no such input"),
        (None, "did not take the preloaded library"),
    ],
)
def test_anything_else_fails_the_build_with_advice(folder, tmp_path, answer, cause):
    done = check(folder, tmp_path, answer)
    assert done.returncode == 1
    assert cause in done.stderr and "--target portable" in done.stderr


def test_a_lone_output_has_no_name_and_only_our_ops_need_the_preload(equipped, folder, tmp_path):
    source = export(lambda: {"y": tf.nn.softmax(placeholder("x", [None, None]))}, tmp_path)
    fused = equipped(source, {"x": np.float32([[1, 1]])}, passes=["softmax"])
    assert check(fused, tmp_path, {"outputs": [[0.5, 0.5]]}).returncode == 0
    assert check(fused, tmp_path, {"outputs": [[0.5, 0.6]]}).returncode == 1
    for result, preloads in ((fused, True), (folder, False)):
        dockerfile = (result / "serving/Dockerfile").read_text()
        assert all((result / path).is_dir() for path in re.findall(r"COPY (\S+)", dockerfile))
        assert ("ENV LD_PRELOAD=" in dockerfile) == preloads
        assert any(result.glob("serving/*/libopweld_preload.so")) == preloads
