"""Computes the overview's SVG charts, in a box of 600 by 100 that the page stretches."""

import math
from collections.abc import Sequence
from typing import Any

from django.utils import timezone

from . import words
from .traffic import Point

WIDTH, HEIGHT = 600, 100
PERCENTILES = (50, 95, 99)
#: The (midpoint, maximum) in seconds of each y-axis that the lag chart can choose from.
_SCALES = [(0.01, 0.1), (0.1, 10), (1, 300), (20, 86400)]


def _time(point: Point) -> str:
    return f"{timezone.localtime(point.at):%H:%M}"


def _frame(points: Sequence[Point], axis: list[str], notes: list[str]) -> dict[str, Any]:
    # Format coordinates here, since templates write floats with a decimal comma in some languages.
    step = WIDTH / len(points)
    return {
        "axis": axis,
        "times": [_time(points[n]) for n in (0, len(points) // 2, -1)],
        "step": f"{step:.2f}",
        "notes": [
            (f"{n * step:.2f}", f"{_time(point)}  {note}")
            for n, (point, note) in enumerate(zip(points, notes, strict=True))
            if note
        ],
    }


def bars(points: Sequence[Point], counts: Sequence[int]) -> dict[str, Any]:
    unit = 10 ** math.floor(math.log10(highest := max(*counts, 2)))
    top = next(unit * n for n in (1, 2, 4, 6, 8, 10) if unit * n >= highest)
    step = WIDTH / len(points)
    path = "".join(
        f"M{(n + 0.12) * step:.1f} {HEIGHT}v-{max(1.5, HEIGHT * count / top):.1f}"
        f"h{0.76 * step:.1f}V{HEIGHT}z"
        for n, count in enumerate(counts)
        if count
    )
    axis = [words.count(each) for each in (top, top // 2, 0)]
    notes = [words.count(count) if count else "" for count in counts]
    return {**_frame(points, axis, notes), "paths": {"bars": path}}


def lags(points: Sequence[Point]) -> dict[str, Any]:
    """Chart how late jobs started, on a log scale, since that ranges from milliseconds to hours."""
    highest = max(point.lag(99) or 0.1 for point in points)
    middle, top = next(scale for scale in _SCALES if scale[1] >= highest)
    step, paths = WIDTH / len(points), {}
    for percentile in reversed(PERCENTILES):
        path, pen = "", "M"
        for n, point in enumerate(points):
            if lag := point.lag(percentile):
                y = HEIGHT / 2 * math.log(top / lag, top / middle)
                # `h0` is a zero-length line, which makes an isolated point show as a dot.
                path += f"{pen}{(n + 0.5) * step:.1f} {y:.1f}h0"
            pen = "L" if lag else "M"
        paths[f"p{percentile}"] = path
    axis = [words.span(seconds) for seconds in (top, middle, middle**2 / top)]
    notes = [
        " / ".join(words.span(lag) for each in PERCENTILES if (lag := point.lag(each)))
        for point in points
    ]
    return {**_frame(points, axis, notes), "paths": paths}
