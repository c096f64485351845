"""Rows of a table as people have it: CSV with any usual separator, JSON, JSON Lines or Parquet."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from compvqa.sources.errors import UserError, first_line, some_of
from compvqa.sources.io.files import bounded_lines, open_csv, open_utf8
from compvqa.sources.io.json_records import json_objects
from compvqa.sources.io.limits import MAX_LINE_BYTES

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 50  # lines; titles and notes may come first
Columns = Mapping[str, Sequence[str]]  # a role, and the column names that may play it, best first


def file_kind(path: Path) -> str:
    with open_utf8(path) as stream:
        start = stream.read(4096).lstrip()
    is_json = start[:1] in (b"[", b"{") or ".json" in path.name.lower()
    return "parquet" if start.startswith(b"PAR1") else "json" if is_json else "csv"


def table_rows(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its cells by role. Names match in any case, and CSV cells always stay text."""
    kind = file_kind(path)
    if kind == "csv":
        yield from _csv_rows(path, columns, required)
        return
    records = _parquet_rows(path) if kind == "parquet" else ((place, row) for place, _, row in json_objects(path))
    for place, record in records:
        roles = _roles(list(record), columns, place)
        if missing := [role for role in required if role not in roles]:
            raise UserError(f"{place} has no column {_either(columns[missing[0]])}. It has: {some_of(record, 20)}.")
        yield place, {role: record[name] for role, name in roles.items()}


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def _roles(header: Sequence[str], columns: Columns, place: object) -> dict[str, str]:
    roles, plain = {}, [_plain(name) for name in header]
    for role, names in columns.items():
        if (name := next((_plain(name) for name in names if _plain(name) in plain), None)) is not None:
            if plain.count(name) > 1:
                raise UserError(f"{place} has two columns named '{header[plain.index(name)]}'.")
            roles[role] = header[plain.index(name)]
    return roles


def _parquet_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = chain.from_iterable(batch.to_pylist() for batch in pq.ParquetFile(path).iter_batches(256))
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is truncated or is not Parquet ({first_line(error)}).") from error


def _csv_rows(path: Path, columns: Columns, required: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    with open_csv(path) as stream:
        lines = bounded_lines(stream, path, MAX_LINE_BYTES)
        head = list(islice(lines, _HEADER_WITHIN))
        start, separator, header = _find_header(head, columns, required, path)
        roles = {role: header.index(name) for role, name in _roles(header, columns, path).items()}
        width = max(index for index, name in enumerate(header) if name) + 1
        reader = _reader(chain(head[start + 1 :], lines), separator)
        try:
            for row in reader:
                cells, place = [cell.strip() for cell in row], f"{path}, line {start + 1 + reader.line_num}"
                if not any(cells) or cells[:width] == header[:width]:
                    continue
                if len(cells) < width or any(cells[width:]):
                    raise UserError(
                        f"{place} has {len(cells)} cells, and the header {width}. "
                        f"Is the file cut short, or does a text with {separator!r} lack its quotes?"
                    )
                yield place, {role: cells[index] for role, index in roles.items()}
        except csv.Error as error:
            raise UserError(f"{path}, line {start + 1 + reader.line_num} has a broken quote ({error}).") from error


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_header(head: list[str], columns: Columns, required: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    for start, line in enumerate(head):
        for separator in _SEPARATORS:
            header = [name.strip() for name in next(_reader([line], separator, strict=False), [])]
            if set(required) <= _roles(header, columns, path).keys():
                return start, separator, header
    wanted = "; ".join(_either(columns[role]) for role in required)
    found = f"It starts with {head[0].strip()[:80]!r}" if head else "It is empty"
    raise UserError(f"{path} has no header with the columns {wanted}. {found}.")
