"""Reconciles accounts with their providers' bills."""

from collections.abc import Sequence
from datetime import date, timedelta, tzinfo

from tokenbook.config.settings import Account
from tokenbook.model.errors import InputError
from tokenbook.providers.bills import Bill
from tokenbook.reconcile import account as accounts
from tokenbook.reconcile.account import AccountOutcome, reconcile_all_accounts
from tokenbook.reports.queries import parse_days
from tokenbook.services.context import AppContext

_MAX_DAYS = 400


def reconcile_account(
    books: AppContext,
    account: Account,
    days: accounts.Days,
    given: Sequence[Bill] = (),
    fetch: bool = True,
) -> AccountOutcome:
    return accounts.reconcile_account(books.store, books.prices, account, days, given, fetch)


def reconcile_everywhere(
    books: AppContext, since: date | None, until: date | None, fetch: bool = True
) -> list[AccountOutcome]:
    return reconcile_all_accounts(books.store, books.prices, since, until, fetch)


def months_to_compare(
    since: str | None, until: str | None, zone: tzinfo
) -> tuple[date, date | None]:
    """With no dates, this month so far; in its first week, while bills come in, the last too."""
    today, last = parse_days("today", zone)[0], parse_days(until, zone)[1] if until else None
    usual = (last or today - timedelta(7)).replace(day=1)
    first = parse_days(since, zone)[0] if since else usual
    if last and last < first:
        raise InputError(f"The period ends ({last}) before it begins ({first}).")
    if ((last or today) - first).days > _MAX_DAYS:
        raise InputError(f"Bills are shown for up to {_MAX_DAYS} days. Choose a shorter period.")
    return first, last
