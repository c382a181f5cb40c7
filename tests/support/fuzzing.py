"""Damages the kernels' sample plans and inputs. A kernel may refuse them, but never crash.

python -m tests.support.fuzzing SECONDS [FAMILY...]
"""

import copy
import dataclasses
import platform
import random
import sys
import time
from enum import Enum

import numpy as np

from opweld.kernels.toolchain import PATHS
from opweld.plans.encoding import encode
from tests.support.plan_runner import FAMILIES, Case, build_runner, run_cases, samples_of

_EDGES = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 17, 2**16, 2**31 - 1, 2**31, 2**32, 2**62]
_EDGES += [2**63 - 1]


def damaged_cases(samples, count, seed):
    rng = random.Random(seed)
    places = [list(places_in(sample.plan)) for sample in samples]
    spares = {}
    for path, value in (place for found in places for place in found):
        spares.setdefault(_role(path), []).append(value)
    cases = []
    for _ in range(count):
        number = rng.randrange(len(samples))
        sample = samples[number]
        plan, inputs, outputs = sample.plan, list(sample.inputs), len(sample.outputs)
        way = rng.choices(["fields", "bytes", "inputs", "counts"], [12, 2, 6, 1])[0]
        if way == "fields":
            # The deepest first, since a change to a list moves what is in it.
            chosen = rng.choices(places[number], k=rng.choice([1, 1, 1, 2, 3]))
            for path, value in sorted(chosen, key=lambda place: -len(place[0])):
                plan = _put(plan, path, _damaged(value, rng.choice(spares[_role(path)]), rng))
        elif way == "inputs":
            for at in rng.choices(range(len(inputs)), k=rng.choice([1, 1, 2])):
                inputs[at] = _damaged_array(np.asarray(inputs[at]), rng)
        elif way == "counts":
            inputs, outputs = _damaged_list(inputs, rng), max(1, outputs + rng.choice([-1, 0, 1]))
        encoded = _damaged_bytes(encode(plan), rng) if way == "bytes" else encode(plan)
        cases.append(Case(sample.plan.op, encoded, inputs, outputs))
    return cases


def _members(value):
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def places_in(value, path=()):
    """Each path into a plan, with the value there."""
    for key, member in _members(value).items():
        yield (*path, key), member
        yield from places_in(member, (*path, key))


def _role(path):
    return tuple(key if isinstance(key, str) else 0 for key in path)


def _put(holder, path, value):
    if not path:
        return value
    members = _members(holder)
    member = _put(members[path[0]], path[1:], value)
    if dataclasses.is_dataclass(holder):
        holder = copy.copy(holder)
        object.__setattr__(holder, path[0], member)
        return holder
    members = {**members, path[0]: member}
    return members if isinstance(holder, dict) else tuple(members.values())


def _damaged(value, spare, rng):
    """`spare` is what some sample has in the same role, so it gets past the first checks."""
    if rng.random() < 0.2:
        return rng.choice([spare, spare, spare, None, 1, "x", ()])
    match value:
        case Enum():
            return rng.choice(list(type(value)))
        case bool() | np.bool_():
            return not value
        case int() | np.integer():
            near = [int(value) + 1, int(value) - 1, int(value) * 2, int(value) // 2]
            return max(_EDGES[0], min(rng.choice(rng.choice([near, _EDGES])), _EDGES[-1]))
        case float() | np.floating():
            return rng.choice([0.0, -1.0, 1e38, float("inf"), float("nan")])
        case tuple() | list():
            return _damaged_list(value, rng)
        case np.ndarray():
            return _damaged_array(value, rng)
        case None:
            return rng.choice([spare, 0])
    return spare


def _damaged_list(items, rng):
    items, at = list(items), rng.randrange(len(items) + 1)
    ways = [items[:at] + items[at + 1 :], items[: at + 1] + items[at:], items[:at], items[::-1]]
    return rng.choice(ways)


def _damaged_array(array, rng):
    way = rng.randrange(5)
    if way < 2 and array.size and array.dtype.kind in "ifOS":
        array = array.astype(object) if array.dtype.kind == "S" else array.copy()
        at = rng.randrange(array.size)
        if array.dtype.kind == "O":
            array.flat[at] = _damaged_bytes(array.flat[at], rng)
        elif array.dtype.kind == "i":
            array.flat[at] = np.int64(rng.choice(_EDGES)).astype(array.dtype)
        else:
            array.flat[at] = rng.choice([np.nan, np.inf, -np.inf, -1, 0, 6e4])
        return array
    if way == 2 and array.dtype.kind not in "OS":
        return np.ones(array.shape, rng.choice(["f4", "f8", "i4", "i8", "?"]))
    if way == 3 or not array.ndim or not array.size:
        return rng.choice([array.ravel(), array[None], array[..., None], array.T])
    shape, axis = list(array.shape), rng.randrange(array.ndim)
    shape[axis] = rng.choice([0, 1, shape[axis] - 1, shape[axis] + 1])
    return np.resize(array, shape)


def _damaged_bytes(data, rng):
    at, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 4, 9])
    noise = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length), b""])
    return rng.choice([data[:at] + noise + data[at + length :], data[:at] + noise])


def fuzz(family, count, seed, path=None):
    """Returns how many of the cases were answered and how many refused."""
    path = path or list(PATHS[platform.machine()])[1]
    answers = run_cases(
        [build_runner(family)], path, damaged_cases(samples_of(family), count, seed)
    )
    refused = sum(isinstance(answer, str) for answer in answers)
    return count - refused, refused


if __name__ == "__main__":
    for family in sys.argv[2:] or FAMILIES:
        build_runner(family)
    deadline, seed = time.monotonic() + float(sys.argv[1]), random.randrange(2**31)
    while time.monotonic() < deadline:
        seed += 1
        for family in sys.argv[2:] or FAMILIES:
            print(f"{family}, seed {seed}: ", end="", flush=True)
            print("{} answered, {} refused".format(*fuzz(family, 2000, seed)))
