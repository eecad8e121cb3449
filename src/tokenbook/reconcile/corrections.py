"""Finds the stored bills that a new one corrects, although they are for other days.

A table whose only dates are invoice dates is stored under those dates, which are usually in the
month after the usage. The same invoice with its real period must then take its place.
"""

from collections.abc import Iterator, Sequence

from tokenbook.ledger.bills import BillStore, bill_id, bill_type
from tokenbook.model.money import CENT_NANOS
from tokenbook.model.periods import DAY_MS
from tokenbook.providers.bills import Bill, billing_day, days_text

# The note that marks such a bill begins with this, also in ledgers of earlier versions.
INVOICE_DATE_NOTE = "Each amount is counted as usage on its"
# How far from its period a bill with a wrong date is looked for.
NEAR_MS = 62 * DAY_MS


def find_corrected(store: BillStore, new: Sequence[Bill]) -> tuple[list[Bill], list[str]]:
    """Return the stored bills to delete, and notes on those that only the user can judge."""
    corrected, notes = [], []
    for bill, old in _nearby_pairs(store, new):
        is_same_total = abs(_total_nanos(old) - _total_nanos(bill)) < CENT_NANOS // 2
        is_misdated = _is_under_invoice_date(old) and not _is_under_invoice_date(bill)
        may_be_its_invoice = is_misdated and _ends_in_next_month(old, bill)
        is_same_file = old.source == bill.source and len(old.lines) == len(bill.lines)
        if may_be_its_invoice and (is_same_total or is_same_file):
            corrected.append(old)
        elif may_be_its_invoice or (is_same_total and not old.overlaps(bill)):
            days = days_text(old.provider, old.start_ms, old.end_ms)
            reason = "has the same total" if is_same_total else "is dated by its invoice"
            notes.append(
                f"The bill that is stored for {days} from {old.source} {reason}. If it is this "
                f"one under a wrong date, run `tokenbook bills remove {bill_id(old)}`."
            )
    return list(dict.fromkeys(corrected)), notes


def _nearby_pairs(store: BillStore, new: Sequence[Bill]) -> Iterator[tuple[Bill, Bill]]:
    """Pair each new bill of costs with those near it that no new bill replaces anyway."""
    for bill in filter(_total_nanos, new):
        span = bill.start_ms - NEAR_MS, bill.end_ms + NEAR_MS
        for old in filter(_total_nanos, store.read_bills(bill.provider, bill.account, *span)):
            if not any(old.overlaps(each) and bill_type(old) == bill_type(each) for each in new):
                yield bill, old


def _ends_in_next_month(old: Bill, new: Bill) -> bool:
    old_last, new_last = (billing_day(b.provider, b.end_ms - 1) for b in (old, new))
    months = (old_last.year - new_last.year) * 12 + old_last.month - new_last.month
    return new.start_ms <= old.start_ms and new_last < old_last and months <= 1


def _total_nanos(bill: Bill) -> int:
    return sum(line.cost_nanos or 0 for line in bill.lines)


def _is_under_invoice_date(bill: Bill) -> bool:
    return any(note.startswith(INVOICE_DATE_NOTE) for note in bill.notes)
