"""A summary of the last whole day or week."""

from collections.abc import Iterator
from datetime import timedelta

from tokenbook.alerts.alert import PendingAlert
from tokenbook.alerts.context import SPEND, RuleContext, dedup_key
from tokenbook.alerts.text import counted, doubts, format_usd, not_priced, quoted
from tokenbook.model.periods import from_ms, period_days

_DAY = timedelta(1)
_TOP = 3


def check_digest(moment: RuleContext) -> Iterator[PendingAlert]:
    tuning = moment.tuning
    if not tuning.digest:
        return
    period = "day" if tuning.digest == "daily" else "week"
    # Until its hour has come, the digest that is due is the one before.
    clock = from_ms(moment.now_ms).astimezone(moment.zone) - timedelta(hours=tuning.digest_hour)
    first, last = period_days(period, period_days(period, clock.date())[0] - _DAY)
    if moment.is_told(name := dedup_key("digest", period, first)):
        return
    total, before = (
        moment.total(first, last, SPEND),
        moment.total(*period_days(period, first - _DAY), SPEND),
    )
    if not (total.calls or before.calls):
        return
    month = moment.total(last.replace(day=1), last, SPEND)
    lines = [
        f"{counted(total.calls, 'call')}, {total.errors:,} with an error.",
        *doubts(not_priced(total)),
    ]
    for label, other in ((f"The {period} before", before), (f"The month up to {last}", month)):
        doubt = f" ({counted(n, 'call')} not fully priced)" if (n := not_priced(other)) else ""
        lines.append(f"{label}: {format_usd(other.cost_nanos)}{doubt}.")
    for dimension in ("model", "feature", "user"):
        found = moment.totals([dimension], first, last, SPEND)
        top = sorted(found.items(), key=lambda entry: -entry[1].cost_nanos)[:_TOP]
        if any(value and totals.cost_nanos for (value,), totals in top):
            parts = (
                f"{quoted(value)} {format_usd(t.cost_nanos)}" for (value,), t in top if t.cost_nanos
            )
            lines.append(f"Top {dimension}s: {', '.join(parts)}.")
    days = f"on {first}" if first == last else f"from {first} to {last}"
    title = f"{tuning.digest.capitalize()} digest: {format_usd(total.cost_nanos)} {days}"
    yield PendingAlert(rule="digest", level="info", title=title, lines=lines, facts=[name])
