"""A source of calls that has stopped, at hours when it is usually at work."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date

from tokenbook.alerts.alert import PendingAlert
from tokenbook.alerts.context import WEEK, RuleContext, dedup_key
from tokenbook.alerts.text import counted, quoted
from tokenbook.ledger.query import Filter, Group
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.periods import DAY_MS, HOUR_MS, from_ms

_SOURCE = ("source", "provider", "account")
# An import ends whenever its file does.
_LIVE = Filter("source", ("import",), exclude=True)
_WEEK_MS = 7 * DAY_MS
# For a source that works too few hours to be missed by those, such as a nightly job.
_MISSED_DAYS = 5


def check_silent_sources(moment: RuleContext) -> Iterator[PendingAlert]:
    days: defaultdict[Group, list[date]] = defaultdict(list)
    for group in moment.totals([*_SOURCE, "day"], moment.today - 3 * WEEK, moment.today, _LIVE):
        days[group[:-1]].append(date.fromisoformat(str(group[-1])))
    for source, active in days.items():
        where = [Filter(name, (str(value),)) for name, value in zip(_SOURCE, source, strict=True)]
        last_day = moment.start_ms(max(active)), min(moment.end_ms(max(active)), moment.now_ms + 1)
        if moment.now_ms - last_day[1] > _WEEK_MS:
            continue
        last_ms = CallWindow(moment.store, *last_day, *where).last_call_ms()
        name = dedup_key("silence", source, last_ms)
        if last_ms is None or moment.is_told(name):
            continue
        # The same hours of the last two weeks, or of one if the source is newer than that.
        weeks = (1, 2) if min(active) <= max(active) - 2 * WEEK else (1,)
        spans = ((last_ms - n * _WEEK_MS, moment.now_ms - n * _WEEK_MS) for n in weeks)
        if all(_was_at_work(moment, *span, where) for span in spans):
            door, provider, account = map(quoted, source)
            hours = counted((moment.now_ms - last_ms) // HOUR_MS, "hour")
            last = from_ms(last_ms).astimezone(moment.zone)
            yield PendingAlert(
                rule="silence",
                title=f"Source {door} has been silent on {provider} for {hours}",
                lines=[
                    f"Its last call, for account {account}, was at {last:%Y-%m-%d %H:%M %Z}. "
                    "It usually has calls at these hours of the week.",
                    "The program may be down, or calling the provider without tokenbook.",
                ],
                facts=[name],
                subject="silence",
            )


def _was_at_work(moment: RuleContext, start_ms: int, end_ms: int, where: list[Filter]) -> bool:
    least = moment.tuning.silence_hours
    if end_ms - start_ms < least * HOUR_MS:
        return False
    hours = CallWindow(moment.store, start_ms + 1, end_ms, *where).active_hours()
    return len(hours) >= least or len(set(map(moment.day_of, hours))) >= _MISSED_DAYS
