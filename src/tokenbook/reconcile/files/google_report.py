"""The CSV of the Reports page in Google Cloud's billing console."""

from decimal import Decimal
from functools import cache

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.model.usage import is_token_kind
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.currencies import USD, minor_places
from tokenbook.reconcile.files.contents import Contents, covered, listed, spans_ms
from tokenbook.reconcile.files.exports import export_rows
from tokenbook.reconcile.files.totals import without_totals
from tokenbook.reconcile.providers.items import Meaning, google_item, google_provider
from tokenbook.reconcile.tables.entries import Entry, span_ms
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table, column_key

_SINGLE_UNITS = (None, "count", "token", "tokens")


def read_report(table: Table, account: Account) -> Contents:
    provider, dates = account.provider.name, table.column("Date", "Month")
    column = table.column("Unrounded subtotal", "Subtotal") or 0
    rows = export_rows(table)
    currency = table.currency(rows, column) or USD
    values = table.numbers(rows, column, currency)
    roles = ["tax" if _is_tax(table, row) else "usage" for row in rows]
    kept = without_totals(table, rows, values, dates, minor_places(currency), roles)
    tax = sum((values[i] or Decimal(0) for i in kept if roles[i] == "tax"), Decimal(0))
    kept = [i for i in kept if roles[i] == "usage"]
    rows = [rows[i] for i in kept]
    amounts = table.filled(rows, [values[i] for i in kept], column)
    if dates is None:
        days = [table.hints.period("It is not grouped by date")] * len(rows)
    else:
        days = table.filled(rows, table.days(rows, dates, billing_zone(provider)), dates)

    names = table.column("Service description")
    services = table.filled(rows, table.texts(rows, "Service description"), names)
    ids, skus = table.texts(rows, "Service ID"), table.texts(rows, "SKU description")
    others = {
        s for s, id_ in zip(services, ids, strict=True) if google_provider(s, id_) != provider
    }
    if rows and others == set(services):
        raise InputError(f"It has no rows for {provider}, only for {listed(others)}.")
    projects = table.texts(rows, "Project ID")
    keeps, notes = covered(account, table.hints, projects, table.texts(rows, "Project name"))
    if others:
        notes.append(f"Rows of other services were left out: {listed(others)}.")

    list_amounts = table.numbers(rows, table.column("List cost", "Cost"), currency)
    savings = table.numbers(rows, table.column("Other savings", "Promotions and others"), currency)
    used, units = (
        table.numbers(rows, table.column("Usage amount"), whole=True),
        table.words(rows, "Usage unit"),
    )
    entries, meaning_of, spans = [], cache(google_item), spans_ms(days, account)
    for i, service in enumerate(services):
        if not keeps[i] or service in others:
            continue
        start_ms, end_ms = spans[i]
        where = {"start_ms": start_ms, "end_ms": end_ms, "project": projects[i]}
        item, count = skus[i] or service, used[i]
        meaning = meaning_of(item, None, service)
        is_counted = is_token_kind(meaning.kind or "") and units[i] in _SINGLE_UNITS
        quantity = int(count) if is_counted and count is not None and not count % 1 else None
        # The subtotal is after credits, which get a line of their own.
        credit = min(savings[i] or Decimal(0), Decimal(0))
        line = meaning.line(item=item, quantity=quantity, **where)
        entries.append(Entry(line, amounts[i] - credit, list_amounts[i]))
        if credit:
            entries.append(Entry(Meaning("credit").line(item="Other savings", **where), credit))
    if tax and (others or not all(keeps)):
        notes.append(f"Tax of {tax:,f} {currency} was left out, as it is for those rows too.")
    elif tax and rows:
        start_ms, end_ms = span_ms((min(days)[0], max(after for _, after in days)), account)
        entries.append(
            Entry(Meaning("tax").line(item="Tax", start_ms=start_ms, end_ms=end_ms), tax)
        )
    return Contents(holds="costs", entries=entries, days=days, currency=currency, notes=notes)


def _is_tax(table: Table, row: Row) -> bool:
    """The row between the report's own subtotal and its total."""
    is_footer = not row.at(table.column("Service description"))
    return is_footer and any(column_key(cell) in ("tax", "taxes") for cell in row.cells)
