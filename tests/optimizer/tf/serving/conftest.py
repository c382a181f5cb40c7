import numpy as np
import pytest

from opweld.backend import Sample
from opweld.config import Config
from opweld.tf.serving import equip
from tests.support.graphs import rewrite


@pytest.fixture(scope="session")
def equipped():
    """Rewrites and equips a model, given requests for its default signature."""

    def run(source, *requests, passes=(), target="native", flags=(), origin="generated"):
        result = rewrite(source, *passes, target=target)
        examples = []
        for request in requests:
            feeds = {key: np.asarray(value) for key, value in request.items()}
            answer = result.runtimes[0].run("serving_default", feeds)
            examples.append((Sample("serving_default", feeds, origin), answer))
        folder = result.saved.path.parent
        equip(rewrite(source).model, result.saved, folder, examples, Config(target=target), flags)
        return folder

    return run
