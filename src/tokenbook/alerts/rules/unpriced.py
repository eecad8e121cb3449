"""Models whose usage has no price, so that totals and budgets run low."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tokenbook.alerts.alert import FOREVER_MS, PendingAlert
from tokenbook.alerts.context import RuleContext, dedup_key
from tokenbook.alerts.text import counted, listed, quoted
from tokenbook.budgets.rejections import UNPRICED
from tokenbook.ledger.query import Filter
from tokenbook.ledger.time_windows import CallWindow, unpriced_models
from tokenbook.model.periods import DAY_MS

_MOST_REFUSALS = 20_000


def check_unpriced_models(moment: RuleContext) -> Iterator[PendingAlert]:
    models = {
        dedup_key("unpriced", provider, model): (calls, quoted(model), quoted(provider), what)
        for provider, model, calls, what in (*_refused(moment), *_used(moment))
        if calls >= moment.tuning.unpriced_min_calls
    }
    if not (new := moment.untold(models)):
        return
    found = sorted((models[name] for name in new), reverse=True)
    lines = [
        f"{model} at {provider}: {counted(calls, 'call')} {what}."
        for calls, model, provider, what in found
    ]
    which = f"model {found[0][1]}" if len(new) == 1 else counted(len(new), "model")
    yield PendingAlert(
        rule="unpriced",
        title=f"No price for {which}",
        lines=[
            *listed(lines),
            "Totals and budgets leave out unpriced usage. Run tokenbook prices update, or "
            "add a price to the settings.",
        ],
        facts=list(new),
        quiet_ms=FOREVER_MS,
        subject="unpriced",
    )


def _used(moment: RuleContext) -> Iterator[tuple[str, str, int, str]]:
    kinds: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    start_ms = min(moment.news_from_ms, moment.now_ms - DAY_MS)
    for provider, model, kind, calls in unpriced_models(moment.store, start_ms, moment.now_ms + 1):
        kinds[provider, model][kind] = calls
    for (provider, model), by_kind in kinds.items():
        what = f"with no rate for {quoted(', '.join(sorted(by_kind)))}"
        yield provider, model, max(by_kind.values()), what


def _refused(moment: RuleContext) -> Iterator[tuple[str, str, int, str]]:
    """A block budget turns such a model down, so it never has any usage."""
    if not any(budget.action == "block" for budget in moment.settings.budgets):
        return
    span = CallWindow(
        moment.store, moment.news_from_ms, moment.now_ms + 1, Filter("error", (UNPRICED,))
    )
    calls: Counter[tuple[str, str]] = Counter()
    found = span.counts(["provider", "unpriced_model"], _MOST_REFUSALS)
    for (provider, model), count in found.items():
        if model:
            calls[str(provider), str(model)] += count
    for names, count in calls.items():
        yield *names, count, "refused under a limit"
