"""Reads a Parquet file row by row, decoding only the columns that the caller names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.tables.hints import TableHints
from tokenbook.tables.stream import Columns, TableStream

_BATCH_ROWS = 8192


class ParquetTable(TableStream):
    def __init__(self, name: str, file: IO[bytes], hints: TableHints) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            fix = "Install tokenbook with its `parquet` extra, or export it as CSV."
            raise InputError(f"It is Parquet, and pyarrow is not installed. {fix}") from None
        with _parquet_errors():
            self._file = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        super().__init__(name, self._file.schema_arrow.names, hints)

    def rows(
        self, columns: Columns, map_keys: Mapping[int, str] | None = None
    ) -> Iterator[tuple[str, ...]]:
        names = {column: self.titles[column] for column in columns if column is not None}
        with _parquet_errors():
            for batch in self._file.iter_batches(_BATCH_ROWS, columns=[*names.values()]):
                texts: dict[int | None, list[str]] = {None: [""] * batch.num_rows}
                for column, name in names.items():
                    texts[column] = _parquet_texts(batch[name], (map_keys or {}).get(column))
                for row in zip(*map(texts.__getitem__, columns), strict=True):
                    self.line += 1
                    yield row


def _parquet_texts(values: Any, map_key: str | None) -> list[str]:
    import pyarrow
    from pyarrow import compute

    if pyarrow.types.is_map(values.type) and map_key:
        values = compute.map_lookup(values, map_key, "first")
    if pyarrow.types.is_nested(values.type):
        nested = values.to_pylist(maps_as_pydicts="lossy")
        return ["" if value is None else msgspec.json.encode(value).decode() for value in nested]
    return list(values.cast("string").fill_null("").to_pylist())


@contextmanager
def _parquet_errors() -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"It is not a Parquet file that can be read: {error}") from None
