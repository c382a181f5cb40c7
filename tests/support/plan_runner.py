"""Runs plans on the kernels' core alone, through `native/run_plans.cc`."""

import importlib
import io
import os
import struct
import subprocess
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from opweld.kernels.toolchain import SOURCES
from opweld.plans.encoding import encode
from tests.support.native import FOLDER, SANITIZERS, UNSUPPORTED, build_program, linked_sources

# In the order of `Type`.
_DTYPES = [np.dtype(name) for name in ("f4", "f8", "i4", "i8", "?", "f2", "i1", "O")]
_SMALL_MACHINE = "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=16"
FAMILIES = sorted(path.stem for path in (FOLDER.parent / "samples").glob("*.py"))


@dataclass(frozen=True)
class Case:
    op: str
    plan: bytes
    inputs: list
    output_count: int


class CrashError(AssertionError):
    def __init__(self, case, log):
        super().__init__(f"{log[-6000:]}\non {case}")
        self.case = case


@cache
def samples_of(family):
    return list(importlib.import_module(f"tests.optimizer.kernels.samples.{family}").samples())


def case_of(sample):
    return Case(sample.plan.op, encode(sample.plan), sample.inputs, len(sample.outputs))


def build_runner(family, machine=None, sanitized=True):
    """With the kernels of `core/<family>/`, or of `native/<family>_kernel.cc`."""
    own = [*(SOURCES / "core" / family).rglob("*.cc"), *FOLDER.glob(f"{family}_kernel.cc")]
    sources = linked_sources(FOLDER / "run_plans.cc", *own)
    flags = (SANITIZERS, SANITIZERS) if sanitized else ((), ["-static"])
    return build_program("run_plans", sources, machine, *flags)


def run_cases(command, path, cases):
    """For each case its outputs, or the message that it was refused with."""
    done = subprocess.run(
        [*command, path],
        input=b"".join(map(_write_case, cases)),
        capture_output=True,
        env={**os.environ, "ASAN_OPTIONS": _SMALL_MACHINE},
    )
    if done.returncode == UNSUPPORTED:
        pytest.skip(f"this CPU has no {path}")
    stream, answers = io.BytesIO(done.stdout), []
    log = f"exit code {done.returncode}\n{done.stderr.decode(errors='replace')}"
    for case in cases:
        if stream.tell() == len(done.stdout):
            raise CrashError(case, log)
        problem = _read_bytes(stream).decode()
        answers.append(problem or [_read_array(stream) for _ in range(case.output_count)])
    assert done.returncode == 0, log
    return answers


def check_samples(command, path, samples):
    answers = run_cases(command, path, [case_of(sample) for sample in samples])
    for number, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
        where = f"sample {number} on {path}: {str(sample.plan)[:2000]}"
        assert not isinstance(answer, str), f"{answer}\n{where}"
        for got, wanted in zip(answer, map(np.asarray, sample.outputs), strict=True):
            assert got is not None and got.shape == wanted.shape, where
            if got.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, sample.rtol, sample.atol, err_msg=where)
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=where)


def _numbers(*numbers):
    return struct.pack(f"={len(numbers)}q", *numbers)


def _sized(data):
    return _numbers(len(data)) + data


def _write_case(case):
    parts = [_sized(case.op.encode()), _sized(case.plan)]
    parts.append(_numbers(len(case.inputs), case.output_count))
    for array in map(np.asarray, case.inputs):
        is_text = array.dtype.kind in "OS"
        pieces = array.ravel().tolist() if is_text else [array.tobytes()]
        kind = _DTYPES.index(np.dtype(object) if is_text else array.dtype)
        parts += [_numbers(kind, array.ndim, *array.shape, len(pieces)), *map(_sized, pieces)]
    return b"".join(parts)


def _read_number(stream):
    return struct.unpack("=q", stream.read(8))[0]


def _read_bytes(stream):
    return stream.read(_read_number(stream))


def _read_array(stream):
    kind = _read_number(stream)
    shape = [_read_number(stream) for _ in range(_read_number(stream))]
    pieces = [_read_bytes(stream) for _ in range(_read_number(stream))]
    if kind == len(_DTYPES) or len(shape) > 32:
        return None
    if _DTYPES[kind].kind == "O":
        return np.array(pieces, object).reshape(shape)
    return np.frombuffer(pieces[0], _DTYPES[kind]).reshape(shape)
