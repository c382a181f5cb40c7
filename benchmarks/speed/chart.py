"""Draws the speed-ups as dots on a logarithmic axis, one panel for each batch size."""

import math
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Template

from benchmarks.speed.cases import BATCHES, ONNX, SLIM, XLA, Result

_COLORS = {
    **{XLA: "#8a93a3", ONNX: "#d98a1f", SLIM: "#c9484d"},
    **{"native": "#2459d6", "portable": "#1a9c6b", "onnxruntime": "#a557c9"},
}
_PANEL_WIDTH = 340


def draw(results: Mapping[str, Result]) -> str:
    rows = {name: result.speedups for name, result in results.items()}
    values = [1, *(value for row in rows.values() for series in row.values() for value in series)]
    low, high = math.log2(min(values)) - 0.5, math.log2(max(values)) + 0.5
    powers = range(math.ceil(low), math.floor(high) + 1)
    text = Path(__file__).with_name("chart.svg.jinja").read_text("utf-8")
    return Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        rows=rows,
        batches=BATCHES,
        colors=_COLORS,
        panel=_PANEL_WIDTH,
        ticks=[2.0**power for power in powers if len(powers) < 8 or power % 2 == 0],
        position=lambda value: round((math.log2(value) - low) / (high - low) * _PANEL_WIDTH, 1),
    )
