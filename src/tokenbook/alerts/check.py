"""Runs every alert rule on a ledger, and records the alerts that are new."""

from collections.abc import Callable, Collection, Iterator
from datetime import date
from pathlib import Path

import msgspec

from tokenbook.alerts import budget_rules, traffic_rules
from tokenbook.alerts.alert import Alert, PendingAlert
from tokenbook.alerts.context import RuleContext
from tokenbook.alerts.delivery import channel_labels, configured_channels
from tokenbook.alerts.state import open_state
from tokenbook.config.sections import RuleName
from tokenbook.config.settings import Account, ProviderSettings
from tokenbook.ledger.store import Store
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import provider_named
from tokenbook.reconcile.account import reconcile_account
from tokenbook.reconcile.gap.result import Reconciliation

_Rule = Callable[[RuleContext], Iterator[PendingAlert]]


class AlertCheck(msgspec.Struct):
    """The alerts that one check raised, and a sentence for each rule that could not run."""

    raised: list[Alert] = []
    failures: list[str] = []


def _rules(store: Store, prices: PriceBook) -> dict[RuleName, _Rule]:
    def reconcile(provider: str, name: str, since: date, until: date) -> Reconciliation:
        # A stored bill can be compared even if the settings no longer have its account.
        account = Account(name, provider_named(provider), name, None, ProviderSettings())
        return reconcile_account(store, prices, account, (since, until), fetch=False).reconciliation

    return {
        "threshold": budget_rules.check_thresholds,
        "refusal": budget_rules.check_rejections,
        "forecast": budget_rules.check_forecasts,
        "spike": traffic_rules.check_spikes,
        "errors": traffic_rules.check_error_rates,
        "unpriced": traffic_rules.check_unpriced_models,
        "silence": traffic_rules.check_silent_sources,
        "digest": traffic_rules.check_digest,
        "gap": lambda context: traffic_rules.check_bill_gaps(context, reconcile),
    }


def check_alerts(
    home: Path, store: Store, prices: PriceBook, now_ms: int, skip: Collection[RuleName] = ()
) -> AlertCheck:
    """Record each new alert with a pending delivery to each channel. Nothing is sent here."""
    settings, check = prices.settings, AlertCheck()
    channels = channel_labels(configured_channels(settings.alerts))
    if channels:
        settings.require_counters("alerts")
    with open_state(home, settings.counters_service) as state:
        context = RuleContext(store, settings, state, now_ms)
        for name, rule in _rules(store, prices).items():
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
