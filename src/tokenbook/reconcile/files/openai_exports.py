"""The cost and usage exports of OpenAI's console."""

import re
from collections.abc import Sequence
from datetime import UTC
from decimal import Decimal
from functools import cache

from tokenbook.config.settings import Account
from tokenbook.model.periods import DAY_MS, from_ms, parse_call_time_ms
from tokenbook.model.usage import is_token_kind
from tokenbook.reconcile.counts import openai_counts
from tokenbook.reconcile.files.contents import Contents, covered, listed, spans_ms
from tokenbook.reconcile.files.exports import cost_rows, count_rows
from tokenbook.reconcile.hints import Days
from tokenbook.reconcile.providers.items import Meaning, is_top_up, openai_item, tier_of
from tokenbook.reconcile.tables.entries import Entry
from tokenbook.reconcile.tables.grid import Row
from tokenbook.reconcile.tables.table import Table

_TOKENS_IN_UNIT = {"tokens": 1, "1000_tokens": 1000}
_COUNT_TITLE = re.compile(r"(in|out)put_(\w+_)?tokens|num_model_requests")


def read_costs(table: Table, account: Account) -> Contents:
    column, codes = table.keys.index("amountvalue"), table.column("amount_currency")
    starts = table.column("start_time", "start_time_iso")
    rows, values, currency = cost_rows(table, column, starts, codes)
    days = _days(table, rows)
    items = table.texts(rows, "line_item")
    # A day with no spend has its times and nothing else.
    used = [i for i, row in enumerate(rows) if items[i] or row.at(column) or row.at(codes)]
    rows = [rows[i] for i in used]
    amounts = table.filled(rows, [values[i] for i in used], column)
    quantities = table.numbers(rows, table.column("quantity"), whole=True)
    units, projects = table.words(rows, "quantity_unit"), table.texts(rows, "project_id")
    models, token_types = table.texts(rows, "model"), table.texts(rows, "token_type")
    keeps, notes = covered(account, table.hints, projects, table.texts(rows, "project_name"))
    entries, paid_in = [], set(filter(is_top_up, filter(None, set(items))))
    meaning_of, spans = cache(openai_item), spans_ms(days, account)
    for i, index in enumerate(used):
        item = items[index] or "Usage"
        if keeps[i] and item not in paid_in:
            meaning = meaning_of(item, models[i], token_types[i])
            start_ms, end_ms = spans[index]
            tokens = _tokens(quantities[i], units[i]) if is_token_kind(meaning.kind or "") else None
            line = meaning.line(
                start_ms=start_ms, end_ms=end_ms, item=item, quantity=tokens, project=projects[i]
            )
            entries.append(Entry(line, amounts[i]))
    if paid_in:
        notes.append(f"Top-ups are not usage, and were left out: {listed(paid_in)}.")
    return Contents(holds="costs", entries=entries, days=days, currency=currency, notes=notes)


def _tokens(quantity: Decimal | None, unit: str | None) -> int | None:
    size = _TOKENS_IN_UNIT.get(unit or "")
    return None if quantity is None or not size or quantity * size % 1 else int(quantity * size)


def read_usage(table: Table, account: Account) -> Contents:
    starts = table.column("start_time", "start_time_iso")
    names = {title: re.sub(r"\W+", "_", title.lower()) for title in table.header.cells}
    titles = {title: name for title, name in names.items() if _COUNT_TITLE.fullmatch(name)}
    rows, counts = count_rows(table, titles, starts)
    days = _days(table, rows)
    models, projects = table.texts(rows, "model"), table.texts(rows, "project_id")
    tiers, batches = table.words(rows, "service_tier"), table.words(rows, "batch")
    keeps, notes = covered(account, table.hints, projects, table.texts(rows, "project_name"))
    entries, spans = [], spans_ms(days, account)
    for i, row in enumerate(rows):
        if not (keeps[i] and (counts[i] or models[i])):
            continue
        start_ms, end_ms = spans[i]
        tier = tier_of(tiers[i], batches[i] in ("true", "1", "yes"))
        requests = counts[i].get("num_model_requests")
        for kind, quantity in _by_kind(table, row, counts[i]).items():
            if quantity or requests:
                line = Meaning("usage", models[i], kind, tier).line(
                    start_ms=start_ms,
                    end_ms=end_ms,
                    item=f"{models[i] or 'All models'}, {kind}",
                    quantity=quantity,
                    requests=requests,
                    project=projects[i],
                )
                entries.append(Entry(line))
                requests = None  # They are the row's, and are counted once.
    return Contents(holds="counts", entries=entries, days=days, notes=notes)


def _by_kind(table: Table, row: Row, counts: dict[str, int]) -> dict[str, int]:
    try:
        return openai_counts(counts)
    except ValueError as error:
        raise table.error(row, f"{error}. Use the file as it was exported.") from None


def _days(table: Table, rows: Sequence[Row]) -> list[Days]:
    """From the Unix times if they are there, as no spreadsheet respells those."""
    starts, ends = table.column("start_time"), table.column("end_time")
    if starts is None or ends is None:
        starts, ends = table.column("start_time_iso", "start_time"), table.column("end_time_iso")
        firsts = table.filled(rows, table.days(rows, starts, UTC), starts)
        afters = table.days(rows, ends, UTC)
        return [(a[0], max(a[1], (b or a)[0])) for a, b in zip(firsts, afters, strict=True)]
    start_ms, end_ms = (_times_ms(table, rows, column) for column in (starts, ends))
    for edge, times in ((min, start_ms), (max, end_ms)):
        if rows and (time_ms := edge(times)) % DAY_MS:
            raise table.error(
                rows[times.index(time_ms)],
                f"the export is cut at {from_ms(time_ms):%Y-%m-%d %H:%M} UTC, within one of "
                "OpenAI's days. Export whole UTC days.",
            )
    return [
        (from_ms(start).date(), from_ms(max(end - 1, start) + DAY_MS).date())
        for start, end in zip(start_ms, end_ms, strict=True)
    ]


def _times_ms(table: Table, rows: Sequence[Row], column: int) -> list[int]:
    times = []
    for row, seconds in zip(rows, table.counts(rows, column), strict=True):
        # A narrow column is saved as 1.8E+09.
        is_rounded = "e" in row.at(column).lower() and len(row.at(column)) < 14
        if is_rounded or (time_ms := parse_call_time_ms(seconds)) is None:
            problem = f"{row.at(column)!r} is not an exact Unix time. Use the file as exported."
            raise table.error(row, problem, column)
        times.append(time_ms)
    return times
