"""Redis as operators set it up: options in the URL, an ACL user, and another Celery beside ours."""

import pytest

from opweld.errors import ConfigError
from opweld_worker.broker import queue_name
from opweld_worker.connection import connect
from opweld_worker.settings import Settings
from tests.support.deployment import documented, error_of, eventually, free_port
from tests.support.job_models import BRIEFLY_TIMED, small_model
from tests.support.stored_jobs import complete_next, queue_job


def start_on_tcp(deployment):
    port = free_port()
    deployment.start_redis("--bind", "127.0.0.1", "--port", str(port))
    return f"127.0.0.1:{port}"


def test_options_in_the_url_work_for_the_records_and_the_broker(deployment):
    address = start_on_tcp(deployment)
    deployment.redis.acl_setuser("app", True, passwords="+p@ss", keys="*", commands=["+@all"])
    deployment.redis.config_set("requirepass", "other")
    tcp, unix = f"redis://app:p%40ss@{address}", f"unix://{deployment.socket}"
    for database, url in enumerate(
        [
            f"{tcp}?socket_timeout=0.5&health_check_interval=10&retry_on_timeout=true",
            f"{tcp}/1?decode_responses=True&max_connections=1&encoding=utf-16&protocol=3",
            f"{tcp}/9?db=2&client_name=opweld&socket_keepalive=false",
            f"{tcp}/3?socket_connect_timeout=7&protocol=2",
            f"{unix}?db=4&username=app&password=p%40ss&socket_connect_timeout=7",
        ]
    ):
        cluster = deployment.cluster(redis_url=url)
        job = queue_job(cluster)
        cluster.broker.wake_workers()
        assert b"".join(cluster.artifacts.read(job.spec.uploads[0].artifact)) == b"model"
        deployment.redis.select(database)
        assert deployment.redis.llen(queue_name("any")) == 1, url


@pytest.mark.parametrize(
    ("url", "option"),
    [
        *(
            (f"redis://127.0.0.1/0?{option}", option.partition("=")[0])
            for option in (
                *("socket_timeuot=1", "socket_timeout=soon", "socket_timeout=0", "protocol=4"),
                *("retry=3", "connection_class=x", "client_name=a+b", "ssl_cert_reqs=none"),
            )
        ),
        ("rediss://127.0.0.1?ssl_cert_reqs=CERT_NONE", "ssl_cert_reqs"),
        ("rediss://127.0.0.1?ssl_ca_certs=/no/such.pem", "ssl_ca_certs"),
        ("unix:///no/such.sock?socket_keepalive=true", "socket_keepalive"),
    ],
)
def test_an_option_that_cannot_work_is_named(url, option):
    with pytest.raises(ConfigError, match=f"'{option}'"):
        connect(Settings(redis_url=url))


def test_the_documented_acl_rule_is_enough_and_has_nothing_to_spare(deployment, tmp_path):
    """Beside another application's Celery settings, which must have no effect."""
    url = f"redis://opweld:PASSWORD@{start_on_tcp(deployment)}/3"
    deployment.settings["redis_url"] = f"{url}?socket_connect_timeout=7&protocol=2"
    rule = documented("text", "ACL SETUSER").split()
    deployment.redis.execute_command(*rule)
    (tmp_path / "celeryconfig.py").write_text("raise SystemExit('it was read')")
    nowhere = f"redis+socket://{tmp_path}/no.sock"
    deployment.environment |= {
        **{f"CELERY_BROKER{way}_URL": nowhere for way in ("", "_READ", "_WRITE")},
        **{"CELERY_RESULT_BACKEND": nowhere, "CELERY_LOADER": "default"},
        **{"CELERY_CONFIG_MODULE": "celeryconfig", "DJANGO_SETTINGS_MODULE": "celeryconfig"},
        "PYTHONPATH": str(tmp_path),
    }
    api, worker = deployment.start_api(), deployment.start_worker()

    job = api.ended(api.start(small_model(), BRIEFLY_TIMED, headers={"Idempotency-Key": "k"}))

    assert job["state"] == "succeeded"
    for path in (job["links"]["result"], job["links"]["log"], "/", "/metrics", "/readyz"):
        api.get(path).raise_for_status()
    api.delete(job["links"]["self"]).raise_for_status()
    complaints = [e for p in (api.process, worker) for e in p.events() if e["level"] != "INFO"]
    assert [event for event in complaints if "compiler" not in event["message"]] == []
    # redis-py introduces itself with CLIENT, and does without.
    assert [e for e in deployment.redis.acl_log() if not e["object"].startswith("client")] == []
    allowed = {f"cmdstat_{word[1:]}" for word in rule if word.startswith("+")}
    assert allowed - deployment.redis.info("commandstats").keys() == set()


def test_an_acl_that_forbids_dangerous_commands_works_too(deployment):
    deployment.start_redis()
    deployment.redis.acl_setuser("app", True, True, keys="*", commands=["+@all", "-@dangerous"])
    cluster = deployment.cluster(redis_url=f"unix://app:x@{deployment.socket}")
    assert queue_job(cluster).id == complete_next(cluster)


def test_an_outage_shows_callers_no_path(deployment):
    api = deployment.start_api()
    for headers in ({}, {"Accept": "text/html"}):
        answer = api.get("/", headers=headers)
        assert answer.status_code == 503 and "Redis is unavailable" in answer.text
        assert "redis.sock" not in answer.text
    assert error_of(api.get("/readyz")) == (503, "unavailable")
    eventually(lambda: "redis.sock" in api.process.log.read_text())
