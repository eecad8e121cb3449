"""The days that each row of a plain table is for."""

from collections.abc import Sequence
from datetime import timedelta, tzinfo

from tokenbook.reconcile.files.dates import days_between
from tokenbook.reconcile.files.plain_columns import PlainColumns
from tokenbook.reconcile.files.plain_items import is_label
from tokenbook.reconcile.hints import Days
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table


def row_days(
    table: Table, rows: Sequence[Row], columns: PlainColumns, roles: Sequence[str], zone: tzinfo
) -> list[Days]:
    if columns.date is None:
        return [table.hints.period("It has no column of dates")] * len(rows)
    rows = [Row(row.number, []) if is_label(row.at(columns.date)) else row for row in rows]
    days = _spans(table.days(rows, columns.date, zone), table.days(rows, columns.end_date, zone))
    for index, period in enumerate(table.days(rows, columns.period, zone)):
        own = days[index]
        if own and own[1] <= own[0]:
            raise table.error(rows[index], "it ends before it begins.")
        # A date outside the row's period is the day on which it was billed.
        if period and not (own and period[0] <= own[0] < period[1]):
            days[index] = period
    if dated := list(filter(None, days)):
        # Tax or a credit with no date is for the whole table.
        whole = min(first for first, _ in dated), max(after for _, after in dated)
        days = [
            found or (None if role == "usage" else whole)
            for found, role in zip(days, roles, strict=True)
        ]
    return table.filled(rows, days, columns.date)


def _spans(starts: list[Days | None], ends: list[Days | None]) -> list[Days | None]:
    pairs = list(zip(starts, ends, strict=True))
    # A program's daily rows each end on the next day, which is no part of them.
    if all(end[0] - start[0] == timedelta(1) for start, end in pairs if start and end):
        return starts
    return [start and days_between(start, end or start) for start, end in pairs]
