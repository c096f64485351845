"""What a cell of a table means, however its writer typed it."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from compvqa.sources.errors import UserError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|{_NUMBER}|True|False)\)?")
_ARRAY = re.compile(rf"\[\s*(?:{_ITEM.pattern}(?:\s*,\s*|\s+|(?=\])))*\]")
_WHOLE = re.compile(r"(\d+)\.0+")


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def cell_text(cell: Any, place: str, name: str) -> str:
    """Numbers and truth values count, since tools save "2" as 2 or 2.0."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float) and math.isfinite(cell):
        return str(int(cell)) if cell == int(cell) else str(cell)
    raise UserError(
        f"{place}: '{name}' is null." if cell is None else f"{place}: '{name}' should be text, found {cell!r:.60}."
    )


def id_text(cell: Any, place: str, name: str) -> str:
    """pandas writes a column of ids as 1.0, 2.0 once any of them has been missing."""
    text = cell_text(cell, place, name).strip()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def listed(cell: Any) -> Any:
    """A list, if the cell is one as JSON, Python or NumPy prints it; otherwise the cell."""
    if not (isinstance(cell, str) and cell.startswith("[") and cell.endswith("]")):
        return cell
    failures = (ValueError, SyntaxError, RecursionError, MemoryError, TypeError)
    with suppress(*failures):
        return json.loads(cell)
    with suppress(*failures):
        if _ARRAY.fullmatch(cell):  # Python would join NumPy's ['a' 'b'] into one text
            return list(map(ast.literal_eval, _ITEM.findall(cell)))
        if isinstance(found := ast.literal_eval(re.sub(r"\}\s+\{", "}, {", cell)), list):
            return found
    return cell


def inert(text: str) -> str:
    """For a CSV: a spreadsheet would run a text that starts like a formula. A negative number is none."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(_NUMBER, text) else text
