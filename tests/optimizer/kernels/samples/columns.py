"""Columns plans with their results in NumPy. A tensor's handle is its name."""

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


def sample(outputs, wanted, **tensors):
    def resolve(name):
        dtype = tensors[name].dtype
        return ex.Feature(name, "string" if dtype.kind == "O" else dtype.name)

    groups = [
        co.Group((co.Part(o),)) if isinstance(o, co.Column | co.Numeric) else o for o in outputs
    ]
    plan, names = plan_for(groups, resolve)
    wanted = [np.asarray(want, np.float32) if isinstance(want, list) else want for want in wanted]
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
    for family in (widths, layouts, tables, groups, expressions, crosses):
        yield from family()
