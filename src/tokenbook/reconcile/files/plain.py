"""A plain table of dates, items and amounts, in English or Korean."""

import re
from collections.abc import Sequence
from decimal import Decimal

from tokenbook.core.bills import billing_zone
from tokenbook.core.errors import InputError
from tokenbook.core.providers import PROVIDERS
from tokenbook.core.settings import Account
from tokenbook.reconcile.currencies import USD, currencies_in, minor_places
from tokenbook.reconcile.entries import Entry, span_ms, with_vat_apart
from tokenbook.reconcile.files.contents import Contents, covered, listed
from tokenbook.reconcile.files.grid import Row
from tokenbook.reconcile.files.plain_columns import PlainColumns, plain_columns
from tokenbook.reconcile.files.table import BLANKS, Table
from tokenbook.reconcile.files.totals import without_totals
from tokenbook.reconcile.hints import Days
from tokenbook.reconcile.items import Meaning, anthropic_model, category_of, is_top_up, token_kind

_TAX = r"(vat|tax(es)?|gst|부가(가치)?세|세금)"
_WITH_VAT = re.compile(rf"(?i)\b(incl?\w*\.?|with|after) (\d+% )?{_TAX}|{_TAX} ?(incl\w*|포함)")
_WITHOUT_VAT = re.compile(
    rf"(?i)\b(excl?\w*\.?|ex\.?|before|without|pre)[- ]{_TAX}|{_TAX} ?(excl\w*|별도|제외|미포함)"
)
_PAYMENT = re.compile(r"(?i)\b(payments?|balance|deposit)\b|입금|잔액|납부")
# They sell no models but their own, so another maker's model shows a mistaken file.
_MAKERS = ("openai", "anthropic", "gemini", "upstage")


def read_plain(table: Table, account: Account) -> Contents:
    columns = plain_columns(table)
    rows = [row for row in table.rows if not _is_remark(row, columns)]
    stated = table.currency(rows, columns.amount, columns.currency)
    values = table.numbers(rows, columns.amount, stated)
    currency, notes = _currency(table, stated, values)
    items = [_item(row, columns) for row in rows]
    roles = [_role(item) for item in items]
    places = minor_places(currency)
    kept = without_totals(table, rows, values, columns.date, places, roles, items)
    if paid_in := {items[i] for i in kept if roles[i] == "top-up"}:
        notes.append(f"Top-ups and payments are not usage, and were left out: {listed(paid_in)}.")
    kept = [i for i in kept if roles[i] != "top-up"]
    rows = [rows[i] for i in kept]
    if len(sellers := {row.at(columns.provider).lower() for row in rows} - {""}) > 1:
        raise InputError(f"It has rows of {listed(sellers)}. Keep to one provider in a file.")
    amounts = table.filled(rows, [values[i] for i in kept], columns.amount)
    meanings = [_meaning(table, row, columns, account) for row in rows]
    days = _days(table, rows, columns, meanings, account)
    taxes = table.numbers(rows, columns.vat, currency)
    projects = [row.at(columns.project) or None for row in rows]
    keeps, narrowing = covered(account, table.hints, projects)
    entries = []
    for i, row in enumerate(rows):
        if meanings[i].category == "credit" and amounts[i] > 0:
            raise table.error(
                row,
                f"{items[kept[i]]!r} is {amounts[i]:,f}, above zero. Give it a minus sign if it "
                "lowers the bill, or call it a top-up if it was money paid in ahead.",
            )
        if keeps[i]:
            start_ms, end_ms = span_ms(days[i], account)
            where = {"start_ms": start_ms, "end_ms": end_ms, "project": projects[i]}
            entries.append(
                Entry(meanings[i].line(item=items[kept[i]] or "Usage", **where), amounts[i])
            )
            if taxes[i]:
                entries.append(Entry(Meaning("tax").line(item="VAT", **where), taxes[i]))
    if _has_vat_inside(table, columns, entries):
        entries, note = with_vat_apart(entries, account, currency, table.hints)
        notes.append(note)
    return Contents(
        holds="costs", entries=entries, days=days, currency=currency, notes=notes + narrowing
    )


def _is_remark(row: Row, columns: PlainColumns) -> bool:
    """A line of words alone, such as a heading or a footnote."""
    filled = [cell for cell in row.cells if cell not in BLANKS]
    is_words = len(filled) == 1 and not re.match(r"\W*\d", filled[0]) and row.at(0) == filled[0]
    return is_words and (columns.amount != 0 or not re.search(r"\d", filled[0]))


def _item(row: Row, columns: PlainColumns) -> str:
    """Below the rows, a label such as VAT often stands where the date would."""
    words = " ".join(dict.fromkeys(filter(None, map(row.at, columns.items))))
    return words or (row.at(columns.date) if _is_label(row.at(columns.date)) else "")


def _is_label(text: str) -> bool:
    return _role(text) != "usage"


def _role(item: str) -> str:
    if is_top_up(item) or _PAYMENT.search(item):
        return "top-up"
    category = category_of(_WITHOUT_VAT.sub("", _WITH_VAT.sub("", item)))
    return "usage" if category == "other" else category


def _meaning(table: Table, row: Row, columns: PlainColumns, account: Account) -> Meaning:
    item = _WITHOUT_VAT.sub("", _WITH_VAT.sub("", _item(row, columns)))
    if (category := category_of(item)) != "usage":
        return Meaning(category)
    own = account.provider
    names = [anthropic_model(item) or "", *re.findall(r"[\w.:-]+", item.lower())]
    if model := next(filter(own.makes, names), None):
        return Meaning(category, model.rstrip(".:-"), token_kind(item))
    for maker in _MAKERS if own.name in _MAKERS else ():
        is_named = row.at(columns.provider).lower() == maker != own.name
        if is_named or any(map(PROVIDERS[maker].makes, names)):
            raise table.error(
                row,
                f"{item!r} is billed by {maker}, and the file was given for {own.name}. "
                "Keep to one provider in a file.",
            )
    return Meaning(category)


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
        currencies_in(table.title)
        or (is_whole and is_large)
        or (is_korean and (is_whole or is_large))
    ):
        raise InputError(
            "It does not say which currency its amounts are in. "
            "Pass --currency USD, or another such as --currency KRW --rate 1400."
        )
    return USD, ["The file names no currency, and is taken to be in USD. --currency names another."]


def _days(
    table: Table,
    rows: Sequence[Row],
    columns: PlainColumns,
    meanings: Sequence[Meaning],
    account: Account,
) -> list[Days]:
    if columns.date is None:
        return [table.hints.period("It has no column of dates")] * len(rows)
    zone = billing_zone(account.provider.name)
    rows = [Row(row.number, []) if _is_label(row.at(columns.date)) else row for row in rows]
    starts, ends = table.days(rows, columns.date, zone), table.days(rows, columns.end_date, zone)
    days = [
        start and (start[0], (end or start)[1]) for start, end in zip(starts, ends, strict=True)
    ]
    for row, found in zip(rows, days, strict=True):
        if found and found[1] <= found[0]:
            raise table.error(row, "it ends before it begins.")
    if dated := list(filter(None, days)):
        # Tax or a credit with no date is for the whole table.
        whole = min(first for first, _ in dated), max(after for _, after in dated)
        days = [
            found or (whole if meaning.category in ("tax", "credit") else None)
            for found, meaning in zip(days, meanings, strict=True)
        ]
    return table.filled(rows, days, columns.date)


def _has_vat_inside(table: Table, columns: PlainColumns, entries: Sequence[Entry]) -> bool:
    heading, given = table.header.at(columns.amount), table.hints.vat
    has_tax = any(entry.line.category == "tax" for entry in entries)
    texts = [heading, *(entry.line.item for entry in entries), "" if has_tax else table.title]
    is_inside = given == "included" if given else any(map(_WITH_VAT.search, texts))
    if is_inside and has_tax:
        raise InputError(
            "It lists VAT apart, and its amounts are said to include VAT too. "
            "Pass --vat excluded if they do not, or remove the VAT rows or column."
        )
    return is_inside
