import operator
from dataclasses import dataclass
from typing import Literal

COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str
    target: tuple[Literal["at least", "at most", "under"], float] | None = None

    @property
    def missed(self) -> bool:
        if self.target is None:
            return False
        comparison, bound = self.target
        return not COMPARISONS[comparison](self.value, bound)

    def __str__(self) -> str:
        line = f"  {self.label:<58} {number(self.value):>8} {self.unit:<9}"
        if self.target is None:
            return line.rstrip()
        comparison, bound = self.target
        return f"{line} {'MISSED' if self.missed else 'met':<6} ({comparison} {bound:g})"


def number(value: float) -> str:
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f}"


def table(rows: list[list[str]]) -> str:
    """A Markdown table, with the first row as its head and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]
    lines = []
    for name, *cells in [rows[0], rule, *rows[1:]]:
        padded = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)
