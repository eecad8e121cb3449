"""A table of any size that is read row by row, and the parsers for its columns.

Only the columns that the caller names are looked at, and only a few rows are in memory at a time.
How numbers and dates are written is learnt from the first rows, and the others must agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import chain
from typing import TypeVar

from tokenbook.model.errors import InputError
from tokenbook.tables.hints import DecimalMark, TableHints
from tokenbook.tables.values import (
    BLANKS,
    DATE_ORDERS,
    column_key,
    iso_time_ms,
    parse_number,
    parse_times,
)

T = TypeVar("T")
# Whether a row is the header, given the `column_key` of each of its cells.
IsHeader = Callable[[set[str]], bool]
Columns = Sequence[int | None]
NULLS = BLANKS | {"NULL", "null", "None", "N/A", "n/a"}


class TableStream(ABC):
    """The rows under a header. They can be read once."""

    def __init__(self, name: str, titles: Sequence[str], hints: TableHints) -> None:
        self.name, self.titles, self.hints = name, list(titles), hints
        self.keys = [column_key(title) for title in titles]
        self.sheet: str | None = None
        # The line or row that was read last.
        self.line = 0
        # How many more headers were passed so far, as in files that were joined.
        self.joined_files = 0
        # The currencies that were written next to numbers so far.
        self.currencies: set[str] = set()
        self._default_decimal_mark: DecimalMark | None = "point"

    @abstractmethod
    def rows(
        self, columns: Columns, map_keys: Mapping[int, str] | None = None
    ) -> Iterator[tuple[str, ...]]:
        """Yield the text of these columns. A column that is None is always empty.

        A column of maps is JSON text, except that Parquet gives just the value that `map_keys`
        names for that column.
        """

    def sample(self, column: int | None) -> list[str]:
        """Return a column's first values, if they are text that a person may have reformatted."""
        return []

    def column(self, *titles: str) -> int | None:
        """Return the index of the first of these titles that the table has."""
        for key in map(column_key, titles):
            if self.keys.count(key) > 1:
                raise InputError(f"Two columns are called {key!r}. Remove one.")
            if key in self.keys:
                return self.keys.index(key)
        return None

    def error(self, problem: object, column: int | None = None) -> InputError:
        title = f", {self.titles[column]}" if column is not None else ""
        return InputError(f"Line {self.line}{title}: {problem}")

    def number_reader(self, *columns: int | None) -> Callable[[str], Decimal | None]:
        """Return a parser for the cells of these columns. Its errors name the first column."""
        marks = (
            mark
            for number in self._parse_sample(columns, parse_number)
            if len(number.readings) == 1
            for mark in number.readings
        )
        decimal_mark = self.hints.decimal or next(marks, self._default_decimal_mark)

        def read(text: str) -> Decimal | None:
            if text in NULLS:
                return None
            try:
                value = Decimal(text)
                if decimal_mark == "point" and value.is_finite() and -400 < value.adjusted() < 15:
                    return value
            except InvalidOperation:
                pass
            try:
                number = parse_number(text)
                self.currencies.update(filter(None, [number.currency]))
                return number.value(decimal_mark)
            except InputError as error:
                raise self.error(error, columns[0]) from None

        return read

    def count_reader(self, *columns: int | None) -> Callable[[str], int | None]:
        """Return a parser for whole numbers, in which 1,234 and 1.234 are both thousands."""
        column = columns[0] if len(columns) == 1 else None

        def read(text: str) -> int | None:
            if text.isdecimal() and len(text) < 16:
                return int(text)
            if text in NULLS:
                return None
            with suppress(InputError):
                value = max(parse_number(text).readings.values())
                if value >= 0 and not value % 1:
                    return int(value)
            raise self.error(f"{text!r} is not a count.", column)

        return read

    def time_reader(self, column: int | None) -> Callable[[str], int]:
        """Return a parser for times, in milliseconds. A time with no zone is in UTC."""
        orders = {self.hints.date_order} if self.hints.date_order else set(DATE_ORDERS)
        for readings in self._parse_sample([column], parse_times):
            orders = orders & readings.keys() or orders

        def read(text: str) -> int:
            if (time_ms := iso_time_ms(text)) is not None:
                return time_ms
            times = {ms for order, ms in parse_times(text).items() if order in orders}
            if len(times) != 1:
                problem = "can be more than one day" if times else "is not a time like the others"
                raise self.error(f"{text!r} {problem}. Write it like 2026-12-20 03:00:00.", column)
            return times.pop()

        return read

    def _parse_sample(self, columns: Columns, parse: Callable[[str], T]) -> Iterator[T]:
        for text in chain.from_iterable(map(self.sample, columns)):
            with suppress(InputError):  # It is reported, with its line, when its row is read.
                yield parse(text)
