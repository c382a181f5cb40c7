"""What `POST /v1/jobs` accepts, and how it refuses the rest."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.deployment import begin_upload, error_of
from tests.support.recipe_files import negation
from tests.support.stored_jobs import complete_next

MODEL = ("model", ("m.pb", b"model"))
RECIPES = [negation("xla: true"), negation("op: {op: Neg, inputs: [x]}")]
ALICE = "Authorization: Bearer alice\r\n"


def test_a_job_is_queued_with_its_files(api, cluster):
    files = [MODEL, ("requests", ("r.json", b"[]")), *(("recipes", ("r", r)) for r in RECIPES)]
    response = api.post("/v1/jobs", files=files, data={"label": "nightly"})

    job = response.json()
    assert response.status_code == 202 and int(response.headers["Retry-After"]) >= 1
    assert api.get(response.headers["Location"]).json() == job
    assert (job["state"], job["label"], job["filename"]) == ("queued", "nightly", "m.pb")
    assert job["waiting_for"] == "a worker; none is up"
    uploads = cluster.jobs.get([job["id"]])[job["id"]].spec.uploads
    assert [(u.field, b"".join(cluster.artifacts.read(u.artifact))) for u in uploads] == [
        ("model", b"model"),
        ("requests", b"[]"),
        *(("recipes", recipe) for recipe in RECIPES),
    ]


@pytest.mark.parametrize(
    "config",
    [
        (None, b'{"arch": "arm64"}'),
        (None, b'{"arch": "arm64"}', "application/json"),
        ("c.json", b'\xef\xbb\xbf{\r\n\t"arch": "aarch64"}'),
        ("c.yaml", "arch: arm64".encode("utf-16")),
    ],
)
def test_the_config_is_a_field_or_a_file(api, config):
    job = api.post("/v1/jobs", files=[MODEL, ("config", config)]).json()
    assert (job["arch"], job["config"]) == ("aarch64", {"arch": "aarch64"})


def test_a_large_upload_is_stored_whole(deployment):
    deployment.start_redis()
    cluster, content = deployment.cluster(), random.Random(0).randbytes(17 * 2**20)
    job_id = deployment.start_api().start(content)
    (upload,) = cluster.jobs.get([job_id])[job_id].spec.uploads
    assert b"".join(cluster.artifacts.read(upload.artifact)) == content


def test_fields_that_were_left_blank_are_absent(api, cluster):
    blanks = [("config", (None, b"")), ("recipes", (None, b"")), ("requests", (None, b" "))]
    job = api.post("/v1/jobs", files=[MODEL, *blanks]).json()
    assert len(cluster.jobs.get([job["id"]])[job["id"]].spec.uploads) == 1


@pytest.mark.parametrize(
    ("parts", "code", "cause"),
    [
        ([MODEL, ("config", (None, b'{"targte": 1}'))], "invalid_config", "'target'"),
        ([MODEL, ("config", (None, b'{"passes": ["canonicalise"]}'))], "invalid_config", "ize'"),
        ([MODEL, ("config", (None, b'{"\\ud800": 1}'))], "invalid_config", "invalid config"),
        ([MODEL, ("config", (None, b'{"tags": ["\\ud800"]}'))], "invalid_config", "Unicode"),
        ([MODEL, ("config", (None, b"{"))], "invalid_config", "line 1"),
        ([MODEL, ("recipes", ("r.yaml", negation()))], "invalid_recipe", "r.yaml is a pattern"),
        ([MODEL, ("recipes", ("r.yaml", negation('"\\ud800": 1')))], "invalid_recipe", "r.yaml"),
        ([MODEL, *[("recipes", ("r", RECIPES[0]))] * 21], "invalid_request", "at most 20"),
        ([MODEL, ("confg", (None, b"{}"))], "invalid_request", "'config'"),
        ([MODEL, ("label", (None, b"x" * 201))], "invalid_request", "200"),
        ([MODEL, MODEL], "invalid_request", "more than once"),
        ([("model", (None, b"model.zip"))], "invalid_request", "@FILE"),
        ([("model", ("empty.zip", b""))], "invalid_request", "empty"),
        ([("label", (None, b"x"))], "invalid_request", "'model'"),
    ],
)
def test_a_bad_form_is_a_422_that_names_the_cause(api, shared_deployment, parts, code, cause):
    response = api.post("/v1/jobs", files=parts)
    assert error_of(response) == (422, code)
    assert cause in response.json()["error"]["message"]
    assert not shared_deployment.stored_folders()


def test_a_bad_selection_is_refused_at_once(api):
    for fields, cause in (({}, "'seeds'"), ({"seeds": "a, b", "barriers": "c b"}, "'b' is both")):
        response = api.post("/v1/jobs/extract", files=[MODEL], data=fields)
        assert error_of(response) == (422, "invalid_request") and cause in response.text


def test_a_bad_pattern_is_refused_at_once(api):
    response = api.post("/v1/jobs/match", files=[MODEL, ("pattern", ("p.yaml", b"version: 1"))])
    assert error_of(response) == (422, "invalid_recipe") and "nodes" in response.text


def test_a_body_that_is_no_whole_form_is_refused(api):
    assert error_of(api.post("/v1/jobs", json={})) == (422, "invalid_request")
    request = api.build_request(
        "POST", "/v1/jobs", files=[MODEL, ("config", ("c", b"arch: amd64"))]
    )
    headers = {"Content-Type": request.headers["Content-Type"]}
    cut = api.post("/v1/jobs", content=request.read()[:-45], headers=headers)
    assert error_of(cut) == (400, "bad_request")


@pytest.mark.parametrize(("size", "headers", "status"), [(2**40, ALICE, b"413"), (999, "", b"401")])
def test_a_refusal_does_not_wait_for_the_body(api, size, headers, status):
    with begin_upload(api, size, headers) as connection:
        assert connection.recv(100).split()[1] == status


def test_an_upload_of_unknown_length_meets_the_limit_too(api):
    request = api.build_request("POST", "/v1/jobs", files={"model": ("m", bytes(9 * 2**20))})
    headers = {"Content-Type": request.headers["Content-Type"]}
    response = api.post("/v1/jobs", content=iter([request.read()]), headers=headers)
    assert error_of(response) == (413, "upload_too_large")
    assert "8.0 MiB" in response.text
    assert api.get("/v1/limits").json()["max_upload_size"] == 8 * 2**20


def test_a_full_queue_refuses_new_jobs_but_not_a_retry(api):
    key = {"Idempotency-Key": "k"}
    first = api.start(headers=key)
    for _ in range(19):
        api.start()
    response = api.submit()
    assert error_of(response) == (429, "queue_full") and response.headers["Retry-After"]
    assert api.start(headers=key) == first


def test_an_idempotency_key_stands_for_the_bytes_and_the_config(api, cluster, shared_deployment):
    key = {"Idempotency-Key": "build 7: {*}"}
    first = api.start(b"one", {"arch": "any", "threads": 2, "atol": 0}, headers=key)
    complete_next(cluster)

    assert api.start(b"one", {"atol": 0.0, "threads": 2}, filename="new", headers=key) == first
    for other in (
        api.submit(b"two", {"threads": 2, "atol": 0}, headers=key),
        api.submit(b"one", {"threads": 3, "atol": 0}, headers=key),
        api.submit(b"one", {"threads": 2, "atol": 0}, headers=key, requests="[]"),
    ):
        assert error_of(other) == (409, "idempotency_conflict")
    assert shared_deployment.client(api.base_url, "bob").start(b"two", headers=key) != first
    api.delete(f"/v1/jobs/{first}")
    assert api.start(b"two", headers=key) != first


def test_racing_submissions_with_one_key_make_one_job(api):
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: api.start(headers={"Idempotency-Key": "k"}), range(8)))
    assert [job["id"] for job in api.get("/v1/jobs").json()["jobs"]] == list(ids)
