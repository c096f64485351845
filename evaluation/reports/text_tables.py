"""Tables as text for a terminal."""

from collections.abc import Sequence
from typing import Any


def cell(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """The first column is aligned left, the others right."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)
