"""Tells a table's format from its content, and yields its rows."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from compvqa.sources.errors import UserError, first_line
from compvqa.sources.io.files import is_workbook, open_utf8
from compvqa.sources.io.limits import check_expansion
from compvqa.sources.io.rows.columns import (
    HEADER_WITHIN,
    Columns,
    Record,
    has_roles,
    is_a_header,
    no_header,
    numbered,
    positions_needed,
    required_roles,
)
from compvqa.sources.io.rows.json_shapes import json_table_records
from compvqa.sources.io.rows.separated import separated_records


def file_kind(path: Path) -> str:
    if is_workbook(path):
        return "xlsx"
    with open_utf8(path) as stream:
        start = stream.read(4096).lstrip()
    is_json = start[:1] in (b"[", b"{") or ".json" in path.name.lower()
    return "parquet" if start.startswith(b"PAR1") else "json" if is_json else "csv"


def table_records(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Record]:
    """Each row's place, and all its cells by column name. The `required` roles show which row is the header."""
    readers = {
        "csv": separated_records,
        "json": json_table_records,
        "xlsx": _sheet_records,
        "parquet": _parquet_records,
    }
    return readers[file_kind(path)](path, columns, required)


def table_rows(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its cells by role. Names match in any case, and CSV cells always stay text."""
    for place, record in table_records(path, columns, required):
        roles = required_roles(list(record), columns, required, place)
        yield place, {role: record[name] for role, name in roles.items()}


def _parquet_records(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(256))
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is truncated or is not Parquet ({first_line(error)}).") from error


def _sheet_records(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[Record]:
    """Of the one sheet that has the columns."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        with path.open("rb") as file:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            found = [(sheet, start) for sheet in sheets if (start := _sheet_header(sheet, columns, required, path))]
            if not found:
                raise no_header(path, columns, required, str(next(sheets[0].values, "")))
            if len(found) > 1:
                raise UserError(f"{path} has such a table on {len(found)} sheets. Save each as a file of its own.")
            sheet, (skipped, header) = found[0]
            for number, row in enumerate(islice(sheet.values, skipped, None), skipped + 1):
                if any(cell not in (None, "") for cell in row):
                    cells = ["" if cell is None else cell for cell in (*row, *[None] * len(header))]
                    yield f"{path}, row {number}", dict(zip(header, cells, strict=False))
    except (zipfile.BadZipFile, OSError, KeyError, ValueError, SyntaxError) as error:
        raise UserError(f"{path} is damaged, or is no Excel workbook ({first_line(error)}).") from error


def _sheet_header(sheet: Any, columns: Columns, required: Sequence[str], path: Path) -> tuple[int, list[str]] | None:
    """How many rows come before the table's, and the columns' names."""
    sheet.reset_dimensions()  # some programs record a size that would cut the sheet short
    for number, row in enumerate(islice(sheet.values, HEADER_WITHIN)):
        header = ["" if cell is None else str(cell).strip() for cell in row]
        if 0 < positions_needed(columns, required) <= len(header):
            return number + is_a_header(header), numbered(len(header))
        if has_roles(header, columns, required, path):
            return number + 1, header
    return None
