import json

import pytest

from opweld.backend import Source
from tests.support.graphs import rewrite
from tests.support.recurrent import LOOP_OPS
from tests.support.shared import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize(
    ("case", "ops"),
    [
        ("models/bigru_tf1", 1),
        ("models/bigru_v2_loop", 1),
        ("models/bigru_keras", 1),
        ("zoo/tf/bilstm_session", 1),
        ("zoo/tf/dien_deepctr", 2),
        ("zoo/faults/hand_written_gru_loop", 1),
    ],
)
def test_no_loop_is_left_in_the_saved_graph(tmp_path, case, ops):
    model = next((SHARED / case).glob("model*"))
    source = Source("frozen_graph" if model.is_file() else "saved_model", model)
    result = rewrite(source, "fuse_gru", scratch=tmp_path)
    saved = result.saved.path if model.is_file() else result.saved.path / "saved_model.pb"
    # An op's type is a string field of its own, so its length comes right before it.
    assert not [op for op in LOOP_OPS if bytes([0x12, len(op)]) + op.encode() in saved.read_bytes()]
    assert result.ops["OpweldRecurrent"] == ops * len(result.model.signatures)
    requests = json.loads((SHARED / case / "requests.json").read_text())
    signature = requests[0].get("signature_name", "serving_default")
    result.assert_same(*(request["inputs"] for request in requests), signature=signature)
