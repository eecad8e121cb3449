"""A provider that fails many of its calls."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tokenbook.alerts.alert import PendingAlert
from tokenbook.alerts.context import RuleContext, dedup_key
from tokenbook.alerts.text import counted, listed, quoted
from tokenbook.budgets.rejections import BUSY, EXCEEDED, UNAVAILABLE, UNPRICED
from tokenbook.ledger.query import Filter
from tokenbook.ledger.time_windows import CallWindow
from tokenbook.model.periods import HOUR_MS

# These say nothing of the provider, for better or worse.
_OUR_OWN = (EXCEEDED, BUSY, UNPRICED, UNAVAILABLE, "caller_left", "proxy_stopped")
_SAMPLE = 20_000
_QUIET_MS = 6 * HOUR_MS


def check_error_rates(moment: RuleContext) -> Iterator[PendingAlert]:
    tuning = moment.tuning
    start_ms = moment.now_ms - tuning.errors_minutes * 60_000
    if moment.total(moment.day_of(start_ms), moment.today).errors < tuning.errors_min_calls:
        return
    span = CallWindow(
        moment.store,
        start_ms,
        moment.now_ms + 1,
        Filter("error", _OUR_OWN, exclude=True),
        Filter("usage_status", ("pending",), exclude=True),
    )
    calls: Counter[str] = Counter()
    failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
    found = span.counts(["provider", "model", "status", "error"], _SAMPLE)
    for (provider, model, status, error), count in found.items():
        calls[str(provider)] += count
        if error:
            kind = f"{quoted(error)}{f' ({status})' if status else ''} on model {quoted(model)}"
            failures[str(provider)][kind] += count
    for provider, kinds in failures.items():
        failed, ended = kinds.total(), calls[provider]
        if failed >= tuning.errors_min_calls and failed * 100 >= tuning.errors_percent * ended:
            yield PendingAlert(
                rule="errors",
                level="critical",
                title=f"Error rate of {failed * 100 // ended}% at {quoted(provider)}",
                lines=[
                    f"{failed:,} of the last {counted(ended, 'call')} failed, within "
                    f"{counted(tuning.errors_minutes, 'minute')}.",
                    *listed([f"{kind}: {count:,}." for kind, count in kinds.most_common()]),
                ],
                facts=[dedup_key("errors", provider)],
                quiet_ms=_QUIET_MS,
                subject="errors",
            )
