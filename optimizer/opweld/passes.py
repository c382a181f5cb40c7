"""What a pass is: its catalogue entry, and the context it runs in."""

import importlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import create_model

from opweld.strict import StrictModel

Target = Literal["onnxruntime", "native", "portable", "kunpeng"]
Format = Literal["tensorflow", "onnx"]
# The largest constant that folding creates, unless the config says otherwise.
FOLDED_BYTES = 1 << 20
ALL_TARGETS: tuple[Target, ...] = get_args(Target)


@dataclass(frozen=True)
class Miss:
    """A place that nearly matched."""

    node: str
    reason: str


def _everywhere(site: str) -> bool:
    return True


@dataclass
class PassContext:
    """A pass's settings, and its account of what it did."""

    target: Target = "native"
    options: Mapping[str, Any] = field(default_factory=dict)
    recipes: Sequence[Path] = ()
    rewrites: Counter[str] = field(default_factory=Counter)
    misses: list[Miss] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The places that the pass rewrote, in order, and those that it must leave as they are.
    sites: list[str] = field(default_factory=list)
    allows: Callable[[str], bool] = _everywhere

    def claim(self, site: str) -> bool:
        """Whether the pass may rewrite `site`, a node's name. Ask just before the first edit."""
        allowed = self.allows(site)
        if allowed:
            self.sites.append(site)
        return allowed

    def rewrote(self, what: str, count: int = 1) -> None:
        """Counts rewrites of one kind, such as "hashed columns fused"."""
        if count:
            self.rewrites[what] += count

    def missed(self, node: str, reason: str) -> None:
        self.misses.append(Miss(node, reason))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Pass:
    """A catalogue entry. Code is named, not imported, so that listing passes needs no TensorFlow.

    `tensorflow` and `onnx` name modules below `opweld.tf.passes` and `opweld.onnx.passes`, each
    with a `run(model, context)`; `module:function` picks another function, and a leading dot
    starts from the package above.
    """

    name: str
    summary: str
    tensorflow: str | None = None
    onnx: str | None = None
    targets: tuple[Target, ...] = ALL_TARGETS
    # Whether it runs when the config names no passes.
    default: bool = True
    # Passes that must have run first, and are added if the config leaves them out.
    needs: tuple[str, ...] = ("canonicalize",)
    # The benchmark turns a family on and off as a whole. Clean-up has none: it always stays.
    family: str | None = None
    # Option name -> (type, pydantic Field).
    options: Mapping[str, Any] = field(default_factory=dict)
    # Formats whose loader has already done this pass's work.
    on_load: tuple[Format, ...] = ()

    @property
    def formats(self) -> tuple[Format, ...]:
        return self.on_load or tuple(name for name in get_args(Format) if getattr(self, name))

    def options_schema(self) -> type[StrictModel]:
        return create_model(f"{self.name}_options", __base__=StrictModel, **self.options)

    def apply(
        self,
        model: Any,
        target: Target = "native",
        options: Mapping[str, Any] | None = None,
        recipes: Sequence[Path] = (),
        allows: Callable[[str], bool] = _everywhere,
    ) -> PassContext:
        """Rewrites `model` in place."""
        settings = self.options_schema().model_validate(options or {}).model_dump()
        context = PassContext(target, settings, recipes, allows=allows)
        if self.on_load:
            return context
        package = {"tensorflow": "opweld.tf.passes", "onnx": "opweld.onnx.passes"}[model.format]
        module, _, function = getattr(self, model.format).partition(":")
        getattr(importlib.import_module(f".{module}", package), function or "run")(model, context)
        model.prune()
        return context
