"""Streams records out of JSON files of any size."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from compvqa.sources.errors import UserError
from compvqa.sources.io.files import bounded_lines, open_utf8
from compvqa.sources.io.limits import MAX_LINE_BYTES, NestingGuard, check_nesting

_SNIFF_BYTES = 1 << 20


def json_records(path: Path, *, within: tuple[str, ...] = ()) -> Iterator[tuple[str | None, Any]]:
    """Yield `(key, value)` from a JSON object, or `(None, item)` from a list or from JSON Lines.

    Args:
        within: keys under which an object may wrap its list, as VQA's files do with `questions`.
    """
    layout = _layout(path)
    count = 0
    try:
        for record in _parse(path, layout, within):
            count += 1
            yield record
    except ijson.JSONError as error:
        raise UserError(
            f"{path} is truncated or not valid UTF-8 JSON, after {count} records ({_cause(error)})."
        ) from error


def _cause(error: ijson.JSONError) -> str:
    """The parser's headline is vague, so the text that it stopped at goes with it."""
    message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    headline, _, rest = message.partition("\n")
    near = " ".join(rest.partition("\n")[0].split())
    return f"{headline.rstrip('.')}, near {near!r}" if near else headline


def _parse(path: Path, layout: str, within: tuple[str, ...]) -> Iterator[tuple[str | None, Any]]:
    if layout == "lines":
        with open_utf8(path) as stream:
            yield from _lines(stream, path)
    elif layout == "object" and not within:
        with open_utf8(path) as stream:
            yield from ijson.kvitems(NestingGuard(stream, path), "", use_float=True)
    else:
        found = False
        for prefix in ["item"] if layout == "list" else [f"{key}.item" for key in within]:
            with open_utf8(path) as stream:
                for item in ijson.items(NestingGuard(stream, path), prefix, use_float=True):
                    found = True
                    yield None, item
            if found:
                return


def json_objects(path: Path, *, within: tuple[str, ...] = ()) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """As `json_records`, for records that must be objects; each comes with its place, for messages."""
    for row, (key, record) in enumerate(json_records(path, within=within), 1):
        place = f"{path}, row {row}" if key is None else f"{path}, key '{key}'"
        if not isinstance(record, dict):
            raise UserError(f"{place}: expected an object, found {record!r:.60}.")
        yield place, key, record


def _layout(path: Path) -> str:
    with open_utf8(path) as stream:
        start = stream.read(_SNIFF_BYTES).lstrip()
    if start.startswith(b"["):
        return "list"
    if not start.startswith(b"{"):
        found = f"it starts with {start[:30].decode(errors='replace')!r}" if start else "it is empty"
        raise UserError(f"{path} is not JSON or JSON Lines: {found}.")
    line, _, rest = start.replace(b"\r", b"\n").partition(b"\n")
    try:
        first = json.loads(line)
    except (ValueError, RecursionError):
        return "object"
    # A file of one line is a single record unless it maps ids to values or wraps a list.
    is_record = any(key.lower() in ("question", "sent", "prediction", "answer", "answers") for key in first)
    return "lines" if rest.strip() or is_record else "object"


def _lines(stream: Any, path: Path) -> Iterator[tuple[None, Any]]:
    lines = (part for line in bounded_lines(stream, path, MAX_LINE_BYTES) for part in line.splitlines())
    for number, line in enumerate(lines, 1):
        if line.strip():
            check_nesting(line, path)
            try:
                yield None, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number} is not valid UTF-8 JSON ({error}).") from error
