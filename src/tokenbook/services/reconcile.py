"""Gets an account's bill, stores it, and compares it with the ledger."""

from collections.abc import Sequence
from datetime import date

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account, ProviderSettings, Settings
from tokenbook.ledger.account_totals import AccountLedger, accounts_with_spend
from tokenbook.ledger.bills import WouldSplitLine, store_bills, stored_bills
from tokenbook.ledger.query import Query
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.errors import InputError, TokenbookError, suggest
from tokenbook.model.periods import from_ms, now_ms
from tokenbook.providers.bills import Bill, billing_day, billing_period
from tokenbook.providers.registry import provider_named
from tokenbook.reconcile.account import bills_to_compare, replacement_notes
from tokenbook.reconcile.fetch import NoBillSource, fetch_bills
from tokenbook.reconcile.gap.compare import compare_bills
from tokenbook.reconcile.gap.result import Reconciliation
from tokenbook.services.context import AppContext

Days = tuple[date, date]


class Outcome(msgspec.Struct, frozen=True):
    found: Reconciliation
    # Why no bill was fetched: one went wrong, or nothing is set up to fetch from.
    failure: str | None = None
    no_source: str | None = None
    # What storing the bill took from the ledger. These are among the notes too.
    replaced: list[str] = []


def account_named(settings: Settings, provider: str, name: str | None) -> Account:
    """By its provider and its name, or by its name alone."""
    accounts, provider = settings.accounts(), provider.strip()
    chosen = [a for a in accounts if a.path_name.lower() == provider.lower()]
    if not chosen and "." in provider:  # The host of imported calls.
        return _unlisted(provider, name or DEFAULT_ACCOUNT)
    if not chosen:
        fix = suggest(provider, [account.path_name for account in accounts])
        raise InputError(f"There is no provider {provider!r}. {fix}")
    siblings = {a.name: a for a in accounts if a.provider == chosen[0].provider}
    if name and name not in siblings:
        raise InputError(f"{provider} has no account {name!r}. {suggest(name, siblings)}")
    return siblings[name] if name else chosen[0]


def _unlisted(provider: str, name: str) -> Account:
    path_name = provider if name == DEFAULT_ACCOUNT else name
    return Account(path_name, provider_named(provider), name, None, ProviderSettings())


def chosen_days(
    provider: str, since: date | None, until: date | None, given: Sequence[Bill] = ()
) -> Days:
    """An end that is not named is that of the bill that was given, or else of the month so far."""
    if given:
        since = since or billing_day(provider, min(bill.start_ms for bill in given))
        until = until or billing_day(provider, max(bill.end_ms for bill in given) - 1)
    until = until or billing_day(provider, now_ms())
    since = since or until.replace(day=1)
    if until < since:
        raise InputError(f"The period ends ({until}) before it begins ({since}).")
    return since, until


def reconcile_account(
    books: AppContext, account: Account, days: Days, given: Sequence[Bill] = (), fetch: bool = True
) -> Outcome:
    failure = no_source = None
    replaced: list[str] = []
    fresh = list(given)
    if given:
        replaced += replacement_notes(store_bills(books.store, given), given)
    elif fetch:
        try:
            fresh = fetch_bills(books.prices.settings, account, *days)
            replaced += replacement_notes(store_bills(books.store, fresh), fresh)
        except NoBillSource as missing:
            no_source = str(missing)
        except WouldSplitLine as refusal:
            notes = [f"The fetched bill is compared. {refusal}"]
            return Outcome(_compared(books, account, days, fresh, fresh, notes))
        except TokenbookError as error:
            failure, fresh = str(error), []
    bills, choices = bills_to_compare(books.store, account, days, fresh)
    found = _compared(books, account, days, bills, fresh, replaced + choices)
    if no_source and found.sources:
        found = replace(found, notes=[no_source, *found.notes])
    return Outcome(found, failure, no_source, replaced)


def _compared(
    books: AppContext,
    account: Account,
    days: Days,
    bills: Sequence[Bill],
    fresh: Sequence[Bill],
    notes: list[str],
) -> Reconciliation:
    ledger = AccountLedger(books.store, account.provider.name, account.name)
    found = compare_bills(bills, ledger, books.prices, *days, now_ms())
    new = {bill.obtained_ms for bill in fresh}
    old = [b.obtained_ms for b in bills if b.holds == "costs" and b.obtained_ms not in new]
    if old and found.sources:
        notes.append(
            f"A stored bill is used, as it stood on {from_ms(min(old)):%Y-%m-%d %H:%M} UTC."
        )
    spenders = accounts_with_spend(books.store, *days)
    others = [name for who, name in spenders if who == found.provider and name != account.name]
    if others and found.causes["untracked_traffic"]:
        notes.append(
            f"The calls of other accounts ({', '.join(others)}) are not counted here. If this bill "
            "holds them too, set each account's `projects`."
        )
    return replace(found, notes=notes + found.notes)


def reconcile_everywhere(
    books: AppContext, since: date | None, until: date | None, fetch: bool = True
) -> list[Outcome]:
    """Each account that has calls, a bill, or a source of bills that failed."""
    # One month for all, though for some hours it is not the month at every provider.
    today = from_ms(now_ms()).astimezone(books.prices.settings.zone).date()
    since = since or (until or today).replace(day=1)
    accounts = {(a.provider.name, a.name): a for a in books.prices.settings.accounts()}
    for key in accounts_with_spend(books.store, since, until or max(since, today)):
        accounts.setdefault(key, _unlisted(*key))
    called = books.store.sums(Query(("provider", "account")), ("calls",))
    outcomes = []
    for (provider, _), account in accounts.items():
        days = chosen_days(provider, since, until or max(since, billing_day(provider, now_ms())))
        own, span = (provider, account.name), billing_period(provider, *days)
        if fetch or own in called or stored_bills(books.store, *own, *span):
            outcomes.append(reconcile_account(books, account, days, fetch=fetch))
    return [
        outcome
        for outcome in outcomes
        if outcome.failure
        or outcome.found.sources
        or any(days.has_calls for days in outcome.found.uncovered)
    ]
