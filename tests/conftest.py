import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OPWELD_CROSS_COMPILE", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
# For `--hypothesis-profile=unshrunk`: shrinking an example that builds a model takes minutes.
settings.register_profile("unshrunk", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")
# Or it also draws the literals of each module imported so far, which varies with the tests' order.
providers._get_local_constants = lambda: providers._local_constants


@pytest.fixture
def deployment(tmp_path):
    """Starts the service's processes, and stops them afterwards."""
    from tests.support.deployment import Deployment

    with Deployment(tmp_path) as deployment:
        yield deployment
