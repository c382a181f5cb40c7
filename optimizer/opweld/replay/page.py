"""A replay's page: one file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from opweld.replay import text
from opweld.replay.schema import Replay
from opweld.replay.tally import Output
from opweld.report.text import speedup

_MOST_PLOTS = 6
_MOST_DECADES = 9
_templates = Environment(
    loader=ChoiceLoader([PackageLoader("opweld.replay"), PackageLoader("opweld.report")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Plot:
    name: str
    # Rows by the size of their error, which each label gives the lower end of.
    bars: dict[str, int]
    # From 0 to 1 on both axes, which run from `low` to `high`.
    points: list[list[float]]
    low: float
    high: float


def render_page(replay: Replay, outputs: Sequence[Output]) -> str:
    drawn = sorted((o for o in outputs if len(o.points)), key=lambda o: -o.errors.differing_rows)
    plots = [_plot(replay, output) for output in drawn[:_MOST_PLOTS]]
    page = _templates.get_template("verify.html")
    return page.render(replay=replay, plots=plots, text=text, speedup=speedup)


def _plot(replay: Replay, output: Output) -> Plot:
    counts = {power: rows for power, rows in output.decades.items() if power is not None}
    top = max(counts, default=0)
    bottom = max(min(counts, default=1), top - _MOST_DECADES + 1)
    bars = {"0": output.decades[None]}
    if smaller := sum(rows for power, rows in counts.items() if power < bottom):
        bars["less"] = smaller
    bars |= {f"1e{power}": counts.get(power, 0) for power in range(bottom, top + 1)}
    values = output.points[:, 1:]
    low, high = float(values.min()), float(values.max())
    points = ((values - low) / (high - low or 1)).tolist()
    name = text.output_name(replay, output.errors.signature, output.errors.name)
    return Plot(name, bars, points, low, high)
