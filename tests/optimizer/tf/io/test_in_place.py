"""A large table that a plan reads is never copied, whatever else reads it."""

import numpy as np
import pytest
import tensorflow as tf

from tests.runtimes.serve import answer
from tests.support.graphs import export, floats, placeholder, rewrite, tf1

REQUEST = {"ids": np.int32([[1, 299_999]]), "other": np.int32([[7], [8]])}


def in_a_loop(table, ids):
    step = lambda i, total: (i + 1, total + tf.gather(table, ids[i]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < tf.shape(ids)[0], step, (0, tf.zeros([1, 4])))[1]


@pytest.mark.parametrize(
    "read",
    [tf.gather, lambda table, ids: table.gather_nd(ids), in_a_loop],
    ids=["gather", "gather_nd", "loop"],
)
def test_a_table_that_is_also_gathered_is_not_copied(read, tmp_path):
    def build():
        table = tf1.get_variable("table", initializer=floats(300_000, 4), use_resource=True)
        ids = placeholder("ids", [None, 2], tf.int32)
        fused = tf.concat([tf.gather(table, ids[:, 0]), tf.gather(table, ids[:, 1])], 1)
        return {"fused": fused, "left": read(table, placeholder("other", [None, 1], tf.int32))}

    result = rewrite(export(build, tmp_path), "fuse_columns")
    assert any(op.startswith("OpweldColumns") for op in result.ops)
    assert result.ops["ResourceGather"] + result.ops["ResourceGatherNd"] == 1
    result.assert_same(REQUEST)
    result.assert_both_reject(REQUEST | {"other": [[300_000]]})
    _, most_bytes = answer(result.saved.path.parent, [REQUEST])
    assert 0 < most_bytes < 10_000
