import pytest

from tests.support.deployment import Deployment


@pytest.fixture(scope="module")
def shared_deployment(tmp_path_factory):
    """A Redis and an API with no worker, for a module's tests to share."""
    with Deployment(tmp_path_factory.mktemp("service")) as deployment:
        deployment.redis_process = deployment.start_redis()
        deployment.api = deployment.start_api(
            tokens="alice,bob", token="alice", max_upload_size="8MiB", max_queued_jobs=20
        )
        yield deployment


@pytest.fixture
def api(shared_deployment):
    shared_deployment.redis.flushall()
    return shared_deployment.api


@pytest.fixture
def cluster(shared_deployment, api):
    return shared_deployment.cluster()
