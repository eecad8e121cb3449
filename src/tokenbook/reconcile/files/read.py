"""A file of any known layout as a bill."""

import re
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.model.periods import now_ms
from tokenbook.providers.bills import Bill, BillLine, billing_day, billing_period, days_text
from tokenbook.reconcile.currencies import USD, one_currency
from tokenbook.reconcile.files.google_export import json_rows, table_rows
from tokenbook.reconcile.files.layouts import GOOGLE_EXPORT, PLAIN, Layout, find_table
from tokenbook.reconcile.hints import BillHints
from tokenbook.reconcile.providers.google_export import Row, bill_from_export_rows
from tokenbook.reconcile.tables.entries import (
    Entry,
    bill_of,
    in_dollars,
    is_korean,
    rate_notes,
    span_ms,
    with_vat_apart,
)
from tokenbook.reconcile.tables.grid import file_content
from tokenbook.reconcile.tables.values import numeral


def bill_from_total(account: Account, total: str, hints: BillHints) -> Bill:
    span = span_ms(hints.period("A total has no dates"), account)
    typed = numeral(total)
    currency = one_currency({typed.currency} if typed.currency else set(), hints.currency) or USD
    amount = typed.value(hints.decimal or typed.mark_in(currency))
    if amount < 0:
        raise InputError(f"--total {total} is negative. Give what the invoice charges for usage.")
    entries = [Entry(BillLine(start_ms=span[0], end_ms=span[1], item="Invoice total"), amount)]
    notes = []
    if hints.vat == "included":
        entries, note = with_vat_apart(entries, account, currency, hints)
        notes.append(note)
    elif hints.vat is None:
        if currency != USD or is_korean(account, currency):
            raise InputError(
                f"Say whether {total} has VAT in it: pass --vat included or --vat excluded."
            )
        notes.append("The total is taken to hold no VAT. If it does, pass --vat included.")
    lines = list(in_dollars(entries, currency, hints))
    notes += rate_notes(currency, hints)
    return bill_of(account, "costs", "a typed total", span, lines, now_ms(), notes)


def read_bill_file(path: Path, account: Account, hints: BillHints) -> list[Bill]:
    try:
        bill = _read(path, account, hints)
        _check_range(bill)
        return [(_for_whole_period if hints.whole_period else _for_own_days)(bill, account, hints)]
    except RecursionError:
        raise InputError(f"{path.name}: Its JSON is nested too deeply to be a bill.") from None
    except InputError as error:
        if str(error).startswith(path.name):
            raise
        raise InputError(f"{path.name}: {error}") from None


def _read(path: Path, account: Account, hints: BillHints) -> Bill:
    content = file_content(path)
    # What the provider had finished is judged by when the file was saved.
    saved_ms = min(path.stat().st_mtime_ns // 10**6, now_ms())
    if isinstance(content, str) and re.match(r"\s*(\[\s*[{\]]|{)", content):
        rows = json_rows(content)
        _check_fit(GOOGLE_EXPORT, account, hints)
        return _google_bill(rows, path, account, hints, saved_ms)
    layout, table = find_table(content, hints)
    _check_fit(layout, account, hints)
    if not layout.read:
        bill = _google_bill(table_rows(table), path, account, hints, saved_ms)
        return replace(bill, notes=(*table.notes, *bill.notes))
    found = layout.read(table, account)
    if not found.days:
        raise InputError(" ".join(["It has no rows of usage.", *found.notes]))
    days = min(found.days)[0], max(after for _, after in found.days)
    lines = list(in_dollars(found.entries, found.currency, hints))
    notes = table.notes + found.notes + rate_notes(found.currency, hints)
    return bill_of(account, found.holds, path.name, span_ms(days, account), lines, saved_ms, notes)


def _check_range(bill: Bill) -> None:
    """The store adds a bill's lines up in 64 bits."""
    for name in ("cost_nanos", "list_nanos", "quantity", "requests"):
        if sum(abs(getattr(line, name) or 0) for line in bill.lines) >= 2**63:
            raise InputError("Its figures are too large to be true. Look for a damaged number.")


def _check_fit(layout: Layout, account: Account, hints: BillHints) -> None:
    if layout.providers and account.provider.name not in layout.providers:
        raise InputError(
            f"It is {layout.name}, and was given for {account.provider.name}. "
            f"Give it to `tokenbook reconcile {layout.providers[0]}`."
        )
    if hints.vat == "included" and layout is not PLAIN:
        raise InputError(f"It is {layout.name}, whose amounts are before VAT. Leave out --vat.")
    if layout is GOOGLE_EXPORT and (hints.rate or hints.currency):
        raise InputError("Its rows state their currency and rate. Leave out --currency and --rate.")


def _google_bill(
    rows: Iterable[Row], path: Path, account: Account, hints: BillHints, saved_ms: int
) -> Bill:
    bill = bill_from_export_rows(
        rows,
        provider=account.provider.name,
        account=account.name,
        source=path.name,
        projects=account.settings.projects,
        except_projects=hints.other_projects,
        obtained_ms=saved_ms,
    )
    # An export of a UTC month begins in the afternoon of Google's day before it.
    first = billing_day(bill.provider, bill.start_ms)
    if (first + timedelta(1)).day == 1 and first < billing_day(bill.provider, bill.end_ms - 1):
        note = (
            f"It begins on {first} in Pacific time. If it was cut at midnight UTC, its first and "
            "last days are incomplete: export whole Pacific days."
        )
        return replace(bill, notes=(*bill.notes, note))
    return bill


def _for_own_days(bill: Bill, account: Account, hints: BillHints) -> Bill:
    if not (hints.since and hints.until):
        return bill
    start_ms, end_ms = billing_period(account.provider.name, hints.since, hints.until)
    if bill.start_ms <= start_ms and end_ms <= bill.end_ms:
        return bill
    note = (
        f"{bill.source} has rows for {days_text(bill.provider, bill.start_ms, bill.end_ms)} only. "
        f"If it is all that was billed from {hints.since} to {hints.until}, pass --whole-period."
    )
    return replace(bill, notes=(*bill.notes, note))


def _for_whole_period(bill: Bill, account: Account, hints: BillHints) -> Bill:
    start_ms, end_ms = span_ms(hints.period("--whole-period needs a period"), account)
    if bill.end_ms <= start_ms or bill.start_ms >= end_ms:
        own = days_text(bill.provider, bill.start_ms, bill.end_ms)
        raise InputError(f"Its rows are for {own}, which is outside --since and --until.")
    span = min(start_ms, bill.start_ms), max(end_ms, bill.end_ms)
    return bill_of(account, bill.holds, bill.source, span, bill.lines, bill.obtained_ms, bill.notes)
