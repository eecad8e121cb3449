"""Models whose usage has no price, so that totals and budgets run low."""

from collections import defaultdict
from collections.abc import Iterator

from tokenbook.alerts.alert import FOR_GOOD_MS, Finding
from tokenbook.alerts.rules.moment import Moment, fact
from tokenbook.alerts.text import counted, listed, quoted
from tokenbook.core.periods import DAY_MS
from tokenbook.ledger.recent import unpriced_models


def new_unpriced_models(moment: Moment) -> Iterator[Finding]:
    kinds: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    start_ms = min(moment.news_from_ms, moment.now_ms - DAY_MS)
    for provider, model, kind, calls in unpriced_models(moment.store, start_ms, moment.now_ms + 1):
        kinds[provider, model][kind] = calls
    models = {
        fact("unpriced", *model): (most, model)
        for model, calls_by_kind in kinds.items()
        if (most := max(calls_by_kind.values())) >= moment.tuning.unpriced_min_calls
    }
    if not (new := moment.untold(models)):
        return
    found = sorted((models[name] for name in new), reverse=True)
    lines = [
        f"{quoted(model)} at {quoted(provider)}: no rate for "
        f"{quoted(', '.join(sorted(kinds[provider, model])))} in {counted(calls, 'call')}."
        for calls, (provider, model) in found
    ]
    which = f"model {quoted(found[0][1][1])}" if len(new) == 1 else counted(len(new), "model")
    yield Finding(
        rule="unpriced",
        title=f"No price for {which}",
        lines=[
            *listed(lines),
            "Totals and budgets leave out unpriced usage. Run tokenbook doctor for the fix.",
        ],
        facts=list(new),
        quiet_ms=FOR_GOOD_MS,
        subject="unpriced",
    )
