"""The encoding of plans, from Python's writer to both readers."""

import struct
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, ClassVar

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opweld.errors import ModelError
from opweld.plans.encoding import Plan, decode, encode
from tests.support.fuzzing import damaged_cases
from tests.support.native import Sample
from tests.support.plan_runner import build_runner, case_of, check_samples, run_cases

Mode = Enum("Mode", "sum mean max")


@dataclass(frozen=True)
class Step:
    width: Any = 8
    exact: Any = True
    scale: Any = None


@dataclass(frozen=True)
class Newer(Step):
    shift: Any = None


@dataclass(frozen=True)
class Echo(Plan):
    op: ClassVar[str] = "OpweldEcho"
    sizes: Any
    weights: Any
    mode: Mode
    steps: tuple[Step, ...]
    word: Any
    extra: Any = None


PLAN = Echo((3, 4), np.float32([[1, 2]]), Mode.mean, (Step(), Step(2, False, 0.5)), b"a\0\xff")
WORDS = np.array([b"a\0\xff", b"b"], object)
SAMPLE = Sample(PLAN, [WORDS[1:]], [[3, 4, 1, 2, 1, 8, 1, 2, 0], [1, 2, 1, 0.5], WORDS])
ENCODED = encode(PLAN)
HEADER = ENCODED[: ENCODED.index(b"OpweldEcho") + 10]


@pytest.fixture(scope="module")
def runner():
    return [build_runner("echo")]


def test_the_kernel_reads_each_kind_of_field(runner):
    arrays = [replace(PLAN, sizes=np.array([3, 4], dtype)) for dtype in (np.int32, np.int64)]
    check_samples(runner, "scalar", [replace(SAMPLE, plan=plan) for plan in (PLAN, *arrays)])


def test_the_bytes_of_version_1_do_not_change():
    @dataclass(frozen=True)
    class P(Plan):
        op: ClassVar[str] = "Op"
        x: Any

    assert encode(P((None, True, -2, 0.5, "s", b"b", Mode.sum, np.int32([7])))) == (
        b"opweld plan\1\0\0\0\2\0\0\0Op" + b"r\1\0\0\0P\1\0\0\0\1\0\0\0x" + b"l\x08\0\0\0nt"
        b"i\xfe\xff\xff\xff\xff\xff\xff\xff" + b"d\0\0\0\0\0\0\xe0?" + b"s\1\0\0\0sb\1\0\0\0b"
        b"e\4\0\0\0Mode\3\0\0\0sum" + b"a\2\0\0\0\1\0\0\0i\1\0\0\0\0\0\0\0\7\0\0\0"
    )


BAD_PLANS = {
    "plan.steps[1].width is 65, but must be at most 64": replace(PLAN, steps=(Step(), Step(65))),
    "plan.steps[0].width is not an integer": replace(PLAN, steps=(Step(1.0),)),
    "plan.steps[0].exact is not true or false": replace(PLAN, steps=(Step(exact=1),)),
    "plan.steps[0] is a Newer": replace(PLAN, steps=(Newer(),)),
    "plan.mode is 'max', which is not known": replace(PLAN, mode=Mode.max),
    "plan.mode is '\\xff', which is not known": replace(PLAN, mode=b"\xff"),
    "plan.extra is not known": replace(PLAN, extra=0),
    "plan.sizes holds -1, which is out of range": replace(PLAN, sizes=np.int32([-1])),
    "plan.weights is not an array of float32": replace(PLAN, weights=np.zeros(2)),
    "plan has no field sizes": ENCODED.replace(b"sizes", b"sites"),
    "this is not an opweld plan": b"",
    "has version 2, but this library reads version 1": ENCODED.replace(b"plan\1", b"plan\2"),
    "the plan is for OpweldEchy, not for OpweldEcho": ENCODED.replace(b"dEcho", b"dEchy"),
    "bytes after its end": ENCODED + b"n",
    "nested too deeply": HEADER + b"l\1\0\0\0" * 100_000 + b"n",
    "ends too early": HEADER + b"l" + struct.pack("<I", 2**32 - 1),
}


def test_a_bad_plan_is_refused_with_its_fault(runner):
    plans = [plan if isinstance(plan, bytes) else encode(plan) for plan in BAD_PLANS.values()]
    cases = [replace(case_of(SAMPLE), plan=plan) for plan in plans]
    for message, answer in zip(BAD_PLANS, run_cases(runner, "scalar", cases), strict=True):
        assert isinstance(answer, str) and message in answer


def test_no_part_of_a_plan_passes_for_the_whole(runner):
    cases = [replace(case_of(SAMPLE), plan=ENCODED[:end]) for end in range(len(ENCODED))]
    assert all(isinstance(answer, str) for answer in run_cases(runner, "scalar", cases))
    for case in cases:
        with pytest.raises(ModelError):
            decode(case.plan, Echo)


def test_neither_reader_crashes_on_a_damaged_plan(runner):
    cases = damaged_cases([SAMPLE], 3000, seed=0)
    assert {type(answer) for answer in run_cases(runner, "scalar", cases)} == {str, list}
    for case in cases:
        try:
            assert isinstance(decode(case.plan, Echo), Echo)
        except ModelError as error:
            assert "OpweldEcho" in str(error)


_LEAVES = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
_VALUES = st.recursive(
    _LEAVES | st.text() | st.binary() | st.sampled_from(Mode),
    lambda inner: (
        st.lists(inner).map(tuple)
        | st.dictionaries(st.text(), inner)
        | st.builds(Newer, inner, shift=inner)
    ),
)


@given(_VALUES)
def test_decoding_undoes_encoding(value):
    decoded = decode(encode(replace(PLAN, extra=value)), Echo)
    assert (decoded.extra, decoded.steps, decoded.mode) == (value, PLAN.steps, Mode.mean)
    assert encode(decoded) == encode(replace(PLAN, extra=value))
