"""Rows of Google Cloud's billing export that were saved from BigQuery as JSON or CSV."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tokenbook.model.errors import InputError
from tokenbook.model.money import EXACT_JSON
from tokenbook.model.periods import day_start_ms
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.files.exports import export_rows
from tokenbook.reconcile.files.totals import without_totals
from tokenbook.reconcile.tables.grid import check_row_count
from tokenbook.reconcile.tables.table import Table

# fmt: off
_TEXTS = (
    "service.description", "service.id", "sku.description", "project.id", "currency", "cost_type",
    "invoice.month",
)
# fmt: on


def json_rows(text: str) -> list[dict[str, Any]]:
    """One array, or an object on each line."""
    try:
        found = EXACT_JSON.decode(text)
    except msgspec.DecodeError as error:
        if text.lstrip().startswith("["):
            raise InputError(f"It is not whole JSON: {error}. Save it again.") from None
        found = list(_json_lines(text))
    rows = found if isinstance(found, list) else [found]
    check_row_count(len(rows))
    if not rows or not all(isinstance(row, dict) for row in rows) or "cost" not in rows[0]:
        raise InputError(
            "It is JSON, but not rows of Google's billing export, each with a `cost`. "
            "Other bills are read from CSV or xlsx."
        )
    return rows


def _json_lines(text: str) -> Iterator[Any]:
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line.strip():
            try:
                yield EXACT_JSON.decode(line)
            except msgspec.DecodeError as error:
                raise InputError(f"Line {number} is not whole JSON: {error}.") from None


def table_rows(table: Table) -> list[dict[str, Any]]:
    """With numbers and times as BigQuery gives them, however a spreadsheet has respelled them."""
    times, costs = table.column("usage_start_time"), table.column("cost")
    rows = export_rows(table)
    values = table.numbers(rows, costs)
    kept = without_totals(table, rows, values, times, 2)
    rows, zone = [rows[i] for i in kept], billing_zone("gemini")
    days = table.filled(rows, table.days(rows, times, zone, is_utc_time=True), times)
    columns: dict[str, list[Any]] = {name: table.texts(rows, name) for name in _TEXTS}
    columns["usage_start_time"] = [day_start_ms(first, zone) for first, _ in days]
    columns["cost"] = table.filled(rows, [values[i] for i in kept], costs)
    rates = table.column("currency_conversion_rate")
    columns["currency_conversion_rate"] = table.numbers(rows, rates)
    columns["usage.amount"] = table.numbers(rows, table.column("usage.amount"), whole=True)
    credits = table.column("credits", "credits.amount", "total_credits")
    if credits is not None:
        is_json = any(row.at(credits).startswith("[") for row in rows)
        columns["credits"] = (
            [row.at(credits) for row in rows] if is_json else table.numbers(rows, credits)
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
