"""Applies lists of passes to copies of the loaded model, and saves the results."""

import itertools
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opweld.backend import Model, Source
from opweld.catalogue import CATALOGUE
from opweld.errors import OpweldError
from opweld.passes import PassContext, Target
from opweld.pipeline.plan import RECIPES, Plan, Steps, families, without
from opweld.report.schema import LeftOutSite, MissGroup, PassReport, Verification

_log = logging.getLogger(__name__)
_numbers = itertools.count(1)
_MOST_MISS_GROUPS = 12
_MOST_NODES_NAMED = 3
# Failures of the input or the machine, which leaving out a pass would only hide.
NOT_A_BUG = (OpweldError, MemoryError, OSError)


@dataclass(frozen=True)
class Rewritten:
    model: Model
    reports: tuple[PassReport, ...] = ()

    @property
    def effective(self) -> Steps:
        """The passes that changed something. Two models that agree in these are the same."""
        return tuple(report.name for report in self.reports if report.status == "applied")


@dataclass
class Candidate:
    """A saved result."""

    folder: Path
    source: Source
    reports: tuple[PassReport, ...]
    effective: Steps
    op_counts: Mapping[str, int]
    verification: Verification | None = None

    @property
    def steps(self) -> Steps:
        return tuple(report.name for report in self.reports)

    @property
    def families(self) -> list[str]:
        return families(self.effective)


@dataclass
class Builder:
    original: Model
    plan: Plan
    target: Target
    scratch: Path
    recipes: Sequence[Path] = ()
    # Whether to keep a copy wherever a family begins, for later lists that start the same way.
    reuse_prefixes: bool = False
    # Passes at fault, each with what went wrong. They are never applied again.
    left_out: dict[str, str] = field(default_factory=dict)
    # By pass: the sites that it claimed when it last ran.
    sites: dict[str, list[str]] = field(default_factory=dict, init=False)
    left_out_sites: dict[str, list[LeftOutSite]] = field(default_factory=dict)
    _only: dict[str, Collection[str] | None] = field(default_factory=dict, init=False)
    _prefixes: dict[Steps, Rewritten] = field(default_factory=dict, init=False)

    def restrict(self, name: str, sites: Collection[str] | None) -> None:
        """From now on the pass rewrites only these sites, or with None, all that are not out."""
        self._only[name] = sites
        self._prefixes = {steps: p for steps, p in self._prefixes.items() if name not in steps}

    def rewrite(self, steps: Steps) -> Rewritten:
        """Starts again without any pass that raises, since it may have left the graph half done."""
        steps = without(steps, self.left_out)
        done = max((n for n in range(len(steps) + 1) if steps[:n] in self._prefixes), default=0)
        start = self._prefixes.get(steps[:done], Rewritten(self.original))
        model, reports = start.model.copy(), start.reports
        # Clean-up leaves some of its work to the recipes' pass, if it knows of any recipes.
        recipes = self.recipes if RECIPES in steps else ()
        for index, name in enumerate(steps[done:], done):
            begins_family = families(steps[: index + 1]) != families(steps[:index])
            if self.reuse_prefixes and begins_family and index > done:
                self._prefixes[steps[:index]] = Rewritten(model.copy(), reports)
            try:
                reports += (self._apply(name, model, recipes),)
            except NOT_A_BUG:
                raise
            except Exception as error:
                _log.info("The pass %s failed", name, exc_info=True)
                self.left_out[name] = f"it failed with {type(error).__name__}: {error}"
                return self.rewrite(steps)
        return Rewritten(model, reports)

    def save(self, rewritten: Rewritten) -> Candidate:
        folder = self.scratch / f"candidate-{next(_numbers)}"
        folder.mkdir()
        source = rewritten.model.save(folder)
        counts = rewritten.model.op_counts()
        return Candidate(folder, source, rewritten.reports, rewritten.effective, counts)

    def account(self, applied: Sequence[PassReport]) -> list[PassReport]:
        """Says what became of every pass of the plan, given those that a result has."""
        reports = {name: self._absence(name) for name in [*self.plan.steps, *self.plan.optional]}
        for name, reason in self.plan.inapplicable.items():
            reports[name] = PassReport(name=name, status="not_applicable", reason=reason)
        reports |= {report.name: report for report in applied}
        return [reports[name] for name in CATALOGUE if name in reports]

    def _absence(self, name: str) -> PassReport:
        if name in self.left_out:
            return PassReport(name=name, status="left_out", reason=self.left_out[name])
        if name not in without((*self.plan.steps, *self.plan.optional), self.left_out):
            return PassReport(name=name, status="left_out", reason="a pass that it needs is out")
        return PassReport(name=name, status="not_chosen", reason="the search did not choose it")

    def _apply(self, name: str, model: Model, recipes: Sequence[Path]) -> PassReport:
        entry, start = CATALOGUE[name], time.perf_counter()
        only, left_out = self._only.get(name), self.left_out_sites.get(name, [])

        def allows(site: str) -> bool:
            return (only is None or site in only) and all(site != out.node for out in left_out)

        context = entry.apply(model, self.target, self.plan.options.get(name), recipes, allows)
        self.sites[name] = list(dict.fromkeys(context.sites))
        groups = _group_misses(context)
        return PassReport(
            name=name,
            status="applied" if context.rewrites or entry.on_load else "no_match",
            rewrites=context.rewrites,
            misses=groups[:_MOST_MISS_GROUPS],
            misses_omitted=sum(group.count for group in groups[_MOST_MISS_GROUPS:]),
            left_out_sites=left_out,
            notes=context.notes,
            seconds=round(time.perf_counter() - start, 3),
        )


def _group_misses(context: PassContext) -> list[MissGroup]:
    nodes = defaultdict(list)
    for miss in dict.fromkeys(context.misses):
        nodes[miss.reason].append(miss.node)
    counts = Counter({reason: len(names) for reason, names in nodes.items()})
    return [
        MissGroup(reason=reason, count=count, nodes=nodes[reason][:_MOST_NODES_NAMED])
        for reason, count in counts.most_common()
    ]
