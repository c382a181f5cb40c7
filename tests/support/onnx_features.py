"""Models that look up several features and put them side by side, and requests for them."""

import numpy as np

from tests.support.onnx_graphs import parse, with_weights

SIZES = (7, 3, 11, 5, 4)
TABLES = {f"t{n}": (rows, 2) for n, rows in enumerate(SIZES)}
_NUMBERS = ", ".join(f"int64[1] c{n} = {{{n}}}" for n in range(10))


def separate_inputs(kind="int64", opset=18):
    """An input for each feature."""
    inputs = [f"{kind}[B] i{n}" for n in range(5)] + [f"float[B] x{n}" for n in range(3)]
    nodes = [f"k{n} = Cast<to = 7>(i{n}) g{n} = Gather(t{n}, k{n})" for n in range(5)]
    nodes += [f"e{n} = Unsqueeze(g{n}, c1)" for n in range(5)]
    nodes += [f"u{n} = Unsqueeze(x{n}, c1)" for n in range(3)]
    text = f"""g ({", ".join(inputs)}) => (float[B,13] y) <{_NUMBERS}> {{ {" ".join(nodes)}
        stacked = Concat<axis = 1>(e0, e1, e2, e3, e4) flat = Flatten(stacked)
        y = Concat<axis = 1>(flat, u0, u1, u2) }}"""
    return with_weights(parse(text, opset), **TABLES)


def separate_requests(dtype=np.int64):
    random = np.random.default_rng(0)

    def plain(batch):
        ids = {f"i{n}": random.integers(-k, k, batch).astype(dtype) for n, k in enumerate(SIZES)}
        return ids | {f"x{n}": random.normal(size=batch).astype(np.float32) for n in range(3)}

    yield from map(plain, (0, 1, 2, 64))
    for n, rows in enumerate(SIZES):
        for wrong in (rows, -rows - 1, np.iinfo(dtype).max, np.iinfo(dtype).min):
            yield plain(2) | {f"i{n}": np.array([0, wrong], dtype)}
    for name in ("i0", "i3", "x1"):
        yield plain(3) | {name: plain(1)[name]}
    yield plain(2) | {"i0": plain(3)["i0"], "i1": plain(1)["i1"]}


def one_matrix(order=range(5), opset=18):
    """Ids and numbers in one float matrix. The rows are read stacked and flat."""
    nodes = [f"s{n} = Slice(x, c{n}, c{n + 1}, c1)" for n in range(8)]
    nodes += [f"k{n} = Cast<to = 7>(s{n}) e{n} = Gather(t{n}, k{n})" for n in range(5)]
    rows = ", ".join(f"e{n}" for n in order)
    text = f"""g (float[B,8] x) => (float[B,5,2] stacked, float[B,13] y) <{_NUMBERS}> {{
        {" ".join(nodes)} stacked = Concat<axis = 1>({rows})
        wide = Concat<axis = -1>({rows}) flat = Flatten(wide)
        y = Concat<axis = 1>(flat, s5, s6, s7) }}"""
    return with_weights(parse(text, opset), **TABLES)


def matrix_requests():
    random = np.random.default_rng(0)

    def plain(batch):
        return (random.uniform(-1, 1, (batch, 8)) * [*SIZES, 1, 1, 1]).astype(np.float32)

    yield from ({"x": plain(batch)} for batch in (0, 1, 2, 64))
    for column, rows in enumerate(SIZES):
        for wrong in (rows, -rows - 1, np.nan, np.inf, 1e30, 2.0**32):
            x = plain(2)
            x[1, column] = wrong
            yield {"x": x}
