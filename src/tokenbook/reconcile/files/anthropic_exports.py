"""The cost and token exports of Anthropic's console. Unlike its API's, amounts are dollars."""

from collections.abc import Sequence
from datetime import UTC
from functools import cache

from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.providers.bills import BillLine
from tokenbook.reconcile.files.contents import Contents, covered, spans_ms
from tokenbook.reconcile.files.exports import cost_rows, count_rows
from tokenbook.reconcile.hints import Days
from tokenbook.reconcile.providers.items import anthropic_item
from tokenbook.reconcile.tables.entries import Entry
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table

_KINDS = {
    "usage_input_tokens_no_cache": "input",
    "usage_input_tokens_cache_write_5m": "cache_write",
    "usage_input_tokens_cache_write_1h": "cache_write_1h",
    "usage_input_tokens_cache_read": "cache_read",
    "usage_output_tokens": "output",
    "web_search_count": "web_search",
}


def read_costs(table: Table, account: Account) -> Contents:
    column = table.keys.index("costusd")
    rows, values, currency = cost_rows(table, column, table.column("usage_date_utc"))
    amounts = table.filled(rows, values, column)
    list_amounts = table.numbers(rows, table.column("list_price_usd"))
    days, lines, notes = _lines(table, rows, account)
    entries = [
        Entry(line, amount, list_amount)
        for line, amount, list_amount in zip(lines, amounts, list_amounts, strict=True)
        if line
    ]
    return Contents(holds="costs", entries=entries, days=days, currency=currency, notes=notes)


def read_tokens(table: Table, account: Account) -> Contents:
    rows, counts = count_rows(table, _KINDS, table.column("usage_date_utc"))
    # The console writes `--` for none. An empty cell is a count that has been lost.
    for column in map(table.column, ("usage_input_tokens_no_cache", "usage_output_tokens")):
        table.filled(rows, [row.at(column) or None for row in rows], column)
    days, lines, notes = _lines(table, rows, account)
    entries = [
        Entry(replace(line, item=f"{line.item} {kind}", kind=kind, quantity=quantity))
        for line, of_row in zip(lines, counts, strict=True)
        for kind, quantity in of_row.items()
        if line and quantity
    ]
    return Contents(holds="counts", entries=entries, days=days, notes=notes)


def _lines(
    table: Table, rows: Sequence[Row], account: Account
) -> tuple[list[Days], list[BillLine | None], list[str]]:
    """A line for each row that is the account's, with no figures yet."""
    dates = table.column("usage_date_utc")
    days = table.filled(rows, table.days(rows, dates, UTC), dates)
    workspaces = table.texts(rows, "workspace")
    keeps, notes = covered(account, table.hints, workspaces, table.texts(rows, "workspace_id"))
    words = zip(
        table.texts(rows, "model", "model_version"),
        *(table.words(rows, name) for name in ("cost_type", "token_type", "usage_type", "speed")),
        strict=True,
    )
    lines: list[BillLine | None] = []
    meaning_of, spans = cache(anthropic_item), spans_ms(days, account)
    for i, (model, cost_type, token_type, tier, speed) in enumerate(words):
        start_ms, end_ms = spans[i]
        item = " ".join(filter(None, (model, token_type or cost_type))) or "Usage"
        meaning = meaning_of(None, model, cost_type, token_type, tier, speed)
        line = meaning.line(start_ms=start_ms, end_ms=end_ms, item=item, project=workspaces[i])
        lines.append(line if keeps[i] else None)
    return days, lines, notes
