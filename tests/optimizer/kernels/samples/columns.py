"""Columns plans with their results in NumPy. A tensor's handle is its name."""

from dataclasses import replace

import numpy as np

from opweld.plans.columns import column as co
from opweld.plans.columns import expressions as ex
from opweld.plans.columns import tensors as te
from opweld.plans.columns.script import plan_for
from opweld.plans.columns.shapes import KEEP, REST, Move
from tests.support.native import Sample

RNG = np.random.default_rng(0)
# Fingerprints modulo 1000, as TensorFlow gives them, of b"x" * length.
FINGERPRINTS = {0: 263, 3: 28, 7: 679, 16: 644, 32: 517, 64: 160, 65: 929, 200: 527}
ROWS = [[1, 2], [], [6, 3, 3], [0]]
IDS = np.array([id_ for row in ROWS for id_ in row])
ROW_NUMBERS = np.array([at for at, row in enumerate(ROWS) for _ in row])
INDICES = np.array([(at, place) for at, row in enumerate(ROWS) for place in range(len(row))])


def floats(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def texts(values):
    return np.array(values, object)


def name_of(values):
    return "string" if values.dtype.kind == "O" else values.dtype.name


def sample(outputs, wanted, **tensors):
    groups = [
        co.Group((co.Part(o),)) if isinstance(o, co.Column | co.Numeric) else o for o in outputs
    ]
    plan, names = plan_for(groups, lambda name: ex.Feature(name, name_of(tensors[name])))
    wanted = [np.asarray(want, np.float32) for want in wanted]
    return Sample(plan, [tensors[name] for name in names], wanted)


def table_of(values, name="table", **options):
    return co.Table((co.Shard(name, len(values)),), values.shape[1], **options)


def numbers(expression):
    return co.Numeric(te.Real(expression))


def pooled(values, rows, combiner, weights=None, empty=0.0):
    results, start = [], 0
    for row in rows:
        factors = np.ones(len(row)) if weights is None else weights[start : start + len(row)]
        vectors, start = values[row] * factors[:, None], start + len(row)
        divisor = {"mean": factors.sum(), "sqrtn": np.linalg.norm(factors)}.get(combiner, 1)
        reduce = np.max if combiner == "max" else np.sum
        results.append(reduce(vectors, 0) / divisor if row else np.full(values.shape[1], empty))
    return results


def widths():
    """Every way in which a row is cut into vectors, with each combiner."""
    weights, ways = floats(6) + 3, [("sum", "w"), ("mean", None), ("sqrtn", "w"), ("max", None)]
    for width in (1, 4, 7, 8, 16, 31, 70):
        values = floats(7, width)
        bags = [
            co.Column(co.Entries(co.Ragged("splits"), "ids", weights=w), table_of(values), combiner)
            for combiner, w in ways
        ]
        single = co.Column(co.Entries(co.Dense("ids"), "ids"), table_of(values))
        wanted = [pooled(values, ROWS, combiner, w and weights) for combiner, w in ways]
        tensors = {"ids": IDS, "splits": np.array([0, 2, 2, 5, 6]), "w": weights, "table": values}
        yield sample([*bags, single], [*wanted, values[IDS]], **tensors)


def narrow_tables():
    ids, splits = np.array([1, 2, 6, 3, 3, -1]), np.array([0, 2, 2, 5, 6])
    kept = (ex.Apply("GreaterEqual", ("ids", ex.Literal(0))),)
    singles, bags = (
        co.Entries(rows, "ids", kept) for rows in (co.Dense("ids"), co.Ragged("splits"))
    )
    for width in (1, 4, 8, 16, 31):
        scales, halves = floats(7), floats(7, width).astype(np.float16)
        halves[1:4, 0] = 6e-8, -3e-5, np.inf
        bytes_ = RNG.integers(-128, 128, (7, width), np.int8)
        for stored, values in [(halves, halves.astype("f")), (bytes_, bytes_ * scales[:, None])]:
            shard = co.Shard("table", 7, scales="scales" if stored is bytes_ else None)
            table = co.Table((shard,), width, dtype=stored.dtype.name)
            columns = [co.Column(singles, table), co.Column(singles, table, default_id=5)]
            columns.append(co.Column(bags, table, "mean"))
            wanted = [np.vstack([values[ids[:-1]], last]) for last in (0 * values[0], values[5])]
            wanted.append(pooled(values, [*ROWS[:3], []], "mean"))
            given = sample(columns, wanted, ids=ids, splits=splits, table=stored, scales=scales)
            yield replace(given, rtol=1e-4, atol=1e-9 if stored is halves and width == 1 else 1e-4)


def strings():
    cleaned = te.Cleaned("text", lowers=True, dropped=b"!")
    pairs = te.Split(cleaned, "any", b"|,", skips_empty=True)
    words, indices, shape = (te.Output(pairs, at) for at in range(3))
    halves = te.Output(te.Split(words, "whole", b"::"), 0)
    matrix = te.View(halves, (Move("reshape", (REST, 2)),))
    keys, weights = (
        te.View(te.Slice(matrix, 1, at, at + 1), (Move("squeeze", (1,)),)) for at in (0, 1)
    )
    rows, count = (
        te.View(te.Slice(x, -1, 0, 1), (Move("squeeze", (-1,)),)) for x in (indices, shape)
    )
    ids = ex.Find(keys, ex.Vocabulary.of([b"a", b"b"], [0, 1], True), 2)
    layout = co.Ragged(te.RowSplits(rows, count))
    scaled = te.Arithmetic("Mul", te.Number(weights, "float32"), te.Floats((2.0,)))
    spaced = te.Output(te.Split("integers", "whole", b"", most_cuts=1), 0)
    outputs = [
        co.Column(co.Entries(layout, ids, weights=scaled), co.OneHot(3)),
        numbers(te.Padded(co.Entries(co.Sparse(indices, shape), ids), ex.Literal(-1))),
        numbers(te.Number(spaced, "int32")),
    ]
    wanted = [[[1, -50, 0], [0, 0, 0], [0, 0, 3]], [[0, 1], [-1, -1], [2, -1]], [-7, 8]]
    text = texts([b"A!::.5||b::-2.5e1", b"", b",c::0x1.8p0"])
    yield sample(outputs, wanted, text=text, integers=texts([b" -7\t+8 "]))


def sized(field, payload):
    return bytes([field << 3 | 2, len(payload)]) + payload


def example(**lists):
    return sized(
        1, b"".join(sized(1, sized(1, k.encode()) + sized(2, v)) for k, v in lists.items())
    )


def examples():
    features = (
        te.Wanted(b"x", "float32", "fixed", (2,), te.Floats((8.0, 9.0), (2,))),
        te.Wanted(b"n", "int64", "padded", (), ex.Literal(-1)),
        te.Wanted(b"s", "string", "sparse"),
        te.Wanted(b"r", "int64", "ragged"),
    )
    parsed = te.Examples("examples", features)
    packed, unpacked = sized(3, sized(1, b"\x01\xac\x02")), sized(3, b"\x08\x05")
    first = example(
        x=sized(2, sized(1, np.float32([1, 2]).tobytes())),
        n=packed,
        s=sized(1, sized(1, b"ab") + sized(1, b"")),
        other=b"\xff",
    )
    serialized = texts([first, b"\x10\x01" + example(n=unpacked, r=packed, x=b"")])
    wanted = {
        0: np.float32([[1, 2], [8, 9]]),
        3: np.array([[1, 300], [5, -1]]),
        6: texts([b"ab", b""]),
        7: np.array([[0, 0], [0, 1]]),
        8: np.array([2, 2]),
        9: np.array([1, 300]),
        10: np.int32([0, 0, 2]),
    }
    exports = [te.Export(te.Output(parsed, at), name_of(want)) for at, want in wanted.items()]
    plan, _ = plan_for((), lambda name: ex.Feature(name, "string"), exports=exports)
    yield Sample(plan, [serialized], list(wanted.values()))


def layouts():
    values, back = floats(7, 3), slice(None, None, -1)
    kept = (ex.Apply("GreaterEqual", ("padded", ex.Literal(0))),)
    entries = [
        co.Entries(co.Dense("padded", (), -1), "padded", kept),
        co.Entries(co.Sparse("indices", "shape", validated=True), "ids", pruned=True),
        co.Entries(co.Segments("reversed rows", "count"), "reversed ids"),
        co.Entries(co.Offsets("offsets", "ids"), "ids", masked=True),
        co.Entries(co.Offsets("wild offsets", "ids", closed=True), "ids"),
    ]
    columns = [co.Column(each, table_of(values), "mean", empty_value=-1.0) for each in entries]
    wanted = [pooled(values, ROWS, "mean", empty=-1)] * 4
    wanted.append(pooled(values, [[3, 3, 0], [], [2, 6, 3, 3]], "mean", empty=-1))
    columns.append(co.Column(entries[1], co.OneHot(4)))
    wanted.append([[row.count(id_) for id_ in range(4)] for row in ROWS])
    trimmed = co.Entries(co.Segments("indices"), "ids")
    columns.append(co.Column(trimmed, table_of(values), trimmed=True, order="increasing"))
    wanted.append(pooled(values, ROWS, "sum"))
    tensors = {
        "padded": np.array([row + [-1] * (3 - len(row)) for row in ROWS], np.int32),
        "reversed rows": ROW_NUMBERS[back].copy(),
        "reversed ids": IDS[back].copy(),
        "offsets": np.array([0, 2, 2, 5]),
        "wild offsets": np.array([3, 99, 1, -1]),
    }
    sizes = {"shape": np.array([4, 3]), "count": np.array(4)}
    yield sample(columns, wanted, indices=INDICES, ids=IDS, table=values, **sizes, **tensors)


def tables():
    values, ids = floats(7, 2), np.array([0, 6, 3, 4])
    entries, negative = (co.Entries(co.Dense(name), name) for name in ("ids", "negative"))
    halves = co.Shard("table", 4), co.Shard("table", 3, 8)
    dealt = values[[0, 4, 1, 5, 2, 6, 3]]
    clipped = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1)
    present = co.Entries(co.Dense("ids"), "ids", ("flags",))
    columns = [
        co.Column(entries, co.Table(halves, 2)),
        co.Column(entries, co.Table(halves, 2, "mod")),
        co.Column(entries, table_of(values, max_norm=1.0)),
        co.Column(negative, table_of(values, wraps=True)),
        co.Column(present, table_of(values), default_id=5),
    ]
    wanted = [values[ids], dealt[ids], clipped[ids], values[ids], values[[0, 5, 3, 5]]]
    tensors = {"negative": ids - 7, "flags": np.array([True, False, True, False])}
    yield sample(columns, wanted, ids=ids, table=values, **tensors)


def groups():
    values, ids, x, matrix = floats(7, 2), np.array([[0], [6], [3]]), floats(3, 5), floats(5, 2)
    column = co.Column(co.Entries(co.Dense("ids"), "ids"), table_of(values))
    flat = co.Part(column, (Move("ensure", (-1, 1, 2)), Move("squeeze", (1,))))
    stacked = co.Group((flat, flat), "stack", 1, moves=(Move("reshape", (KEEP, REST)),))
    first = te.View(te.Slice("x", -1, None, 1), (Move("squeeze", (1,)),))
    numeric = co.Part(co.Numeric(first, (Move("expand", (-1,)),)))
    product = co.Part(co.Numeric("x", (), tuple(matrix.ravel().tolist()), 2))
    rows = values[ids[:, 0]]
    yield sample(
        [co.Group((stacked, numeric), "concat", -1), co.Group((flat, product), bias=(1.0, 2.0))],
        [np.hstack([rows, rows, x[:, :1]]), rows + x @ matrix + np.float32([1, 2])],
        ids=ids,
        x=x,
        table=values,
    )


def products():
    ids, x, matrix = np.array([[1, 1], [3, 9], [0, 2]]), floats(3, 2), floats(14, 70)
    bags, first = co.Entries(co.Dense("ids", (), -1), "ids"), te.Slice("ids", 1, 0, 1)
    single = co.Column(co.Entries(co.Dense(first, (), -1), first), co.OneHot(4, True))
    values = [
        co.Column(bags, co.OneHot(4), "max"),
        co.Numeric("x"),
        co.Column(bags, co.OneHot(4)),
        single,
    ]
    group = co.Group(tuple(map(co.Part, values)), "concat", 1)
    hot = ids[..., None] == np.arange(4)
    joined = np.hstack([hot.max(1), x, hot.sum(1), hot[:, 0]])
    outputs = [group, replace(group, matrix="matrix")]
    yield sample(outputs, [joined, joined @ matrix], ids=ids, x=x, matrix=matrix)


def expressions():
    n, x = np.array([-7, 0, 5, 2**32 + 1]), np.float32([-1.5, 0, 2.9, 3])
    three, words = ex.Literal(3), texts([b"x" * length for length in FINGERPRINTS])
    cases = {ex.Apply(op, ("n", three)): [run(v, 3) for v in n] for op, run in ex.OPERATORS.items()}
    cases |= {
        ex.Apply("Select", ("n", three, ex.Apply("Int32", ("n",)))): [3, 0, 3, 3],
        ex.Truncated("x", "int32"): [-1, 0, 2, 3],
        ex.Buckets("x", (-2.0, 0.0, 3.0)): [1, 2, 2, 3],
        ex.Spread(ex.Buckets("n", (1.0,)), 2, 10): [0, 10, 1, 11],
        ex.Find("n", ex.Vocabulary.of([5, -7], [1, 2], False), 9): [2, 9, 1, 9],
        ex.Find(ex.Decimal("n"), ex.Vocabulary.of([b"-7", b"0"], [1, 2], True), 9): [1, 2, 9, 9],
        ex.Apply("Equal", (ex.Decimal("n"), ex.Word(b"5"))): [0, 0, 1, 0],
        ex.Hash("words", 1000): list(FINGERPRINTS.values()),
        # The example in the appendix of the SipHash paper.
        ex.Hash("message", 1000, (0x0706050403020100, 0x0F0E0D0C0B0A0908)): [
            0xA129CA6149BE45E5 % 1000
        ],
    }
    tensors = {"n": n, "x": x, "words": words, "message": texts([bytes(range(15))])}
    yield sample(list(map(numbers, cases)), list(cases.values()), **tensors)


def crosses():
    features = tuple(co.Entries(co.Dense(name, (), -1), name) for name in ("a", "b"))
    cross = co.Cross(features, 956888297470)
    tensors = {"a": np.array([[1, 2], [3, 4]]), "b": texts([[b"x"], [b"yy"]])}
    # As TensorFlow's SparseCross gives them.
    yield sample([numbers(ex.CrossHash(cross, 1000))], [[859, 569, 411, 532]], **tensors)


def samples():
    for family in (widths, narrow_tables, layouts, tables, groups, products):
        yield from family()
    for family in (expressions, crosses, strings, examples):
        yield from family()
