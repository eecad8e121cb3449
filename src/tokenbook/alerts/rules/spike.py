"""A day, or an hour, that costs far more than those before it."""

from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction

from tokenbook.alerts.alert import PendingAlert
from tokenbook.alerts.context import SPEND, WEEK, RuleContext, dedup_key
from tokenbook.alerts.text import doubts, format_usd, not_priced, quoted
from tokenbook.ledger.time_windows import CallWindow, spend_by_hour
from tokenbook.model.money import to_nanos
from tokenbook.model.periods import HOUR_MS, from_ms

_NORM = 2 * WEEK
# An hour is a spike only if it also costs this much of a busy day.
_HOUR_SHARE = Fraction(1, 4)


def check_spikes(moment: RuleContext) -> Iterator[PendingAlert]:
    for day in moment.days_with_news():
        name = dedup_key("spike", day)
        if day not in moment.spend_by_day or not moment.has_norm(day) or moment.is_told(name):
            continue
        for span_name, unit, span, norm, least in _suspects(moment, day):
            # The rollups also hold old calls that were imported with no time.
            if (spent := span.spend()[()]) > least:
                ratio = Decimal(spent) / norm if norm else 0
                times = f", {ratio:,.1f} times as much" if ratio >= 2 else ""
                lines = [
                    f"A busy {unit} of the two weeks before cost {format_usd(norm)}. This is "
                    f"{format_usd(spent - norm)} more{times}.",
                    *_causes(moment, day, span, norm),
                    *doubts(not_priced(moment.spend_by_day[day])),
                ]
                title = f"Spend spike: {format_usd(spent)} {span_name}"
                yield PendingAlert(rule="spike", title=title, lines=lines, facts=[name])
                break


def _suspects(moment: RuleContext, day: date) -> Iterator[tuple[str, str, CallWindow, int, int]]:
    """Spans that the rollups put over their limit: name, unit, calls, norm and that limit."""
    start_ms, end_ms = moment.start_ms(day), min(moment.end_ms(day), moment.now_ms + 1)
    spent = moment.spend_by_day[day].cost_nanos
    busy_day = _busy({d: totals.cost_nanos for d, totals in moment.spend_by_day.items()}, day)
    if spent > (least := _limit(moment, busy_day)):
        yield f"on {day}", "day", CallWindow(moment.store, start_ms, end_ms, SPEND), busy_day, least
    hours = spend_by_hour(moment.store, moment.start_ms(day - _NORM), end_ms)
    peaks: dict[date, int] = {}
    for hour_ms, nanos in hours.items():
        its_day = moment.day_of(hour_ms)
        peaks[its_day] = max(peaks.get(its_day, 0), nanos)
    busy_hour = _busy(peaks, day)
    least = max(_limit(moment, busy_hour), int(busy_day * _HOUR_SHARE))
    for hour_ms, nanos in hours.items():
        if nanos > least and hour_ms >= max(start_ms, moment.news_from_ms - HOUR_MS):
            name = f"in the hour from {from_ms(hour_ms).astimezone(moment.zone):%Y-%m-%d %H:%M %Z}"
            span = CallWindow(
                moment.store, hour_ms, min(hour_ms + HOUR_MS, moment.now_ms + 1), SPEND
            )
            yield name, "hour", span, busy_hour, least


def _busy(by_day: Mapping[date, int], day: date) -> int:
    """The second highest, so that one earlier spike hides no other; or a weekly job's cost."""
    before = sorted(nanos for earlier, nanos in by_day.items() if day - _NORM <= earlier < day)
    return max([*before[-2:][:1], by_day.get(day - WEEK, 0)])


def _limit(moment: RuleContext, norm: int) -> int:
    tuning = moment.tuning
    return max(int(norm * Fraction(tuning.spike_factor)), norm + to_nanos(tuning.spike_min_usd))


def _causes(moment: RuleContext, day: date, span: CallWindow, norm: int) -> Iterator[str]:
    """What has grown most over its usual share, which need not be what costs most."""
    for dimension in ("model", "feature", "user"):
        before = moment.totals([dimension], day - _NORM, day - timedelta(1), SPEND)
        whole = sum(totals.cost_nanos for totals in before.values()) or 1
        usual = {group: totals.cost_nanos * norm // whole for group, totals in before.items()}
        now = span.spend([dimension])
        _, group = max(((n - usual.get(g, 0), g) for g, n in now.items()), key=lambda e: e[0])
        if group != (None,) or len(now) > 1:
            yield (
                f"{dimension.capitalize()} {quoted(group[0])}: {format_usd(now[group])}, "
                f"usually {format_usd(usual.get(group, 0))}."
            )
