"""Loads the user's model, and records how it behaves."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from opweld.backend import Hints, Model, Sample, Source, backend_for
from opweld.config import Config
from opweld.errors import ModelError
from opweld.measure.probes import probes
from opweld.measure.reference import Reference
from opweld.measure.verify import FEWEST_SAMPLES
from opweld.measure.workload import Workload, choose_workload
from opweld.pipeline.candidates import NOT_A_BUG
from opweld.sharing.layouts import Layout
from opweld.sources import Limits

_log = logging.getLogger(__name__)
_SPARE_SEEDS = range(100, 105)


def load(
    source: Source,
    config: Config,
    scratch: Path,
    op_libraries: Sequence[Path],
    limits: Limits | None = None,
) -> Model:
    backend = backend_for(source)
    try:
        return backend.load(source, config, scratch, op_libraries, limits)
    except NOT_A_BUG:
        raise
    except Exception as error:
        # A damaged graph can break a loader in more ways than it has checks.
        raise ModelError(f"the model cannot be read: {type(error).__name__}: {error}") from error


@dataclass
class Baseline:
    workload: Workload | None = None
    warnings: list[str] = field(default_factory=list)


def record(
    reference: Reference,
    model: Model,
    own: Sequence[Sample],
    config: Config,
    layouts: Mapping[str, Layout] | None = None,
) -> Baseline:
    """Runs the original on every sample, and chooses the requests to time."""
    sampler = backend_for(reference.source).sampler(model)
    baseline = Baseline(warnings=list(sampler.warnings))
    layouts = {name: (layouts or {}).get(name, Layout()) for name in model.signatures}
    accepted = reference.record(own)
    hints: dict[str, Mapping[str, Hints]] = {}
    adversarial: list[Sample] = []
    for name in model.signatures:
        try:
            generated, hints[name] = sampler.checks(name), sampler.hints(name)
        except NOT_A_BUG:
            raise
        except Exception as error:
            _log.info("No requests could be generated", exc_info=True)
            baseline.warnings.append(f"No requests could be generated for {name!r}: {error!r}")
        else:
            plain = [sample for sample in generated if not sample.probe]
            ran = reference.record([*plain, *_with_users(plain, layouts[name])])
            accepted += ran + reference.record(_more_like(ran))
            adversarial += [sample for sample in generated if sample.probe]
    reference.require_running()
    if config.benchmark:
        running = [name for name in hints if any(s.signature == name for s in accepted)]
        requests = [sample for sample in accepted if sample.origin == "requests"]
        baseline.workload = choose_workload(
            reference, model.signatures, requests, sampler, running, config.batch_sizes, layouts
        )
        if baseline.workload is None:
            baseline.warnings.append("Nothing was timed, as the original ran no typical request.")
    # Last, since they may leave the original in any state.
    reference.record(adversarial)
    for name in model.signatures:
        reference.record(probes([s for s in accepted if s.signature == name], hints.get(name, {})))
    baseline.warnings += _faults(reference, len(own))
    return baseline


def _with_users(samples: Sequence[Sample], layout: Layout) -> Iterator[Sample]:
    """Each generated row is another user's, which is only one of the kinds of ranking request."""
    for sample in samples if layout else ():
        if sample.origin == "generated" and layout.rows(sample.feeds) > 2:
            variants = layout.variants(sample.feeds)
            changed = (
                v
                for v in variants
                if not all(map(np.array_equal, v.values(), sample.feeds.values()))
            )
            yield from (Sample(sample.signature, feeds, "generated") for feeds in changed)


def _more_like(ran: Sequence[Sample]) -> Iterator[Sample]:
    """The graph may take only one size or rank without saying so, which leaves few samples."""
    for sample in ran if len(ran) < FEWEST_SAMPLES else ():
        for seed in _SPARE_SEEDS:
            if sample.redraw:
                yield replace(sample, feeds=sample.redraw(seed))


def _faults(reference: Reference, requests: int) -> list[str]:
    faults = [
        f"A generated request was skipped, because on the original {crash}"
        for crash in reference.crashes
    ]
    if refused := reference.refused_requests():
        number, reason = next(iter(refused.items()))
        faults.append(
            f"The original refuses {len(refused)} of your {requests} requests, and so does the "
            f"result. Request {number}: {reason}"
        )
    return faults
