"""Draws small graphs full of twins, identities and near misses, and compares the outputs."""

import math
import random

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.onnx_graphs import assert_same, draw_feeds, parse, rewritten, session

SIZES = ({"N": 2, "M": 3}, {"N": 1, "M": 4}, {"N": 3, "M": 1}, {"N": 2, "M": 2})
INPUTS = "float[N,M,2] x, float[N,1,2] z, float[2,2] q, float s, bool p"


class Drawing:
    """Keeps an example of each value for each of `SIZES`, so that only valid nodes are added."""

    def __init__(self, rng):
        self.rng = rng
        self.lines = []
        shapes = {"x": ("N", "M", 2), "z": ("N", 1, 2), "q": (2, 2), "s": ()}
        self.shapes = {
            name: [tuple(sizes.get(dim, dim) for dim in shape) for sizes in SIZES]
            for name, shape in shapes.items()
        }
        self.steps = []

    def emit(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        return f"v{len(self.lines) - 1}"

    def constant(self, kind, shape, values):
        dims = f"[{','.join(map(str, shape))}]" if shape else ""
        return self.emit(f"Constant<value = {kind}{dims} {{{','.join(map(str, values))}}}>()")

    def integers(self, values):
        return self.constant("int64", [len(values)], values)

    def pick(self):
        return self.rng.choice(list(self.shapes)[-6:])

    def step(self):
        """Repeats an earlier step as often as it makes a twin likely."""
        if self.steps and self.rng.random() < 0.25:
            build, shapes = self.rng.choice(self.steps)
        else:
            kinds = [self.unary, self.binary, self.neutral, self.transpose, self.slice]
            try:
                build, shapes = self.rng.choice([*kinds, self.reshape, self.expand])(self.pick())
            except ValueError:
                return
        self.steps.append((build, shapes))
        self.shapes[self.emit(build())] = shapes

    def unary(self, x):
        op = self.rng.choice(["Neg", "Relu", "Abs", "Identity", "LeakyRelu<alpha = 0.5>"])
        return lambda: f"{op}({x})", self.shapes[x]

    def binary(self, x):
        op, y = self.rng.choice(["Add", "Sub", "Mul", "Max"]), self.pick()
        return lambda: f"{op}({x}, {y})", list(
            map(np.broadcast_shapes, self.shapes[x], self.shapes[y])
        )

    def neutral(self, x):
        op, shape = (
            self.rng.choice(["Add", "Sub", "Mul", "Div"]),
            self.rng.choice([(), (1,), (2,), (1, 1), (2, 1)]),
        )
        # Dividing by no zero keeps the sign of zero out of the outputs.
        fills = self.rng.choice([[1], [1, 2]] if op == "Div" else [[0], [1], [0, 1]])
        values = [self.rng.choice(fills) for _ in range(math.prod(shape))]
        order = 1 if op == "Div" else self.rng.choice([1, -1])

        def build():
            return f"{op}({', '.join([x, self.constant('float', shape, values)][::order])})"

        return build, [np.broadcast_shapes(have, shape) for have in self.shapes[x]]

    def transpose(self, x):
        order = list(range(len(self.shapes[x][0])))
        if not order:
            raise ValueError
        if self.rng.random() < 0.5:
            self.rng.shuffle(order)
        shapes = [tuple(shape[axis] for axis in order) for shape in self.shapes[x]]
        return lambda: f"Transpose<perm = {order}>({x})", shapes

    def slice(self, x):
        rank = len(self.shapes[x][0])
        axis, step = self.rng.randrange(-rank, rank), self.rng.choice([1, 1, 1, 2])
        start, end = self.rng.choice([0, 0, -2, -9]), self.rng.choice([1, 2, 3, 2**63 - 1])
        index = (slice(None),) * (axis % rank) + (slice(start, end, step),)
        shapes = [np.empty(shape)[index].shape for shape in self.shapes[x]]
        if any(0 in shape for shape in shapes):
            raise ValueError
        bounds = [start], [end], [axis], [step]
        return lambda: f"Slice({x}, {', '.join(map(self.integers, bounds))})", shapes

    def target(self, x, literals):
        """A shape operand of literals and of some value's dimensions, and what it will hold."""
        like = self.rng.choice([x, self.pick()])
        axes = list(range(len(self.shapes[like][0]))) or [None]
        if self.rng.random() < 0.3:
            self.rng.shuffle(axes)
        axes = [*axes, None][: self.rng.randint(max(len(axes) - 1, 1), len(axes) + 1)]
        entries = [
            (None, self.rng.choice(literals))
            if axis is None or self.rng.random() < 0.3
            else (axis, None)
            for axis in axes[:4]
        ]

        def part(axis, literal):
            if axis is None:
                return self.integers([literal])
            return self.emit(f"Gather({self.emit(f'Shape({like})')}, {self.integers([axis])})")

        def build():
            return self.emit(f"Concat<axis = 0>({', '.join(part(*entry) for entry in entries)})")

        return build, [
            [n if a is None else shape[a] for a, n in entries] for shape in self.shapes[like]
        ]

    def reshape(self, x):
        build, targets = self.target(x, [-1, 0, 1, 2])
        shapes = []
        for have, want in zip(self.shapes[x], targets, strict=True):
            kept = [n or (*have, *[0] * 4)[axis] for axis, n in enumerate(want)]
            shapes.append(np.empty(have).reshape(kept).shape)
        return lambda: f"Reshape({x}, {build()})", shapes

    def expand(self, x):
        build, targets = self.target(x, [1, 1, 2])
        return lambda: f"Expand({x}, {build()})", list(
            map(np.broadcast_shapes, self.shapes[x], targets)
        )


def draw_model(seed, place, opset):
    drawing = Drawing(random.Random(seed))
    while len(drawing.steps) < 14:
        drawing.step()
    computed = list(drawing.shapes)[4:]
    names = [*drawing.rng.sample(computed[:-1], 5), computed[-1]]
    types = [f"float[{','.join('?' * len(drawing.shapes[n][0]))}]".replace("[]", "") for n in names]
    declared = ", ".join(f"{kind} {name}" for kind, name in zip(types, names, strict=True))
    listed, body = ", ".join(names), "\n".join(drawing.lines)
    branch = f"b () => ({declared}) {{ {body} }}"
    text = {
        "graph": f"{{ {body} }}",
        "branch": f"{{ {listed} = If(p) <then_branch = {branch}, else_branch = {branch}> }}",
        "function": f"""{{ {listed} = local.F(x, z, q, s) }}
            function F (x, z, q, s) => ({listed}) {{ {body} }}""",
    }[place]
    return parse(f"g ({INPUTS}) => ({declared}) {text}", opset)


models = st.builds(
    draw_model,
    st.integers(0, 2**32),
    st.sampled_from(["graph", "branch", "function"]),
    st.sampled_from([11, 13, 18]),
)


def runs(original, feeds):
    try:
        original.run(None, feeds)
    except Exception:
        return False
    return True


@settings(max_examples=120)
@given(
    models,
    st.sampled_from(["canonicalize", "fold_constants", "remove_identities", "merge_duplicates"]),
)
def test_outputs_are_unchanged(model, name):
    result, _ = rewritten(model, name)
    original = session(model)
    empty = [draw_feeds(model, {"N": n, "M": m}) for n, m in ((0, 2), (2, 0), (0, 0))]
    requests = [draw_feeds(model, sizes, seed) for seed, sizes in enumerate(SIZES)]
    assert_same(model, result, requests + [feeds for feeds in empty if runs(original, feeds)])


@given(models)
def test_the_result_is_repeatable_and_final(model):
    result, ops = rewritten(model)
    assert rewritten(model)[0] == result
    assert rewritten(result)[1] == ops


@given(st.integers(0, 2**32))
def test_node_order_does_not_matter(seed):
    model = draw_model(seed, "graph", 18)
    shuffled = onnx.ModelProto()
    shuffled.CopyFrom(model)
    del shuffled.graph.node[:]
    shuffled.graph.node.extend(
        random.Random(seed).sample(list(model.graph.node), len(model.graph.node))
    )
    result, ops = rewritten(shuffled)
    assert ops == rewritten(model)[1]
    assert_same(model, result, [draw_feeds(model, sizes) for sizes in SIZES])
