"""Runs the alert rules on a ledger, and records what is new."""

from collections.abc import Callable, Collection, Iterator
from datetime import date

import msgspec

from tokenbook.alerts import budget_rules
from tokenbook.alerts.alert import Alert, PendingAlert
from tokenbook.alerts.context import RuleContext
from tokenbook.alerts.delivery import channel_labels, configured_channels
from tokenbook.alerts.rules import digest, errors, gap, silence, spike, unpriced
from tokenbook.alerts.state import open_state
from tokenbook.config.sections import RuleName
from tokenbook.config.settings import Account, ProviderSettings
from tokenbook.providers.registry import provider_named
from tokenbook.reconcile.gap.result import Reconciliation
from tokenbook.services.context import AppContext
from tokenbook.services.reconcile import reconcile_account


class AlertCheck(msgspec.Struct):
    raised: list[Alert] = []
    # A sentence for each rule that could not run.
    failures: list[str] = []


def _rules(books: AppContext) -> dict[RuleName, Callable[[RuleContext], Iterator[PendingAlert]]]:
    def compare(provider: str, name: str, since: date, until: date) -> Reconciliation:
        # Enough for a stored bill, whether or not the settings still name the account.
        account = Account(name, provider_named(provider), name, None, ProviderSettings())
        return reconcile_account(books, account, (since, until), fetch=False).reconciliation

    return {
        "threshold": budget_rules.check_thresholds,
        "refusal": budget_rules.check_rejections,
        "forecast": budget_rules.check_forecasts,
        "spike": spike.check_spikes,
        "errors": errors.check_error_rates,
        "unpriced": unpriced.check_unpriced_models,
        "silence": silence.check_silent_sources,
        "digest": digest.check_digest,
        "gap": lambda moment: gap.check_bill_gaps(moment, compare),
    }


def check_alerts(books: AppContext, now_ms: int, skip: Collection[RuleName] = ()) -> AlertCheck:
    """Nothing is sent: each new alert is left owing to the channels in the settings."""
    settings, check = books.prices.settings, AlertCheck()
    tuning, channels = settings.alerts, channel_labels(configured_channels(settings.alerts))
    if channels:
        settings.require_counters("alerts")
    with open_state(books.home, settings.counters_service) as state:
        moment = RuleContext(books.store, settings, state, now_ms)
        for name, rule in _rules(books).items():
            if name in tuning.off or name in skip:
                continue
            try:
                findings = list(rule(moment))
            except Exception as error:  # The other rules still run.
                check.failures.append(f"The {name} alert cannot be checked: {error!r}.")
                continue
            recorded = (state.record(found, channels, now_ms, tuning.burst) for found in findings)
            check.raised += filter(None, recorded)
        if not check.failures:
            state.note_check(now_ms)
    return check
