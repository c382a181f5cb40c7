"""Holds our parser of `tf.Example`s to TensorFlow's, under the sanitizers, on damaged input too.

OPWELD_FUZZ_CASES sets the number of batches.
"""

import os
import random
import re
import struct

import numpy as np
import tensorflow as tf

from opweld.plans.columns.expressions import Feature
from opweld.plans.columns.script import plan_for
from opweld.plans.columns.tensors import Export, Output
from opweld.plans.encoding import encode
from opweld.tf.passes.columns.parsing import parser_of
from tests.support.graphs import export, placeholder, rewrite, tf1
from tests.support.plan_runner import Case, build_runner, run_cases

SPEC = {
    "word": tf.io.FixedLenFeature([], tf.string, "none"),
    "pair": tf.io.FixedLenFeature([2], tf.float32, [1, 2]),
    "n": tf.io.FixedLenFeature([1], tf.int64, [7]),
    "steps": tf.io.FixedLenSequenceFeature([2], tf.int64, True, -1),
    "tags": tf.io.VarLenFeature(tf.string),
    "weights": tf.io.VarLenFeature(tf.float32),
    "history": tf.io.RaggedFeature(tf.int64),
}
_ODD_BYTES = b"\x00\x01\x02\x04\x05\x08\x0a\x0d\x12\x1a\x7f\x80\x8a\xff"


def varint(rng, number):
    """Now and then longer than it need be."""
    number %= 2**64
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    groups += [0] * (rng.random() < 0.003) * rng.randrange(11)
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def sized(rng, field, payload):
    error = rng.choice([-1, 1, 4, 200, 2**31, 2**32]) * (rng.random() < 0.01)
    return varint(rng, field << 3 | 2) + varint(rng, len(payload) + error) + payload


def values_of(rng, dtype, count):
    if dtype == tf.string:
        words = (sized(rng, 1, rng.randbytes(rng.randrange(4))) for _ in range(count))
        return sized(rng, 1, b"".join(words))
    if dtype == tf.float32:
        field, tag, items = 2, b"\x0d", [struct.pack("<f", rng.random()) for _ in range(count)]
    else:
        field, tag = 3, b"\x08"
        items = [varint(rng, rng.choice([0, 5, 300, -1, 2**63 - 1])) for _ in range(count)]
    packed, loose = sized(rng, 1, b"".join(items)), b"".join(tag + item for item in items)
    lists = rng.choices([packed, loose, packed + loose, loose + packed], [20, 10, 1, 1])
    return sized(rng, field, lists[0])


def entry(rng):
    key = rng.choice([*SPEC, "unknown"])
    wanted = SPEC.get(key, SPEC["tags"])
    dtype = wanted.dtype if rng.random() < 0.98 else rng.choice([tf.string, tf.float32, tf.int64])
    count = int(np.prod(getattr(wanted, "shape", 1)))
    if not isinstance(wanted, tf.io.FixedLenFeature) or rng.random() < 0.03:
        count *= rng.randrange(4)
    feature = values_of(rng, dtype, count) if rng.random() < 0.9 else b""
    fields = [sized(rng, 1, key.encode()), sized(rng, 2, feature)]
    order = rng.choices([(0, 1), (1, 0), (0,), (1, 1), (0, 0), (0, 1, 1)], [90, 9, 1, 1, 1, 1])
    return sized(rng, 1, b"".join(fields[at] for at in order[0]))


def example(rng):
    data = bytearray()
    for _ in range(rng.randrange(3)):
        data += sized(rng, 1, b"".join(entry(rng) for _ in range(rng.randrange(4))))
        if rng.random() < 0.1:
            data += rng.choice([sized(rng, 2, b"ab"), b"\x10\x05", b"\x15abcd", b"\x11abcdefgh"])
    if data and rng.random() < 0.4:
        at = rng.randrange(len(data))
        odd = bytes(rng.choices(_ODD_BYTES + rng.randbytes(4), k=rng.randrange(2)))
        data[at : at + rng.choice([0, 1, 1, 999])] = odd
    return bytes(data)


def parse():
    parsed = tf.io.parse_example(placeholder("examples", [None], tf.string), SPEC)
    return parsed["word"].op


def may_crash_tensorflow(batch, answer):
    """It takes a string's length past 2**31 for a negative one. We refuse such a string."""
    return isinstance(answer, str) and re.search(rb"\n[\x80-\xff]{4}[^\0]", b"".join(batch))


def answers_of_tensorflow(batches):
    with tf.Graph().as_default(), tf1.Session() as session:
        node = parse()
        run = session.make_callable(node.outputs, [node.inputs[0]])
        for batch in batches:
            try:
                yield run(batch)
            # The message quotes the example, which need not be text.
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError):
                yield None


def test_both_parsers_accept_the_same_examples_and_give_the_same_tensors(tmp_path):
    source = export(lambda: {"y": parse().outputs[0]}, tmp_path)
    (node,) = rewrite(source, "canonicalize").model.graph.find("ParseExampleV2")
    parser = parser_of(node)
    pairs = zip(parser.outputs, node.dtypes, strict=True)
    exports = [Export(Output(parser.step, at), dtype.name) for at, dtype in pairs]
    plan, _ = plan_for((), lambda tensor: Feature(tensor, "string"), exports=exports)
    rng, count = random.Random(0), int(os.environ.get("OPWELD_FUZZ_CASES", 3000))
    sizes = [0, *rng.choices([1, 1, 2], k=count)]
    batches = [np.array([example(rng) for _ in range(size)], object) for size in sizes]

    cases = [Case(plan.op, encode(plan), [batch], len(exports)) for batch in batches]
    ours = run_cases([build_runner("columns")], "scalar", cases)

    compared = [pair for pair in zip(batches, ours, strict=True) if not may_crash_tensorflow(*pair)]
    theirs, answered = answers_of_tensorflow(batch for batch, _ in compared), 0
    for (batch, got), want in zip(compared, theirs, strict=True):
        assert (want is None) == isinstance(got, str), (batch, got)
        for wanted, given in zip(want or (), got, strict=False):
            np.testing.assert_array_equal(given, wanted, str(batch), strict=True)
        answered += want is not None
    assert count / 4 < answered < count * 3 / 4
