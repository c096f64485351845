"""A small file that would fill memory, or take hours, is refused before it does."""

import gzip
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compvqa.sources.datasets.own import ColumnSettings, read_own_table
from compvqa.sources.errors import UserError
from compvqa.sources.io import limits

HEADER = ["image", "question", "answer"]


def workbook(path, row):
    book = openpyxl.Workbook()
    book.active.append(HEADER)
    book.save(plain := path.with_name("plain.xlsx"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b"</sheetData>", row + b"</sheetData>"))


def parquet(path, column):
    pq.write_table(pa.table(dict.fromkeys(HEADER[:2], column)), path, compression="zstd", store_schema=False)


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [text])


BOMBS = {
    "expands more than 200 times. Save": lambda path: workbook(path, b"<row>" + b"<c/>" * (3 << 20) + b"</row>"),
    "a row of more than 2 MiB": lambda path: workbook(path, b"<row>" + b"<c/>" * (1 << 20) + b"</row>"),
    "more than 1,000 rows": lambda path: workbook(path, b'<row r="2000000000"><c><v>1</v></c></row>'),
    "more than 2,000 rows": lambda path: parquet(path, repeated("a", 2001)),
    "t expands more than 200": lambda path: parquet(path, pa.array(["a" * (9 << 20)])),
    "expands more": lambda path: parquet(path, repeated("a" * (1 << 16), 200)),
    "times. If": lambda path: parquet(path, pa.ListArray.from_arrays([0, 1 << 20], np.zeros(1 << 20, np.int8))),
    "expands": lambda path: path.write_bytes(gzip.compress(b"image,question\n" + b"a,b\n" * (3 << 20), 6)),
    "more than 16,384 columns": lambda path: path.write_text("," * 20_000),
    "more than 100,000 characters": lambda path: path.write_text(f"image;question;answer\na;Q?;{[1] * 40_000}\n"),
}


@pytest.mark.parametrize("message", BOMBS)
def test_oversize_tables_are_refused(tmp_path, monkeypatch, message):
    for name, smaller in {"MAX_SHEET_ROWS": 1000, "MAX_PARQUET_ROWS": 2000, "EXPANSION_GRACE_BYTES": 1 << 20}.items():
        monkeypatch.setattr(limits, name, smaller)
    BOMBS[message](tmp_path / "t")
    with pytest.raises(UserError, match=message):
        list(read_own_table(ColumnSettings(), [tmp_path / "t"]))
