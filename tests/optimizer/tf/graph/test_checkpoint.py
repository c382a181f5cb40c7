import shutil

import pytest

from opweld.errors import ModelError
from tests.support.graphs import export, floats, placeholder, rewrite, tf1


def test_a_graph_without_its_checkpoint_says_so(tmp_path):
    source = export(lambda: {"y": placeholder("x", [3]) * tf1.Variable(floats(3))}, tmp_path)
    shutil.rmtree(source.path / "variables")
    with pytest.raises(ModelError, match="Give the whole SavedModel"):
        rewrite(source, "canonicalize")
