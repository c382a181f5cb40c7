"""The lease protocol, on a real Redis."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld_worker.broker import queue_name
from opweld_worker.errors import QueueFullError, UnavailableError
from opweld_worker.host import describe_worker
from opweld_worker.records import FINAL_STATES, JobSpec, Outcome, Problem
from tests.support.deployment import eventually
from tests.support.stored_jobs import ABSENT_ARCH, complete_next, queue_job, succeed, write

FAILURE = Outcome(error=Problem(code="invalid_model", message="no"))


@pytest.fixture
def cluster(deployment):
    deployment.start_redis()
    return deployment.cluster()


def get(cluster, job_id):
    return cluster.jobs.get([job_id]).get(job_id)


def renew(cluster, job_id, token):
    return cluster.jobs.run("renew", id=job_id, token=token, lines=[])


def let_deadlines_pass(deployment, cluster, key="opweld:leases"):
    """Reaps as if the time had come, long after Redis started."""
    cluster.jobs.reap()
    deployment.redis.delete("opweld:grace")
    for member in deployment.redis.zrange(key, 0, -1):
        deployment.redis.zadd(key, {member: 1})
    cluster.jobs.reap()
    cluster.artifacts.sweep()


def test_a_superseded_attempt_can_neither_renew_nor_commit(deployment, cluster):
    first, _second = queue_job(cluster), queue_job(cluster)
    cluster.jobs.claim("any", "frozen", "old")
    let_deadlines_pass(deployment, cluster)

    assert cluster.jobs.claim("any", "awake", "new").id == first.id
    assert not renew(cluster, first.id, "old")
    assert not succeed(cluster, first.id, "old", b"stale")
    assert succeed(cluster, first.id, "new", b"fresh")
    job = get(cluster, first.id)
    assert (job.attempts, job.worker) == (2, "awake")
    assert b"".join(cluster.artifacts.read(job.outcome.files["result.tar.gz"])) == b"fresh"
    # Its result, and the second job's upload.
    assert len(deployment.stored_folders()) == 2


def test_a_commit_whose_answer_was_lost_can_be_repeated(cluster):
    job = queue_job(cluster)
    cluster.jobs.claim("any", "worker", "token")
    assert succeed(cluster, job.id, "token", b"first")
    assert succeed(cluster, job.id, "token", b"second")
    result = get(cluster, job.id).outcome.files["result.tar.gz"]
    assert b"".join(cluster.artifacts.read(result)) == b"first"
    assert cluster.jobs.totals()["succeeded"] == 1


def test_three_lost_attempts_fail_a_job_and_hand_backs_do_not_count(deployment, cluster):
    job = queue_job(cluster)
    for attempt in range(4):
        cluster.jobs.claim("any", "polite", f"polite-{attempt}")
        assert cluster.jobs.run("hand_back", id=job.id, token=f"polite-{attempt}")
    states = []
    for attempt in range(3):
        cluster.jobs.claim("any", "doomed", f"doomed-{attempt}")
        let_deadlines_pass(deployment, cluster)
        states.append(get(cluster, job.id).state)
    assert states == ["queued", "queued", "failed"]
    assert get(cluster, job.id).outcome.error.code == "worker_lost"


def test_no_lease_expires_just_after_redis_was_away(deployment, cluster):
    job = queue_job(cluster)
    cluster.jobs.claim("any", "worker", "token")
    deployment.redis.zadd("opweld:leases", {job.id: 1})
    assert cluster.jobs.reap() == {}
    assert renew(cluster, job.id, "token")


def test_lost_messages_are_published_again_and_none_twice(deployment, cluster):
    queue_job(cluster), queue_job(cluster), queue_job(cluster, arch="aarch64")
    for _ in range(2):
        cluster.reap()
        lengths = [deployment.redis.llen(queue_name(arch)) for arch in ("any", "aarch64", "x86_64")]
        assert lengths == [2, 1, 0]
        deployment.redis.rpop(queue_name("any"))


def test_the_queue_limit_is_exact(deployment, cluster):
    limited = deployment.cluster(max_queued_jobs=1)
    queue_job(limited)
    with pytest.raises(QueueFullError):
        queue_job(limited, arch="aarch64")
    assert len(deployment.stored_folders()) == 1


def test_jobs_that_no_worker_can_take_keep_no_others_out(deployment, cluster):
    limited = deployment.cluster(max_queued_jobs=2)
    worker = describe_worker(limited.settings)
    limited.fleet.announce(worker)
    for _ in range(2):
        queue_job(limited, arch=ABSENT_ARCH)
    with pytest.raises(QueueFullError):
        queue_job(limited, arch=ABSENT_ARCH)

    limited.jobs.check_room()
    queue_job(limited)
    queue_job(limited, arch=worker.arch)
    for refused in (limited.jobs.check_room, lambda: queue_job(limited)):
        with pytest.raises(QueueFullError):
            refused()


def test_a_key_that_wins_a_race_leaves_one_job(deployment, cluster):
    assert queue_job(cluster, key="k").id == queue_job(cluster, key="k").id
    assert len(deployment.stored_folders()) == 1


def test_an_upload_that_was_swept_cannot_become_a_job(deployment, cluster):
    with cluster.artifacts.new_folder("job") as folder:
        write(cluster, folder, "first", b"half")
        let_deadlines_pass(deployment, cluster, "opweld:garbage")
        with pytest.raises(UnavailableError):
            write(cluster, folder, "second", b"half")
        with pytest.raises(UnavailableError):
            cluster.jobs.create("job", JobSpec(owner="me"), folder)
    assert not deployment.stored_folders()


def test_jobs_expire_with_all_that_is_theirs(deployment, cluster):
    brief = deployment.cluster(retention_seconds=1)
    queue_job(brief, key="k", label="nightly")
    complete_next(brief)
    stranded = queue_job(brief, arch="aarch64")
    for key in deployment.redis.scan_iter():
        if key.startswith((b"opweld:job:", b"opweld:files:", b"opweld:key:", b"opweld:index:")):
            assert deployment.redis.ttl(key) > 0

    def after_reaping(probe):
        brief.jobs.reap()
        brief.artifacts.sweep()
        return probe()

    error = eventually(lambda: after_reaping(lambda: get(brief, stranded.id).outcome.error))
    assert error.code == "expired"
    bookkeeping = {b"opweld:totals", b"opweld:grace", b"opweld:reaped"}
    eventually(lambda: after_reaping(lambda: set(deployment.redis.keys()) <= bookkeeping))


def test_a_record_of_the_first_format_still_opens(deployment, cluster):
    spec = '{"version": 1, "owner": "me", "options": {"passes": ["retired"]}, "later": 1}'
    fields = {"id": "old", "spec": spec, "state": "failed", "created": "1798206084.000001"}
    deployment.redis.hset("opweld:job:old", mapping=fields | {"outcome": FAILURE.model_dump_json()})
    job = get(cluster, "old")
    assert (job.spec.options, job.outcome, job.created.year) == (
        {"passes": ["retired"]},
        FAILURE,
        2026,
    )


def test_listing_reads_only_the_page(deployment, cluster):
    """The count of Redis commands stands in for time."""

    def commands_for_a_page():
        before = deployment.redis.info("stats")["total_commands_processed"]
        assert len(cluster.jobs.page("anonymous", 5, state="queued", label="rare")[0]) == 5
        return deployment.redis.info("stats")["total_commands_processed"] - before

    for _ in range(10):
        queue_job(cluster, label="rare")
    few = commands_for_a_page()
    for _ in range(100):
        queue_job(cluster)
    assert commands_for_a_page() == few


ACTIONS = st.sampled_from(["queue", "claim", "lose", "succeed", "fail", "hand_back", "cancel"])


@given(steps=st.lists(st.tuples(ACTIONS, st.integers(0, 9)), min_size=10, max_size=40))
def test_in_any_order_of_events_every_job_ends_once(deployment, cluster, steps):
    deployment.redis.flushall()
    ids, attempts, endings = [queue_job(cluster).id], [("none", "none")], {}
    for number, (action, pick) in enumerate(steps):
        job_id, token = attempts[-1 - pick % len(attempts)]
        match action:
            case "queue":
                ids.append(queue_job(cluster).id)
            case "claim" if job := cluster.jobs.claim("any", "worker", str(number)):
                attempts.append((job.id, str(number)))
            case "lose":
                let_deadlines_pass(deployment, cluster)
            case "succeed":
                succeed(cluster, job_id, token)
            case "fail":
                cluster.jobs.finish(job_id, token, FAILURE)
            case "hand_back":
                cluster.jobs.run("hand_back", id=job_id, token=token)
            case "cancel":
                cluster.jobs.cancel(ids[pick % len(ids)])
        for job in cluster.jobs.get(ids).values():
            if job.state in FINAL_STATES or job.id in endings:
                assert endings.setdefault(job.id, job) == job

    cluster.artifacts.sweep()
    jobs = cluster.jobs.get(ids).values()
    assert sum(cluster.jobs.totals().get(state, 0) for state in FINAL_STATES) == len(endings)
    with_files = [job for job in jobs if job.state not in ("failed", "cancelled")]
    assert len(deployment.stored_folders()) == len(with_files)
    for state in ("queued", "running", *FINAL_STATES):
        listed, _ = cluster.jobs.page("anonymous", 100, state=state)
        assert {job.id for job in listed} == {job.id for job in jobs if job.state == state}
