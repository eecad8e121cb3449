"""Rows under a header, read a column at a time: one cell may need the others to be understood."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import tzinfo
from decimal import Decimal
from functools import cache, cached_property, lru_cache
from itertools import groupby
from typing import TypeVar

from tokenbook.model.errors import InputError
from tokenbook.reconcile.currencies import currencies_in, one_currency, parse_currency_code
from tokenbook.reconcile.files.dates import ORDERS, date_readings, with_year
from tokenbook.reconcile.hints import BillHints, Days, DecimalMark
from tokenbook.reconcile.tables.grid import Figure, Grid, Row
from tokenbook.reconcile.tables.values import Numeral, numeral

T = TypeVar("T")
BLANKS = frozenset(("", "-", "--", "\u2013", "\u2014"))
_BRACKETED = re.compile(r"\(.{0,100}?\)|\[.{0,100}?]")
_OTHER_UNIT = re.compile(
    r"(?<![a-z])(cents?|thousands?|millions?|micros|000s|k(?=\W*[$₩)]))(?![a-z])"
    r"|[천만억] ?(원|달러)|센트"
)
# A line that gives an exchange rate names a currency that the amounts may not be in.
_EXCHANGE_RATE = re.compile(r"(?im)^.*(환율|exchange|\bfx\b|=).*$")


@lru_cache(maxsize=2**12)
def column_key(title: str) -> str:
    """A column's title without case, spacing, or the unit in brackets."""
    return re.sub(r"[\W_]", "", _BRACKETED.sub("", title.lower()))


class Table:
    def __init__(self, grid: Grid, above: Sequence[Row], header: Row, hints: BillHints) -> None:
        self.grid, self.header, self.hints = grid, header, hints
        # The title, and any footnotes that a layout adds.
        self.remarks = "\n".join(" ".join(row.cells) for row in above)
        self.keys = [column_key(title) for title in header.cells]
        self.width = max(index for index, title in enumerate(header.cells) if title) + 1
        # The decimal mark of the layout, or else the one that another column has shown.
        self.usual_mark: DecimalMark | None = None
        self.notes: list[str] = []
        # Each cell is asked for its currency, its mark and its value.
        self._typed_numeral = cache(numeral)

    @cached_property
    def parts(self) -> list[list[Row]]:
        """Several where the header comes again, as when files were joined."""
        runs = groupby(self.grid.rows, lambda row: row.cells == self.header.cells)
        return [list(run) for is_header, run in runs if not is_header]

    @cached_property
    def rows(self) -> list[Row]:
        rows = [row for part in self.parts for row in part]
        for row in rows:
            if self.grid.delimiter and any(row.cells[self.width :]):
                raise self.error(
                    row,
                    f"it has more cells than the header's {self.width}. "
                    f"Put quotation marks around a value with {self.grid.delimiter!r} in it.",
                )
        return rows

    def error(self, row: Row, problem: object, column: int | None = None) -> InputError:
        place = f"Row {row.number} of {self.grid.sheet!r}" if self.grid.sheet else ""
        title = f", {self.header.at(column)}" if column is not None else ""
        return InputError(f"{place or f'Line {row.number}'}{title}: {problem}")

    def column(self, *titles: str) -> int | None:
        """The first of these that the table has."""
        for key in map(column_key, titles):
            if self.keys.count(key) > 1:
                raise self.error(self.header, f"two columns are called {key!r}. Remove one.")
            if key in self.keys:
                return self.keys.index(key)
        return None

    def texts(self, rows: Iterable[Row], *titles: str) -> list[str | None]:
        column = self.column(*titles)
        return [None if (text := row.at(column)) in BLANKS else str(text) for row in rows]

    def words(self, rows: Iterable[Row], title: str) -> list[str | None]:
        """For a column of fixed terms, such as units or tiers."""
        return [text and text.lower().rstrip(".") for text in self.texts(rows, title)]

    def filled(
        self, rows: Sequence[Row], values: Sequence[T | None], column: int | None
    ) -> list[T]:
        """The column's values, where every row needs one."""
        for row, value in zip(rows, values, strict=True):
            if value is None:
                raise self.error(row, "it is empty. Fill it in, or remove the row.", column)
        return [value for value in values if value is not None]

    def _each(
        self, rows: Iterable[Row], column: int | None, read: Callable[[str], T]
    ) -> list[T | None]:
        if column is None:
            return [None for _ in rows]
        values: list[T | None] = []
        for row in rows:
            try:
                values.append(None if (text := row.at(column)) in BLANKS else read(text))
            except InputError as error:
                raise self.error(row, error, column) from None
        return values

    def numbers(
        self,
        rows: Sequence[Row],
        column: int | None,
        currency: str | None = None,
        whole: bool = False,
    ) -> list[Decimal | None]:
        """With `whole`, 1,234 is no fraction unless something shows that it is."""
        found = self._each(rows, column, self._numeral)
        typed = [n for n in found if n and not isinstance(n.text, Figure)]
        mark = self.hints.decimal or next((n.proves for n in typed if n.proves), None)
        if not whole:
            self.usual_mark = mark or self.usual_mark
        mark = mark or self.usual_mark

        def value(text: str) -> Decimal:
            number = self._numeral(text)
            if isinstance(text, Figure):
                return number.value("point")
            if whole and not mark:
                return max(number.readings.values())
            return number.value(mark or number.mark_in(currency))

        return self._each(rows, column, value)

    def counts(self, rows: Sequence[Row], column: int | None) -> list[int | None]:
        values = self.numbers(rows, column, whole=True)
        for row, value in zip(rows, values, strict=True):
            text = row.at(column)
            if value and (value < 0 or value % 1):
                raise self.error(row, f"{text!r} is not a count.", column)
            if value and value >= 10**11 and int(value.as_tuple().exponent) > 0:
                problem = f"a spreadsheet has rounded {text!r}. Use the file as exported."
                raise self.error(row, problem, column)
        return [None if value is None else int(value) for value in values]

    def days(
        self, rows: Sequence[Row], column: int | None, zone: tzinfo, is_utc_time: bool = False
    ) -> list[Days | None]:
        period = self.hints.since, self.hints.until
        readings = cache(lambda text: date_readings(with_year(text, *period), zone, is_utc_time))
        orders = {self.hints.date_order} if self.hints.date_order else set(ORDERS)

        @cache
        def narrow(text: str) -> None:
            if not orders & readings(text).keys():
                raise InputError(
                    f"{text!r} is not in the order ({' or '.join(sorted(orders))}) that "
                    "--date-order or the dates above it call for. Write them all one way."
                )
            orders.intersection_update(readings(text))

        @cache
        def settle(text: str) -> Days:
            possible = {order: readings(text)[order] for order in sorted(orders)}
            if len(set(possible.values())) > 1:
                ways = " or ".join(f"{o} for {days[0]}" for o, days in possible.items())
                raise InputError(f"{text!r} can be more than one day. Pass --date-order {ways}.")
            return next(iter(possible.values()))

        self._each(rows, column, narrow)
        return self._each(rows, column, settle)

    def currency(self, rows: Sequence[Row], amounts: int, codes: int | None = None) -> str | None:
        """What the amounts, their heading and --currency say; failing those, the remarks."""
        units = re.findall(r"(?im)(?:단위|\bunits?:|\bamounts? (?:are )?in|\(in ).*", self.remarks)
        if unit := _OTHER_UNIT.search(" ".join([self._heading(amounts), *units]).lower()):
            raise self.error(
                self.header, f"the amounts are in {unit[0]!r}. Write them in whole currency units."
            )
        stated = self.currencies(rows, amounts)
        stated.update(filter(None, self._each(rows, codes, cache(parse_currency_code))))
        if not stated and len(named := currencies_in(_EXCHANGE_RATE.sub("", self.remarks))) == 1:
            stated = named
        return one_currency(stated, self.hints.currency)

    def currencies(self, rows: Sequence[Row], column: int) -> set[str]:
        """Those that a column's heading and its numbers name."""
        named = self._each(rows, column, lambda text: self._numeral(text).currency)
        return currencies_in(self._heading(column)).union(filter(None, named))

    def _heading(self, column: int) -> str:
        """With the words of `amountEUR` or `금액KRW` apart."""
        return re.sub(r"(?<=[a-z가-힣])(?=[A-Z])", " ", self.header.at(column))

    def _numeral(self, text: str) -> Numeral:
        if isinstance(text, Figure):
            readings = self._typed_numeral(str(text)).readings
            return Numeral(text, {"point": readings["point"]}, text.currency)
        return self._typed_numeral(text)
