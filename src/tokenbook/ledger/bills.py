"""Providers' bills. A new one takes its period away from the others of its sort.

There are three sorts: costs by day, counts, and totals for many days. A total has an invoice's tax
and currency, and the days have the detail, so neither replaces the other.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec.structs import replace

from tokenbook.ledger.store import Store
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import Bill, BillLine, days_text

TOTALS_TYPE = "totals"


class WouldSplitLine(InputError):
    """A total for several days cannot be shared out between the old bill and the new."""

    def __init__(self, new: Bill, old: Bill, line: BillLine) -> None:
        super().__init__(
            f"Nothing was stored. The ledger has one figure for all of "
            f"{days_text(old.provider, line.start_ms, line.end_ms)} (from {old.source}), and the "
            f"new bill, for {days_text(new.provider, new.start_ms, new.end_ms)}, covers only "
            "part of that. Give a bill that covers all of those days, or none of them."
        )


def store_bills(store: Store, bills: Sequence[Bill]) -> list[Bill]:
    """Each replaces what was stored of its provider, account, sort and period. All or none.

    Returns what was replaced.
    """
    replaced: list[Bill] = []
    with store.writing():
        for done, new in enumerate(bills):
            _check(new)
            pieces = store.read_bills(new.provider, new.account, new.start_ms, new.end_ms)
            for old in apply_bills(pieces, bills[:done]):
                if _is_replaced_by(old, new):
                    replaced.append(_replaced_part(old, new))
        store.write_bills(bills)
    return replaced


def totals_and_days(
    store: Store, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> tuple[list[Bill], list[Bill]]:
    """The totals that overlap the period, and the other pieces. Both may be for the same time."""
    pieces = store.read_bills(provider, account, start_ms, end_ms)
    return [bill for bill in pieces if bill.is_total], [b for b in pieces if not b.is_total]


def stored_bills(
    store: Store, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> list[Bill]:
    """The pieces that overlap the period, whole: they and their lines may reach outside it.

    Time that no piece covers is unknown. A covered day with no line cost nothing. A total stands in
    place of its days, unless it reaches outside the period or was unfinished when they were taken.
    """
    totals, days = totals_and_days(store, provider, account, start_ms, end_ms)

    def stands(total: Bill) -> bool:
        rivals = overlapping_daily_bills(total, days)
        if total.open_from_ms and any(bill.obtained_ms > total.obtained_ms for bill in rivals):
            return False
        return not rivals or (start_ms <= total.start_ms and total.end_ms <= end_ms)

    return replace_days_with_totals(days, filter(stands, totals))


def overlapping_daily_bills(total: Bill, days: Iterable[Bill]) -> list[Bill]:
    """The costs by day that are for some of a total's time."""
    own = total.provider, total.account, "costs"
    return [b for b in days if (b.provider, b.account, b.holds) == own and b.overlaps(total)]


def replace_days_with_totals(days: Iterable[Bill], totals: Iterable[Bill]) -> list[Bill]:
    """Each total in place of the costs of its days, so that no time has two amounts."""
    bills = list(days)
    for total in totals:
        for rival in overlapping_daily_bills(total, bills):
            bills.remove(rival)
            bills += parts_outside(rival, total)
        bills.append(total)
    return sorted(bills, key=lambda bill: (bill.provider, bill.account, bill.holds, bill.start_ms))


def _check(bill: Bill) -> None:
    """A line outside its bill's period would not be replaced with it, and so would be doubled."""
    inside = (bill.start_ms <= line.start_ms < line.end_ms <= bill.end_ms for line in bill.lines)
    if bill.start_ms >= bill.end_ms or not all(inside):
        raise InputError(f"Nothing was stored: {bill.source} has lines outside its own period.")
    figures = (
        figure or 0
        for line in bill.lines
        for figure in (line.quantity, line.requests, line.cost_nanos, line.list_nanos)
    )
    if any(abs(figure) >= 2**63 for figure in figures):
        raise InputError("Nothing was stored: the bill has a figure too large to be true.")


def bill_type(bill: Bill) -> str:
    return TOTALS_TYPE if bill.is_total else bill.holds


def _is_replaced_by(old: Bill, new: Bill) -> bool:
    is_alike = (old.provider, old.account) == (new.provider, new.account)
    return is_alike and old.overlaps(new) and bill_type(old) == bill_type(new)


def apply_bills(pieces: Iterable[Bill], bills: Iterable[Bill]) -> list[Bill]:
    """What is left when each of the bills in turn has taken its period."""
    left = list(pieces)
    for new in bills:
        parts = (parts_outside(old, new) if _is_replaced_by(old, new) else [old] for old in left)
        left = [*chain.from_iterable(parts), new]
    return left


def _replaced_part(old: Bill, new: Bill) -> Bill:
    for line in old.lines:
        if any(line.start_ms < edge < line.end_ms for edge in (new.start_ms, new.end_ms)):
            raise WouldSplitLine(new, old, line)
    return slice_bill(old, max(old.start_ms, new.start_ms), min(old.end_ms, new.end_ms))


def parts_outside(bill: Bill, other: Bill) -> list[Bill]:
    spans = (bill.start_ms, other.start_ms), (other.end_ms, bill.end_ms)
    return [slice_bill(bill, start_ms, end_ms) for start_ms, end_ms in spans if start_ms < end_ms]


def slice_bill(bill: Bill, start_ms: int, end_ms: int) -> Bill:
    opens = bill.open_from_ms
    return replace(
        bill,
        start_ms=start_ms,
        end_ms=end_ms,
        lines=tuple(line for line in bill.lines if start_ms <= line.start_ms < end_ms),
        open_from_ms=None if opens is None or opens >= end_ms else max(opens, start_ms),
    )
