"""Tables as text for a terminal."""

from collections.abc import Sequence
from typing import Any

from tabulate import tabulate


def cell(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """The first column is aligned left, the others right."""
    cells = [[cell(value) for value in row] for row in rows]
    return tabulate(
        cells,
        tablefmt="plain",
        colalign=["left"],
        colglobalalign="right",
        disable_numparse=True,  # 007 and 1e3 may be names
        preserve_whitespace=True,
    )
