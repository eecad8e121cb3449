"""A plain table of dates, items and amounts, in English or Korean."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cache

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.currencies import USD, currencies_in, minor_places
from tokenbook.reconcile.files.contents import Contents, covered, listed, spans_ms
from tokenbook.reconcile.files.plain_columns import BILLING_DATES, PlainColumns, plain_columns
from tokenbook.reconcile.files.plain_days import row_days
from tokenbook.reconcile.files.plain_items import item_of, meaning_of, role_of
from tokenbook.reconcile.files.plain_vat import vat_column, vat_inside
from tokenbook.reconcile.files.totals import without_totals
from tokenbook.reconcile.providers.items import Meaning, google_provider, is_top_up
from tokenbook.reconcile.tables.entries import Entry, with_vat_apart
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import BLANKS, Table, column_key

_VOID = re.compile(r"(?i)\b(void|cancel|fail|declin)|취소|실패")
# How Excel's accounting format shows zero.
_DASH = re.compile(r"[$₩€£¥\\]? *[-\u2013\u2014]")


def read_plain(table: Table, account: Account) -> Contents:
    columns = plain_columns(table)
    rows = _figure_rows(table, columns)
    stated = table.currency(rows, columns.amount, columns.currency)
    values = table.numbers(rows, columns.amount, stated)
    currency, notes = _currency(table, stated, values)
    items = [item_of(row, columns) for row in rows]
    roles = [role_of(item) for item in items]
    kept = without_totals(table, rows, values, columns.date, minor_places(currency), roles, items)
    totals = [rows[i] for i in sorted(set(range(len(rows))).difference(kept))]
    if paid_in := {items[i] for i in kept if roles[i] == "top-up"}:
        notes.append(f"Top-ups and payments are not usage, and were left out: {listed(paid_in)}.")
    kept = [i for i in kept if roles[i] != "top-up"]
    rows, items, roles = [rows[i] for i in kept], [items[i] for i in kept], [roles[i] for i in kept]
    amounts = table.filled(rows, [values[i] for i in kept], columns.amount)
    _check_charges(table, columns, rows, roles, amounts)
    meanings = _meanings(table, columns, rows, items, account)
    days = row_days(table, rows, columns, roles, billing_zone(account.provider.name))
    taxes = vat_column(table, columns.vat, rows, totals, currency)
    inside = vat_inside(table, columns, rows, totals, "tax" in roles or any(taxes))
    projects = [row.at(columns.project) or None for row in rows]
    keeps, narrowing = covered(account, table.hints, projects)
    spans = spans_ms(days, account)
    entries: list[Entry] = []
    gross: list[Entry] = []
    for i in filter(keeps.__getitem__, range(len(rows))):
        start_ms, end_ms = spans[i]
        where = {"start_ms": start_ms, "end_ms": end_ms, "project": projects[i]}
        line = meanings[i].line(item=items[i] or "Usage", **where)
        (gross if inside[i] else entries).append(Entry(line, amounts[i]))
        if taxes[i]:
            entries.append(Entry(Meaning("tax").line(item="VAT", **where), taxes[i]))
    if gross:
        apart, note = with_vat_apart(gross, account, currency, table.hints)
        notes += [note, "Only the rows that say so were taken to hold it."] if entries else [note]
        entries += apart
    notes += narrowing + _doubts(table, columns, items, roles, amounts)
    return Contents(holds="costs", entries=entries, days=days, currency=currency, notes=notes)


def _figure_rows(table: Table, columns: PlainColumns) -> list[Row]:
    """Without lines of words alone, such as headings and footnotes, which join the remarks."""
    margin = next(index for index, title in enumerate(table.header.cells) if title)
    rows, remarks = [], [table.remarks]
    for row in table.rows:
        filled = [cell for cell in row.cells if cell not in BLANKS]
        is_alone = len(filled) == 1 and filled[0] in row.cells[: margin + 1]
        figure = r".*\d" if filled and filled[0] == row.at(columns.amount) else r"\W*\d"
        if is_alone and not re.match(figure, filled[0]):
            remarks.append(filled[0])
        elif filled:
            if _DASH.fullmatch(row.at(columns.amount)):
                row.cells[columns.amount] = "0"
            rows.append(row)
    table.remarks = "\n".join(remarks)
    return rows


def _check_charges(
    table: Table,
    columns: PlainColumns,
    rows: Sequence[Row],
    roles: Sequence[str],
    amounts: Sequence[Decimal],
) -> None:
    for row, role, amount in zip(rows, roles, amounts, strict=True):
        if amount <= 0:
            continue
        if role == "credit":
            raise table.error(
                row,
                f"{item_of(row, columns)!r} is {amount:,f}, above zero. Give it a minus sign if "
                "it lowers the bill, or call it a top-up if it was money paid in ahead.",
            )
        if _VOID.search(status := row.at(columns.status)):
            raise table.error(row, f"it is {status!r}. Remove the row if it was not charged.")
        if memo := next(filter(is_top_up, filter(None, map(row.at, columns.memos))), None):
            raise table.error(
                row,
                f"its memo says {memo!r}. Call the item a top-up if it is one, or clear the memo.",
            )
    used = [amount for role, amount in zip(roles, amounts, strict=True) if role == "usage"]
    if used and max(used) <= 0 > min(used):
        raise InputError(
            "All of its usage is below zero, as in the history of a balance. "
            "Write charges without a minus sign."
        )


def _meanings(
    table: Table, columns: PlainColumns, rows: Sequence[Row], items: Sequence[str], account: Account
) -> list[Meaning]:
    if len(sellers := {row.at(columns.provider).lower() for row in rows} - {""}) > 1:
        raise InputError(f"It has rows of {listed(sellers)}. Keep to one provider in a file.")
    # A table made from a Google Cloud bill may have all of its services.
    services = {row.at(columns.service) for row in rows} - {""}
    others = {name for name in services if google_provider(name) != account.provider.name}
    if others != services and (others := {name for name in others if role_of(name) == "usage"}):
        raise InputError(f"It has rows of other services too: {listed(others)}. Remove them.")
    meaning = cache(lambda item, seller: meaning_of(item, seller, account.provider))
    meanings = []
    for row, item in zip(rows, items, strict=True):
        try:
            meanings.append(meaning(item, row.at(columns.provider)))
        except InputError as error:
            raise table.error(row, error) from None
    return meanings


def _doubts(
    table: Table,
    columns: PlainColumns,
    items: Sequence[str],
    roles: Sequence[str],
    amounts: Sequence[Decimal],
) -> list[str]:
    notes = []
    used = [i for i, role in enumerate(roles) if role == "usage" and amounts[i]]
    last = max(used, default=0)
    if len(used) > 2 and items.count(items[last]) == 1 and amounts[last] == sum(amounts[:last]):
        notes.append(
            f"{items[last]!r} equals the sum of the rows above it, and is counted too. "
            "If it is their total, call it Total."
        )
    title = table.header.at(columns.date)
    if columns.period is None and column_key(title) in BILLING_DATES:
        notes.append(
            f"Each amount is taken as the usage of its {title!r}. If it is for an earlier month, "
            "add a column called period, with a month such as 2026-12."
        )
    return notes


def _currency(
    table: Table, stated: str | None, values: Sequence[Decimal | None]
) -> tuple[str, list[str]]:
    if stated:
        return stated, []
    amounts = [value for value in values if value]
    is_whole = not any(value % 1 for value in amounts)
    is_korean = re.search("[가-힣]", "".join(table.header.cells))
    is_large = max(amounts, default=0) >= 1000
    if (
        currencies_in(table.remarks)
        or (is_whole and is_large)
        or (is_korean and (is_whole or is_large))
    ):
        raise InputError(
            "It does not say which currency its amounts are in. "
            "Pass --currency USD, or another such as --currency KRW --rate 1400."
        )
    return USD, ["The file names no currency, and is taken to be in USD. --currency names another."]
