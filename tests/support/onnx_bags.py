"""`EmbeddingBag`s in the shapes that PyTorch's two exporters give them, and requests for them."""

import re
from dataclasses import dataclass

import numpy as np

from tests.support.onnx_graphs import parse, with_weights

ROWS, WIDTH, PADDING = 9, 4, 2
CONSTANTS = f"""int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}, int64 five = {{5}},
    int64 rows = {{{ROWS}}}, int64 padding = {{{PADDING}}}, int64[1] first = {{0}},
    int64[1] second = {{1}}, int64[1] flat = {{-1}}, int64[1] far = {{{2**63 - 1}}},
    bool go = {{1}}, float[1] unit = {{1}}"""
_ZEROS = "zeros () => (float[1,4] z) { z = Constant<value = float[1,4] {0, 0, 0, 0}>() }"
_KEYWORDS = "axis axes to keepdims value body then_branch else_branch float bool int64"
_SHARED = "zero one two five rows padding first second flat far go unit"


def branch(test, then, otherwise):
    """Each side is a whole graph, or nodes that end by giving `r`."""
    sides = [s if "=>" in s[:30] else f"side () => (r) {{ {s} }}" for s in (then, otherwise)]
    return f"If({test}) <then_branch = {sides[0]}, else_branch = {sides[1]}>"


@dataclass(frozen=True)
class Spelling:
    exporter: str = "script"
    mode: str = "sum"
    # "offsets", "closed" for `include_last_offset`, or "matrix".
    form: str = "offsets"
    weighted: bool = False
    opset: int = 18

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    def inputs(self):
        shape = "[B,5]" if self.form == "matrix" else "[N]"
        given = [f"int64{shape} ids", *[f"float{shape} weights"] * self.weighted]
        return given + ["int64[b] offsets"] * (self.form != "matrix")

    def nodes(self):
        """From the inputs and `table` to `pooled`."""
        text = "i = Reshape(ids, flat) size = Shape(i) "
        text += "w = Reshape(weights, flat) " if self.weighted else "w = Expand(unit, size) "
        if self.form == "matrix":
            text += "total = Size(ids) o = Range(zero, total, five) "
        else:
            text += "o = Identity(offsets) "
        if self.form != "closed":
            text += "bounds = Concat<axis = 0>(o, size) "
        elif self.exporter == "padding":
            text += "bounds = ScatterElements(o, flat, size) "
        else:
            text += "bounds = Identity(o) "
        return text + (self._script() if self.exporter == "script" else self._dynamo())

    def _axes(self, op, operand, axis, attributes=""):
        since = 13 if op in ("ReduceSum", "Unsqueeze") else 18
        if self.opset >= since:
            braces = f"<{attributes}>" if attributes else ""
            return f"{op}{braces}({operand}, {('first', 'second')[axis]})"
        return f"{op}<axes = [{axis}]{', ' * bool(attributes)}{attributes}>({operand})"

    def _reduce(self, operand, attributes="", mode=None):
        return self._axes(f"Reduce{(mode or self.mode).title()}", operand, 0, attributes)

    def _script(self):
        scaled = f"ws = Slice(w, s, e) wc = {self._axes('Unsqueeze', 'ws', 1)} x = Mul(found, wc)"
        return f"""ends = Slice(bounds, second, far, first, second)
            length = Shape(ends) count = Gather(length, zero)
            pooled = Loop(count, go) <body = step (int64 n, bool c) => (bool d, float[4] row) {{
                start = Gather(bounds, n) end = Gather(ends, n)
                s = {self._axes("Unsqueeze", "start", 0)} e = {self._axes("Unsqueeze", "end", 0)}
                own = Slice(i, s, e, first) found = Gather(table, own)
                {scaled if self.weighted else "x = Identity(found)"}
                row = {self._reduce("x", "keepdims = 0")} d = Cast<to = 9>(go) }}>"""

    def _dynamo(self):
        count = "Sub(given, one)" if self.form == "closed" else "Identity(given)"
        return f"""found = Gather(table, i) wc = Unsqueeze(w, second) all = Mul(found, wc)
            given = Size(o) count = {count} none = SequenceEmpty() any = Less(zero, count)
            done, list = Loop("", any, zero, none) <body = step (int64 n, bool c, int64 k, sofar)
                    => (bool d, int64 next, longer) {{
                step = CastLike(one, k) next = Add(k, step) d = Less(next, count)
                {self._unpadded() if self.exporter == "padding" else self._sliced()}
                longer = SequenceInsert(sofar, row) }}>
            joined = ConcatFromSequence<axis = 0>(list) pooled = Cast<to = 1>(joined)"""

    def _sliced(self):
        last = "final = Sub(count, one) is_last = Equal(k, final)"
        if self.mode == "mean":
            divided = branch("some", "f = Cast<to = 1>(rest) r = Div(sum, f)", "r = Identity(sum)")
            by_rest = f"""sum = {self._reduce("x", mode="sum")} rest = Sub(size, s)
                some = Greater(rest, zero) q = {divided} """
            either = branch(
                "is_last", f"last () => (q) {{ {by_rest} }}", f"r = {self._reduce('x')}"
            )
            pooled = f"x = Slice(all, s, e) {last} p = {either}"
        elif self.mode == "max":
            either = branch("is_last", "r = Slice(all, s, size)", "r = Slice(all, s, e)")
            pooled = f"{last} x = {either} p = {self._reduce('x')}"
        else:
            pooled = f"x = Slice(all, s, e) p = {self._reduce('x')}"
        return f"""k0 = Reshape(k, flat) k1 = Add(k0, one) k2 = Add(k0, two)
            s = Slice(bounds, k0, k1) e = Slice(bounds, k1, k2) empty = Equal(s, e)
            row = {branch("empty", _ZEROS, f"full () => (p) {{ {pooled} }}")}"""

    def _unpadded(self):
        wrapped = branch("negative", "r = Add(id, rows)", "r = Identity(id)")
        kept = branch(
            "real", "j1 = Reshape(j, flat) r = Concat<axis = 0>(js, j1)", "r = Identity(js)"
        )
        return f"""s = Gather(bounds, k) e = Gather(bounds, next) enters = Less(s, e)
            nothing = Constant<value = int64[0] {{}}>()
            picked, after = Loop("", enters, nothing, s) <body = entry
                    (int64 m, bool c2, int64[?] js, int64 j)
                    => (bool d2, int64[?] more, int64 j2) {{
                id = Gather(i, j) negative = Less(id, zero) plain = {wrapped}
                is_padding = Equal(plain, padding) real = Not(is_padding) more = {kept}
                j2 = Add(j, one) d2 = Less(j2, e) }}>
            many = Size(picked) empty = Equal(many, zero)
            row = {branch("empty", _ZEROS, f"x = Gather(all, picked) r = {self._reduce('x')}")}"""


def numbered(text, number):
    """Gives all values but the shared constants a suffix."""
    kept = set(f"{_SHARED} {_KEYWORDS}".split())
    return re.sub(
        r"\b[a-z][a-z_0-9]*\b", lambda m: m[0] if m[0] in kept else f"{m[0]}_{number}", text
    )


def bag_model(*spellings, edit=lambda text: text):
    """One output for each bag."""
    parts = list(enumerate(spellings))
    inputs = ", ".join(numbered(name, n) for n, spelling in parts for name in spelling.inputs())
    outputs = ", ".join(f"float[?,4] pooled_{n}" for n, _ in parts)
    nodes = " ".join(numbered(edit(spelling.nodes()), n) for n, spelling in parts)
    proto = parse(f"g ({inputs}) => ({outputs}) <{CONSTANTS}> {{ {nodes} }}", spellings[0].opset)
    return with_weights(proto, **{f"table_{n}": (ROWS, WIDTH) for n, _ in parts})


def bag_requests(spellings, count=150, wild=True):
    """Half are as PyTorch takes them. The others have any offsets, ids and numbers of weights."""
    random = np.random.default_rng(0)
    for number in range(count):
        odd_one = random.integers(len(spellings)) if wild and number % 2 else None
        feeds = {}
        for n, spelling in enumerate(spellings):
            odd = n == odd_one
            size, bags = random.integers(8), random.integers(not odd, 5)
            shape = (bags, 5) if spelling.form == "matrix" else (size,)
            feeds[f"ids_{n}"] = random.integers(
                -ROWS * odd, ROWS + (odd and number % 3 == 0), shape
            )
            if spelling.weighted:
                rows = random.integers(8) if odd and number % 5 == 0 else shape[0]
                feeds[f"weights_{n}"] = random.normal(size=(rows, *shape[1:])).astype(np.float32)
            offsets = [0, *np.sort(random.integers(size + 1, size=max(bags - 1, 0)))]
            offsets += [size] * (spelling.form == "closed")
            if spelling.form != "matrix":
                offsets = random.integers(-size - 2, size + 3, bags) if odd else offsets
                feeds[f"offsets_{n}"] = np.array(offsets, np.int64)
        yield feeds


SPELLINGS = [
    Spelling(exporter, mode, form, weighted)
    for exporter in ("script", "dynamo", "padding")
    for mode, weighted in (("sum", False), ("sum", True), ("mean", False), ("max", False))
    for form in ("offsets", "closed", "matrix")
]
