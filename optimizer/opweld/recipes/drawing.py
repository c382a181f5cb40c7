"""Draws a pattern as an SVG, top to bottom. A constant is written into the op that reads it."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opweld.recipes.schema import PatternFile, node_name

_ROW, _HEIGHT, _GAP, _MARGIN, _LETTER = 68, 38, 16, 20, 7
_LONGEST_LABEL = 32
_FILLS = {"input": "#dbeafe", "weight": "#fef3c7", "op": "#f3f4f6", "result": "#dcfce7"}


@dataclass(eq=False)
class _Box:
    """A node or, without a title, the place where an edge crosses a row."""

    title: str = ""
    detail: str = ""
    tooltip: str = ""
    kind: str = "op"
    row: int = 0
    x: float = 0
    above: list["_Box"] = field(default_factory=list)

    @property
    def width(self) -> int:
        return _LETTER * max(len(self.title), len(self.detail)) + 24 if self.title else 0

    @property
    def top(self) -> int:
        return _MARGIN + self.row * _ROW


def drawing_path(pattern: Path) -> Path:
    return pattern.parent / f"{pattern.name if pattern.suffix == '.svg' else pattern.stem}.svg"


def draw(pattern: PatternFile) -> str:
    boxes = _boxes(pattern)
    _assign_rows(boxes)
    boxes += _route_long_edges(boxes)
    _assign_columns(boxes)
    width = round(max(box.x + box.width / 2 for box in boxes)) + _MARGIN
    height = max(box.top for box in boxes) + _HEIGHT + _MARGIN
    size = {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    font = {"font-family": "monospace", "font-size": "11.5", "text-anchor": "middle"}
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", **size, **font})
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    for box in boxes:
        _draw_edges(svg, box)
    for box in boxes:
        if box.title:
            _draw_box(svg, box)
    indent(svg)
    return tostring(svg, encoding="unicode") + "\n"


def _boxes(pattern: PatternFile) -> list[_Box]:
    """Operands first."""
    constants = {node.name: str(node.attrs.get("value")) for node in pattern.constants}
    results = set(map(node_name, pattern.results))
    boxes = {
        entry.name: _Box(
            _short(entry.name),
            entry.dtype,
            entry.source or entry.name,
            "weight" if entry.weight else "input",
        )
        for entry in pattern.inputs
    }
    for node in pattern.nodes:
        if node.name not in constants:
            operands = list(map(node_name, node.inputs))
            details = [constants[name] for name in operands if name in constants]
            details += [f"{key}={value}" for key, value in node.attrs.items()]
            boxes[node.name] = _Box(
                _short(node.op),
                _short(" ".join(details)),
                f"{node.name} = {node.op}({', '.join([*node.inputs, *details])})",
                "result" if node.name in results else "op",
                above=[boxes[name] for name in operands if name in boxes],
            )
    return list(boxes.values())


def _short(text: str, most: int = _LONGEST_LABEL) -> str:
    """XML has no way to write most control characters."""
    shown = "".join(letter if letter.isprintable() else "?" for letter in text[: most + 1])
    return shown if len(shown) <= most else f"{shown[: most - 1]}…"


def _assign_rows(boxes: list[_Box]) -> None:
    """Each box goes just above its highest user."""
    for box in reversed(boxes):
        for operand in box.above:
            operand.row = min(operand.row, box.row - 1)
    highest = min(box.row for box in boxes)
    for box in boxes:
        box.row -= highest


def _route_long_edges(boxes: list[_Box]) -> list[_Box]:
    """Reserves a lane in each row that an edge crosses. Edges from one box share it."""
    lanes: dict[_Box, list[_Box]] = {box: [box] for box in boxes}
    for box in boxes:
        for position, operand in enumerate(box.above):
            lane = lanes[operand]
            while lane[-1].row < box.row - 1:
                lane.append(_Box(row=lane[-1].row + 1, above=[lane[-1]]))
            box.above[position] = lane[box.row - 1 - operand.row]
    return [crossing for lane in lanes.values() for crossing in lane[1:]]


def _assign_columns(boxes: list[_Box]) -> None:
    """From the bottom up, each box goes as near to its users as its neighbours allow."""
    rows: dict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    wishes: dict[_Box, list[float]] = defaultdict(list)
    for _, row in sorted(rows.items(), reverse=True):
        for box in row:
            box.x = fmean(wishes[box] or [0])
        row.sort(key=lambda box: box.x)
        middle = fmean(box.x for box in row)
        for left, right in pairwise(row):
            right.x = max(right.x, left.x + (left.width + right.width) / 2 + _GAP)
        drift = fmean(box.x for box in row) - middle
        for box in row:
            box.x -= drift
            for position, operand in enumerate(box.above):
                wishes[operand].append(_port(box, position))
    leftmost = min(box.x - box.width / 2 for box in boxes)
    for box in boxes:
        box.x += _MARGIN - leftmost


def _port(box: _Box, position: int) -> float:
    return box.x + box.width * ((position + 1) / (len(box.above) + 1) - 0.5)


def _draw_edges(svg: Element, box: _Box) -> None:
    for position, operand in enumerate(box.above):
        start, end = operand.top + _HEIGHT, box.top
        middle, x = (start + end) // 2, _port(box, position)
        path = f"M{operand.x:.0f},{start} C{operand.x:.0f},{middle} {x:.0f},{middle} {x:.0f},{end}"
        onward = "" if box.title else f" v{_HEIGHT}"
        SubElement(svg, "path", d=path + onward, fill="none", stroke="#6b7280")


def _draw_box(svg: Element, box: _Box) -> None:
    group = SubElement(svg, "g", transform=f"translate({box.x:.0f},{box.top})")
    SubElement(group, "title").text = _short(box.tooltip, 500)
    frame = {"x": -box.width // 2, "width": box.width, "height": _HEIGHT, "rx": 6}
    SubElement(
        group,
        "rect",
        {k: str(v) for k, v in frame.items()},
        fill=_FILLS[box.kind],
        stroke="#6b7280",
    )
    title = SubElement(group, "text", {"font-weight": "bold"}, y="16" if box.detail else "23")
    title.text = box.title
    SubElement(group, "text", y="31", fill="#4b5563").text = box.detail
