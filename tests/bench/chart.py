"""Bar charts as one SVG file: a panel for each measure, a bar for each system."""

from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path

from tests.bench.report import number
from tests.bench.systems import OURS

COLUMNS = 2
PANEL_WIDTH = 440
NAME_WIDTH = 120
LONGEST_BAR = 240
LINE = 24
MARGIN = 20


def draw(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    panel_height = LINE * (max(map(len, panels.values())) + 2)
    width = COLUMNS * PANEL_WIDTH + MARGIN
    height = -(-len(panels) // COLUMNS) * panel_height + MARGIN
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img"'
        f' width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">',
        "<title>Job queues compared</title>",
        # Its own background keeps it legible on a dark page.
        f'<rect width="{width}" height="{height}" rx="6" fill="#fff"/>',
    ]
    for index, (title, values) in enumerate(panels.items()):
        row, column = divmod(index, COLUMNS)
        x, y = MARGIN + column * PANEL_WIDTH, MARGIN + row * panel_height
        lines += [f'<g transform="translate({x} {y})">', *_panel(title, values), "</g>"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*lines, "</svg>", ""]))


def _panel(title: str, values: Mapping[str, float]) -> Iterator[str]:
    yield f'<text y="13" font-weight="bold">{escape(title)}</text>'
    for line, (system, value) in enumerate(values.items(), start=1):
        top = line * LINE
        length = max(1, round(LONGEST_BAR * value / max(values.values())))
        colour = "#0c7a55" if system == OURS else "#a7b0ba"
        yield f'<text x="{NAME_WIDTH - 8}" y="{top + 13}" text-anchor="end">{escape(system)}</text>'
        yield f'<rect x="{NAME_WIDTH}" y="{top}" width="{length}" height="17" fill="{colour}"/>'
        yield f'<text x="{NAME_WIDTH + length + 6}" y="{top + 13}">{number(value)}</text>'
