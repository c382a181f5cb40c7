"""Which passes a job may run. All but Kunpeng's run in the catalogue's order."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from opweld.catalogue import CATALOGUE, KUNPENG
from opweld.config import Config
from opweld.errors import ConfigError
from opweld.passes import Format, Pass

RECIPES = "recipes"
XLA = "xla"
_FORMAT_NAMES = {"tensorflow": "TensorFlow", "onnx": "ONNX"}

# Names of passes.
Steps = tuple[str, ...]


@dataclass(frozen=True)
class Plan:
    steps: Steps
    # Further passes that only the search turns on.
    optional: Steps
    searched: bool
    options: Mapping[str, Mapping[str, Any]]
    # Passes that were asked for, by name or by default, each with the reason that it cannot run.
    inapplicable: Mapping[str, str]


def make_plan(config: Config, model_format: Format, has_recipes: bool = False) -> Plan:
    if config.target == "onnxruntime" and model_format != "onnx":
        raise ConfigError("the onnxruntime target is for ONNX models; for TensorFlow, use native")
    obstacles = {name: _obstacle(entry, config, model_format) for name, entry in CATALOGUE.items()}
    if config.passes is None:
        wanted = {name for name, entry in CATALOGUE.items() if entry.default} - {RECIPES}
    else:
        wanted = {entry.name for entry in config.passes}
    wanted |= {name for name, entry in CATALOGUE.items() if model_format in entry.on_load}
    if has_recipes:
        if obstacle := obstacles[RECIPES]:
            raise ConfigError(f"the pass that applies recipes {obstacle}")
        wanted.add(RECIPES)
    usable = {name for name, obstacle in obstacles.items() if not obstacle}
    searched = config.benchmark and config.passes is None and config.target != "kunpeng"
    with_xla = searched and config.target != "portable"
    return Plan(
        steps=_as_named(ordered(_with_needs(wanted & usable, usable)), config),
        optional=ordered(name for name in usable if with_xla and CATALOGUE[name].family == XLA),
        searched=searched,
        options={entry.name: entry.options for entry in config.passes or ()},
        inapplicable={name: why for name, why in obstacles.items() if why and name in wanted},
    )


def _obstacle(entry: Pass, config: Config, model_format: Format) -> str | None:
    if model_format not in entry.formats:
        return f"does not apply to {_FORMAT_NAMES[model_format]} models"
    if config.target not in entry.targets:
        return f"does not apply to the {config.target} target"
    return None


def _with_needs(names: set[str], usable: set[str]) -> set[str]:
    needs = {need for name in names for need in CATALOGUE[name].needs} & usable
    return names if needs <= names else _with_needs(names | needs, usable)


def ordered(names: Iterable[str]) -> Steps:
    chosen = set(names)
    return tuple(name for name in CATALOGUE if name in chosen)


def _as_named(steps: Steps, config: Config) -> Steps:
    """Puts Kunpeng's passes in the config's order, since the first to match a column takes it."""
    named = dict.fromkeys(entry.name for entry in config.passes or ())
    rivals = [name for name in named if name in steps and CATALOGUE[name].family == KUNPENG]
    in_turn = iter(rivals)
    return tuple(next(in_turn) if name in rivals else name for name in steps)


def without(steps: Steps, dropped: Collection[str]) -> Steps:
    """Also leaves out whatever needs a dropped pass."""
    gone = set(dropped)
    for name in steps:
        if gone.intersection(CATALOGUE[name].needs):
            gone.add(name)
    return tuple(name for name in steps if name not in gone)


def families(steps: Iterable[str]) -> list[str]:
    """A user's recipes are applied whether or not they pay, so they are in no family."""
    found = (CATALOGUE[name].family for name in steps if name != RECIPES)
    return list(dict.fromkeys(family for family in found if family))


def without_families(steps: Steps, dropped: Collection[str]) -> Steps:
    return without(steps, [name for name in steps if set(families([name])) & set(dropped)])
