"""Says why each kind of work that takes over a tenth of a result's time is still there."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from opweld.backend import NodeTime, OpProfile
from opweld.catalogue import CATALOGUE
from opweld.report.schema import Hotspot, PassReport
from opweld.report.text import counted

_LEAST_SHARE = 0.1
_MOST_OPS_NAMED = 3
_MOST_MISSES_QUOTED = 2


@dataclass(frozen=True)
class _Work:
    name: str
    # Searched for in an op's type.
    ops: str
    reason: str
    advice: str
    # The families of passes that fuse such work.
    families: tuple[str, ...] = ()


_SMALLER = "Fewer or narrower layers, or shorter sequences, would make it less."
_UNFUSED = "They run one by one, outside opweld's fused ops."
_RECIPE = "A faster op of your own can take their place; for TensorFlow, with a recipe."
_LOOP = _Work(
    "A loop",
    "^(Stateless)?While$|^(Loop|Scan)$",
    "The runtime runs its body op by op, for each step.",
    "Fewer steps would make it less, such as by sending sequences with less padding.",
    ("gru", "recurrent", "bags"),
)
# The first that matches counts.
_KINDS = (
    _Work(
        "Fused lookups",
        "^KP.*Embedding|^Opweld.*(Column|Bag|Lookup)",
        "They are fused already: what remains is finding each id's row and reading it.",
        "Fewer features, shorter lists or narrower embeddings would make it less.",
    ),
    _Work(
        "Fused layers",
        "^Opweld|^KP|^_?Xla",
        "They are fused already: what remains is the model's own arithmetic.",
        _SMALLER,
    ),
    _LOOP,
    _Work(
        "Parsing",
        "^Parse|^Decode",
        "The signature takes serialized records, which are decoded for each request.",
        "A signature that takes tensors would not need it.",
    ),
    _Work(
        "String handling",
        "String|Regex|LookupTable|Substr|Unicode|LabelEncoder",
        f"These ops split, hash or look up features. {_UNFUSED}",
        "Sending integer ids instead would avoid them.",
        ("columns",),
    ),
    _Work(
        "Matrix products",
        "MatMul|Gemm|Einsum|Conv(?!ert)|^(Block)?(LSTM|GRU)|Attention",
        "This is the model's own arithmetic, in the runtime's kernels.",
        _SMALLER,
        ("dense",),
    ),
    _Work(
        "Ranking",
        "TopK|Sort",
        "Every candidate's score is visited to find the best.",
        "Fewer candidates or a smaller k would make it less.",
    ),
    _Work(
        "Lookups and sparse data",
        "Gather|Scatter|Sparse|Segment|Ragged|Unique|^Where$|NonZero|OneHot|Bucketize",
        f"These ops select, index or pool entries. {_UNFUSED}",
        "Fewer features or shorter lists would make it less.",
        ("columns",),
    ),
    _Work(
        "Moving data",
        "Concat|Pack|pack|Split|Slice|Transpose|Tile|Pad|Reshape|Expand|[sS]queeze|Reverse|Broadcast",
        f"These ops only copy or rearrange values. {_UNFUSED}",
        "Inputs and layers laid out as the next layer needs them would avoid some.",
        ("dense",),
    ),
    _Work("Other ops", "", _UNFUSED, _RECIPE, ("dense",)),
)


@dataclass
class _Spent:
    by_op: Counter[str] = field(default_factory=Counter)
    nodes: set[str] = field(default_factory=set)


def hotspots(
    profiles: Mapping[int | None, Sequence[OpProfile]], passes: Sequence[PassReport]
) -> list[Hotspot]:
    """Each kind once, at the batch size at which its share is the largest."""
    found = [spot for batch, ops in profiles.items() for spot in _hotspots(batch, ops, passes)]
    largest = {spot.work: spot for spot in sorted(found, key=lambda spot: spot.share)}
    for spot in found:
        largest[spot.work].ops = list(dict.fromkeys([*largest[spot.work].ops, *spot.ops]))
    return sorted(largest.values(), key=lambda spot: -spot.share)


def _hotspots(
    batch: int | None, ops: Sequence[OpProfile], passes: Sequence[PassReport]
) -> Iterator[Hotspot]:
    spent: dict[_Work, _Spent] = defaultdict(_Spent)
    for op in ops:
        kind = next(kind for kind in _KINDS if re.search(kind.ops, op.op))
        for node in op.nodes or [NodeTime("", 1, op.microseconds)]:
            entry = spent[_LOOP if node.runs > 1 else kind]
            entry.by_op[op.op] += round(node.microseconds * 1000)
            entry.nodes.add(node.name)
    total = sum(entry.by_op.total() for entry in spent.values())
    for kind, entry in spent.items():
        if entry.by_op.total() > _LEAST_SHARE * total:
            ranked = enumerate(entry.by_op.most_common())
            named = [op for n, (op, t) in ranked if n < _MOST_OPS_NAMED or t > _LEAST_SHARE * total]
            causes = [cause for report in passes for cause in _causes(kind, entry, report)]
            yield Hotspot(
                work=kind.name,
                ops=named,
                share=entry.by_op.total() / total,
                batch=batch,
                reason=" ".join([kind.reason, *dict.fromkeys(causes)]),
                advice=kind.advice,
            )


def _causes(kind: _Work, spent: _Spent, report: PassReport) -> Iterator[str]:
    """What the pass's own account says about these nodes."""
    is_related = CATALOGUE[report.name].family in kind.families
    subject = f"The pass {report.name}"
    if is_related and (report.status == "left_out" or report.left_out_sites):
        where = "" if report.status == "left_out" else " in places"
        yield f"{subject} was left out{where}: see its warning."
    elif is_related and report.status == "not_chosen" and CATALOGUE[report.name].default:
        yield f"{subject} did not pay in the timings, so it was not chosen."
    elif is_related and report.status == "not_applicable" and "target" in (report.reason or ""):
        yield f"With --target {CATALOGUE[report.name].targets[0]}, some of it may be fused."
    # A loop or a column is missed as a whole, under a name that need not be a slow node's.
    is_whole = is_related and "dense" not in kind.families
    misses = [miss for miss in report.misses if is_whole or spent.nodes.intersection(miss.nodes)]
    for miss in misses[:_MOST_MISSES_QUOTED]:
        places = f"{counted(miss.count, 'place')} alone (at {miss.nodes[0]})"
        yield f"{subject} left {places}: {miss.reason.rstrip('.')}."
