"""A reconciliation by the provider's days, beside the calls that were made in them."""

from datetime import date, timedelta, tzinfo
from itertools import groupby

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.store import Store
from tokenbook.model.call import BILLED
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import billing_zone
from tokenbook.reconcile.gap.result import Reconciliation
from tokenbook.reports.queries import parse_days
from tokenbook.reports.report import ReportLine, sum_totals

_MOST_DAYS = 400


class BillDays(msgspec.Struct, frozen=True):
    """One day, or the days that a bill gives one amount for."""

    since: date
    until: date
    calls: ReportLine
    # Both None where there is no bill.
    billed_nanos: int | None = None
    gap_nanos: int | None = None
    # The cost of calls near midnight that the provider booked into these days, less out of them.
    moved_nanos: int = 0


def billed_calls(found: Reconciliation) -> Query:
    own = {"provider": found.provider, "account": found.account, "billing": BILLED}
    where = tuple(Filter(name, (value,)) for name, value in own.items())
    return Query((), where, found.since, found.until, billing_zone(found.provider))


def bill_days(store: Store, found: Reconciliation) -> list[BillDays]:
    """Usage alone: tax, credits and other charges have no calls to stand beside."""
    by_day = store.totals(replace(billed_calls(found), by=("day",)))
    daily = {date.fromisoformat(str(day)): totals for (day,), totals in by_day.items()}
    usage = sorted((r for r in found.rows if r.category == "usage"), key=lambda r: r.since)
    days = []
    for (since, until), group in groupby(usage, key=lambda row: (row.since, row.until)):
        rows = list(group)
        own = sum_totals([daily.pop(day) for day in list(daily) if since <= day <= until])
        compared, billed = sum(row.ledger_nanos for row in rows), [row.billed_nanos for row in rows]
        total = None if None in billed else sum(filter(None, billed))
        gap = None if total is None else total - compared
        days.append(BillDays(since, until, own, total, gap, compared - own.totals.cost_nanos))
    days += [BillDays(day, day, ReportLine((), totals)) for day, totals in daily.items()]
    return sorted(days, key=lambda each: each.since)


def months_to_compare(
    since: str | None, until: str | None, zone: tzinfo
) -> tuple[date, date | None]:
    """With no dates, this month so far; in its first week, while bills come in, the last too."""
    today, last = parse_days("today", zone)[0], parse_days(until, zone)[1] if until else None
    usual = (last or today - timedelta(7)).replace(day=1)
    first = parse_days(since, zone)[0] if since else usual
    if last and last < first:
        raise InputError(f"The period ends ({last}) before it begins ({first}).")
    if ((last or today) - first).days > _MOST_DAYS:
        raise InputError(f"Bills are shown for up to {_MOST_DAYS} days. Choose a shorter period.")
    return first, last
