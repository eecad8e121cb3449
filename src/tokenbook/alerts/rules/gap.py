"""A stored bill that the ledger does not account for."""

from collections.abc import Callable, Iterator
from datetime import date, timedelta

from tokenbook.alerts.alert import PendingAlert
from tokenbook.alerts.context import SPEND, RuleContext, dedup_key
from tokenbook.alerts.text import format_usd, quoted
from tokenbook.ledger.bills import stored_bills
from tokenbook.ledger.query import Filter, Query
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import period_days
from tokenbook.providers.bills import billing_day
from tokenbook.reconcile.gap.result import Reconciliation

# Takes a provider, an account, and the first and last day.
Compare = Callable[[str, str, date, date], Reconciliation]
_DAY = timedelta(1)
_CENT_NANOS = 10**7


def check_bill_gaps(moment: RuleContext, compare: Compare) -> Iterator[PendingAlert]:
    last_month = period_days("month", moment.today.replace(day=1) - _DAY)
    for month in (last_month, period_days("month", moment.today)):
        span = moment.start_ms(month[0]), moment.end_ms(month[1])
        bills = stored_bills(moment.store, None, None, *span)
        for provider, account in sorted(
            {(b.provider, b.account) for b in bills if b.holds == "costs"}
        ):
            name = dedup_key("gap", provider, account, month[0])
            if moment.is_told(name) or not (begun := _first_whole_day(moment, provider, account)):
                continue
            since, until = max(month[0], begun), min(month[1], billing_day(provider, moment.now_ms))
            if since > until:
                continue
            found = compare(provider, account, since, until)
            if found.disputed_nanos > max(
                found.tolerated_nanos, to_nanos(moment.tuning.gap_min_usd)
            ):
                yield _finding(found, name)


def _first_whole_day(moment: RuleContext, provider: str, account: str) -> date | None:
    """A bill reaches back to before the account's calls were recorded, and that is no gap."""
    where = SPEND, Filter("provider", (provider,)), Filter("account", (account,))
    days = moment.store.totals(Query(("day",), where, zone=moment.zone))
    if not days:
        return None
    first = date.fromisoformat(min(str(day) for (day,) in days))
    return billing_day(provider, moment.end_ms(first) - 1) + _DAY


def _finding(found: Reconciliation, name: str) -> PendingAlert:
    sums = {cause: sum(row.beyond_rounding(cause) for row in found.rows) for cause in found.causes}
    causes = [entry for entry in sums.items() if abs(entry[1]) >= _CENT_NANOS]
    causes.sort(key=lambda entry: -abs(entry[1]))
    parts = (f"{cause.replace('_', ' ')} {format_usd(nanos)}" for cause, nanos in causes)
    lines = [
        f"From {found.since} to {found.until}, account {quoted(found.account)} was billed "
        f"{format_usd(found.billed_nanos)}, and the ledger has {format_usd(found.ledger_nanos)}.",
        f"By cause: {', '.join(parts) or 'gaps on different days that cancel out'}.",
    ]
    if abs(found.disputed_nanos - abs(found.gap_nanos)) >= _CENT_NANOS:
        lines.append(
            "Without tax, credits, rounding and the last unfinished days, the differences add up "
            f"to {format_usd(found.disputed_nanos)}."
        )
    if found.incomplete_calls:
        lines.append(f"Calls whose cost is not fully known: {found.incomplete_calls:,}.")
    return PendingAlert(
        rule="gap",
        title=f"Reconciliation gap of {format_usd(found.disputed_nanos)} "
        f"at {quoted(found.provider)}",
        lines=[*lines, "Run tokenbook reconcile for the days and models."],
        facts=[name],
    )
