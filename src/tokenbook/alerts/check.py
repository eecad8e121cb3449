"""Runs every alert rule on a ledger, and records the alerts that are new."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import msgspec

from tokenbook.alerts import budget_rules, traffic_rules
from tokenbook.alerts.alert import Alert, PendingAlert
from tokenbook.alerts.context import RuleContext
from tokenbook.alerts.delivery import channel_labels, configured_channels
from tokenbook.alerts.state import open_state
from tokenbook.config.sections import RuleName
from tokenbook.ledger.store import Store
from tokenbook.pricing.book import PriceBook

_RULES: dict[RuleName, Callable[[RuleContext], Iterator[PendingAlert]]] = {
    "threshold": budget_rules.check_thresholds,
    "refusal": budget_rules.check_rejections,
    "forecast": budget_rules.check_forecasts,
    "spike": traffic_rules.check_spikes,
    "errors": traffic_rules.check_error_rates,
    "unpriced": traffic_rules.check_unpriced_models,
    "silence": traffic_rules.check_silent_sources,
    "digest": traffic_rules.check_digest,
    "gap": traffic_rules.check_bill_gaps,
}


class AlertCheck(msgspec.Struct):
    """The alerts that one check raised, and a sentence for each rule that could not run."""

    raised: list[Alert] = []
    failures: list[str] = []


def check_alerts(
    home: Path, store: Store, prices: PriceBook, now_ms: int, skip: Collection[RuleName] = ()
) -> AlertCheck:
    """Record each new alert with a pending delivery to each channel. Nothing is sent here."""
    settings, check = prices.settings, AlertCheck()
    channels = channel_labels(configured_channels(settings.alerts))
    if channels:
        settings.require_counters("alerts")
    with open_state(home, settings.counters_service) as state:
        context = RuleContext(store, prices, state, now_ms)
        for name, rule in _RULES.items():
            if name in settings.alerts.off or name in skip:
                continue
            try:
                pending = list(rule(context))
            except Exception as error:  # One failing rule must not stop the others.
                check.failures.append(f"The {name} alert cannot be checked: {error!r}.")
                continue
            recorded = (state.record(p, channels, now_ms, settings.alerts.burst) for p in pending)
            check.raised += filter(None, recorded)
        if not check.failures:
            state.record_check(now_ms)
    return check
