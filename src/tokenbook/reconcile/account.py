"""Which stored bill a comparison uses where there are two, and what it says of the other."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date

from tokenbook.config.settings import Account
from tokenbook.ledger.bills import (
    overlapping_daily_bills,
    replace_days_with_totals,
    totals_and_days,
)
from tokenbook.ledger.store import Store
from tokenbook.model.money import usd
from tokenbook.providers.bills import Bill, BillLine, billing_period, days_text


def bills_to_compare(
    store: Store, account: Account, days: tuple[date, date], fresh: Sequence[Bill]
) -> tuple[list[Bill], list[str]]:
    """What was just given or fetched; else the days, if they cover a total's time; else that."""
    provider = account.provider.name
    start_ms, end_ms = billing_period(provider, *days)
    totals, daily = totals_and_days(store, provider, account.name, start_ms, end_ms)
    used, notes = [], []
    for total in totals:
        rivals, new = overlapping_daily_bills(total, daily), overlapping_daily_bills(total, fresh)
        span = total.start_ms, total.end_ms
        is_asked_for = start_ms <= span[0] and span[1] <= end_ms
        covered_ms = sum(min(b.end_ms, span[1]) - max(b.start_ms, span[0]) for b in rivals)
        is_covered = covered_ms == span[1] - span[0]
        is_better = any(bill.is_total for bill in new) if new else not is_covered
        if not rivals or (is_asked_for and is_better):
            used.append(total)
        if rivals and is_asked_for:
            lines = (line for b in rivals for line in b.lines if span[0] <= line.start_ms < span[1])
            sources = " and ".join(dict.fromkeys(bill.source for bill in rivals))
            notes.append(
                f"Two bills are kept for {days_text(provider, *span)}: {_sum_text(total.lines)} "
                f"from {total.source}, and {_sum_text(lines)} by day from {sources}."
            )
    return replace_days_with_totals(daily, used), notes


def replacement_notes(replaced: Iterable[Bill], new: Sequence[Bill]) -> Iterator[str]:
    """A source that revises its own days needs no remark."""
    for old in replaced:
        is_revised = not old.is_total and any(bill.source == old.source for bill in new)
        if old.holds == "costs" and old.lines and not is_revised:
            yield (
                f"This bill replaces the {_sum_text(old.lines)} that was stored for "
                f"{days_text(old.provider, old.start_ms, old.end_ms)} from {old.source}."
            )


def _sum_text(lines: Iterable[BillLine]) -> str:
    amounts = [(line.cost_nanos or 0, line.category == "tax") for line in lines]
    total, tax = sum(n for n, _ in amounts), sum(n for n, is_tax in amounts if is_tax)
    return f"${usd(total):,.2f}" + (f" (${usd(tax):,.2f} of it tax)" if tax else "")
