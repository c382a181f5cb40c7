"""The parts of a report that describe the model, and advise its user."""

import os
import platform
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from opweld.backend import Model, Source, TensorSpec
from opweld.pipeline.candidates import Candidate
from opweld.pipeline.plan import RECIPES, XLA, families
from opweld.report.schema import ModelInfo, Report, SignatureInfo, TensorInfo, Timing
from opweld.report.text import BUSY, factor, labelled_timings
from opweld.report.usage import usage
from opweld.sources.formats import external_data

_SLOWER = 0.95
_XLA_FLAG = "--xla_cpu_compilation_enabled"


def model_info(path: Path, source: Source, model: Model) -> ModelInfo:
    signatures = {
        name: SignatureInfo(inputs=_tensors(signature.inputs), outputs=_tensors(signature.outputs))
        for name, signature in model.signatures.items()
    }
    # Links are not followed: a cache may keep the file under its hash.
    name = os.fsencode(Path(os.path.abspath(path)).name).decode(errors="replace")  # noqa: PTH100
    return ModelInfo(name=name, kind=source.kind, tags=list(model.tags), signatures=signatures)


def _tensors(specs: Mapping[str, TensorSpec]) -> dict[str, TensorInfo]:
    return {
        key: TensorInfo(dtype=spec.dtype, shape=None if spec.shape is None else list(spec.shape))
        for key, spec in specs.items()
    }


def most_first(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(Counter(dict(sorted(counts.items()))).most_common())


def libraries(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.glob("lib/*/*"))


def model_bytes(source: Source) -> int:
    files = [source.path, *source.path.rglob("*")]
    if source.kind == "onnx":
        files += [source.path.parent / name for name in external_data(source.path)]
    return sum(file.stat().st_size for file in files if file.is_file())


def disk_bytes(original: Source, result: Candidate) -> dict[str, int]:
    kernels = sum(f.stat().st_size for f in result.folder.glob(f"lib/{platform.machine()}/*"))
    return {"original": model_bytes(original), "optimized": model_bytes(result.source) + kernels}


def advise(report: Report, op_libraries: Sequence[str]) -> None:
    """Adds what follows from the rest of the report. `op_libraries` are the user's own, by name."""
    report.warnings += _warnings(report)
    report.notes += _notes(report)
    report.usage = usage(report, op_libraries, server_flags(report))


def server_flags(report: Report) -> list[str]:
    flags = [_XLA_FLAG] if _has_xla(report) else []
    if report.model.tags != ["serve"]:
        flags.append(f"--saved_model_tags={','.join(report.model.tags)}")
    return flags


def _warnings(report: Report) -> Iterator[str]:
    for entry in report.passes:
        if entry.status == "left_out":
            yield f"The pass {entry.name} was left out: {entry.reason}"
        for site in entry.left_out_sites:
            yield f"The pass {entry.name} was left out at {site.node}: {site.reason}"
        for miss in entry.misses if entry.name == RECIPES else ():
            yield f"{miss.reason} (at {miss.nodes[0]})"
    for check in report.verification.signatures:
        if check.status in ("partial", "unverified"):
            state = "is unverified" if check.status == "unverified" else "is verified in part"
            yield f"The signature {check.name!r} {state}: {check.reason}"
    if _has_xla(report):
        yield f"The result uses XLA. TensorFlow Serving runs it only with {_XLA_FLAG}."
    if any("kunpeng" in library for library in report.libraries):
        yield (
            "The Kunpeng ops were verified with opweld's own kernels, not on a Kunpeng build of "
            "TensorFlow. Do not load libopweld_kunpeng.so on such a build: it has these ops."
        )
    if report.benchmark:
        timings = report.benchmark.timings
        for label, timing in labelled_timings(report.benchmark):
            if _is_slower(timing):
                yield f"The result is slower than the original at {label}."
        for recipe in report.benchmark.recipes:
            if losses := [
                f"{factor(t.speedup)} at {t.label}" for t in recipe.timings if _is_slower(t)
            ]:
                yield (
                    f"The recipe {recipe.recipe} costs time. Against the result without it, this "
                    f"one runs at {', '.join(losses)}."
                )
        timed = {timing.batch for timing in timings}
        if None not in timed and (skipped := set(report.config["batch_sizes"]) - timed):
            yield (
                f"The original refuses the typical request at batch sizes {sorted(skipped)}, "
                "or that request is too large to generate."
            )


def _is_slower(timing: Timing) -> bool:
    return timing.speedup < _SLOWER and not timing.is_within_noise


def _has_xla(report: Report) -> bool:
    applied = [entry for entry in report.passes if entry.status == "applied"]
    by_recipe = any("XLA" in what for entry in applied for what in entry.rewrites)
    return by_recipe or XLA in families(entry.name for entry in applied)


def _notes(report: Report) -> Iterator[str]:
    if report.benchmark and report.benchmark.disturbed:
        yield BUSY
    # What another target would gain is for the user to decide, so it is not left among the passes.
    notes = (note for entry in report.passes for note in entry.notes)
    yield from (note for note in notes if note.startswith("--target"))
    for check in report.verification.signatures:
        if keys := check.stricter_on:
            named = ", ".join(map(repr, keys[:3])) + f" and {len(keys) - 3} more" * (len(keys) > 3)
            yield (
                f"The result refuses some shapes of {named} that contradict the signature "
                f"{check.name!r}, though the original answers them."
            )
    trials = report.search.trials if report.search else []
    deposed = [trial for trial in trials if trial.outcome == "not_chosen" and trial.reason]
    for trial in deposed:
        yield (
            f"The result with {' + '.join(trial.families) or 'clean-up'} was {trial.reason}. If "
            "you serve small batches, leave large ones out of `batch_sizes`."
        )
    yield from (f"In the result, {t.reason}." for t in trials if t.outcome == "chosen" and t.reason)
    for trial in trials if len(trials) > 1 and not deposed else ():
        if trial.outcome == "chosen" and not trial.families:
            result = "the cleaned model" if trial.cleaned else "the model as it was loaded"
            yield f"No fusion made the model faster, so the result is {result}."
