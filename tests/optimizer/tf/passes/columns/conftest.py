import pytest

from tests.support import columns
from tests.support.graphs import export


@pytest.fixture(params=columns.PASSES)
def target(request):
    return request.param


@pytest.fixture
def fuse(target, tmp_path):
    """Exports a graph whose one output is `y`, and fuses its columns for each target."""
    return lambda build: columns.fuse(export(lambda: {"y": build()}, tmp_path), target)


@pytest.fixture
def fuse_native(tmp_path):
    return lambda build: columns.fuse(export(lambda: {"y": build()}, tmp_path))
