"""Runs the alert rules on a ledger, and records what is new."""

from collections.abc import Callable, Collection, Iterator
from datetime import date

import msgspec

from tokenbook.alerts.alert import Alert, Finding
from tokenbook.alerts.channels import channels_of, labels_of
from tokenbook.alerts.rules import budgets, digest, errors, gap, silence, spike, unpriced
from tokenbook.alerts.rules.moment import Moment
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


def _rules(books: AppContext) -> dict[RuleName, Callable[[Moment], Iterator[Finding]]]:
    def compare(provider: str, name: str, since: date, until: date) -> Reconciliation:
        # Enough for a stored bill, whether or not the settings still name the account.
        account = Account(name, provider_named(provider), name, None, ProviderSettings())
        return reconcile_account(books, account, (since, until), fetch=False).found

    return {
        "threshold": budgets.thresholds,
        "refusal": budgets.refusals,
        "forecast": budgets.forecasts,
        "spike": spike.spikes,
        "errors": errors.error_rates,
        "unpriced": unpriced.new_unpriced_models,
        "silence": silence.silent_sources,
        "digest": digest.digests,
        "gap": lambda moment: gap.gaps(moment, compare),
    }


def check_alerts(books: AppContext, now_ms: int, skip: Collection[RuleName] = ()) -> AlertCheck:
    """Nothing is sent: each new alert is left owing to the channels in the settings."""
    settings, check = books.prices.settings, AlertCheck()
    tuning, channels = settings.alerts, labels_of(channels_of(settings.alerts))
    if channels:
        settings.require_counters("alerts")
    with open_state(books.home, settings.counters_service) as state:
        moment = Moment(books.store, settings, state, now_ms)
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
