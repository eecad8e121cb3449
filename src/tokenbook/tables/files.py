"""Finds the tables in a file: CSV, a workbook or Parquet, plain or in gzip or zip."""

import gzip
import zipfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from tokenbook.tables.hints import TableHints
from tokenbook.tables.parquet import ParquetTable
from tokenbook.tables.parts import is_table_name
from tokenbook.tables.stream import IsHeader, TableStream
from tokenbook.tables.text import NO_HINTS, read_errors, sheet_tables, text_table

_GZIP, _ZIP, _PARQUET = b"\x1f\x8b", b"PK\x03\x04", b"PAR1"


def open_tables(
    path: Path,
    is_header: IsHeader,
    hints: TableHints = NO_HINTS,
    on_other: Callable[[str], None] = lambda part: None,
) -> Generator[TableStream | None]:
    """Yield the table in a file, or each in an archive or a workbook.

    Read an archive's table before taking the next. None stands for a file or a member that has no
    such header. An empty one yields nothing. `on_other` is told of such members and sheets.
    """
    with read_errors(), path.open("rb") as file:
        if not file.peek(len(_ZIP)).startswith(_ZIP):
            yield from _unpacked_table(file, path.name, is_header, hints)
            return
        with zipfile.ZipFile(file) as archive:
            if "[Content_Types].xml" in archive.namelist():
                sheets = sheet_tables(path, is_header, hints, on_other)
                yield next(sheets, None)
                yield from sheets
                return
            names = sorted(filter(is_table_name, archive.namelist()))
            if not names:
                yield None
            for name in names:
                with archive.open(name) as member:
                    for table in _unpacked_table(member, name, is_header, hints):
                        if table is None:
                            on_other(repr(name))
                        yield table


def _unpacked_table(
    file: Any, name: str, is_header: IsHeader, hints: TableHints
) -> Iterator[TableStream | None]:
    if file.peek(len(_GZIP)).startswith(_GZIP):
        file = gzip.GzipFile(fileobj=file)
    start = file.peek(len(_PARQUET))
    if start.startswith(_PARQUET):
        table = ParquetTable(name, file, hints)
        yield table if is_header(set(table.keys)) else None
    elif start:
        yield text_table(file, name, is_header, hints)
