"""Fetches an account's bills from its provider. It decides where an admin key may go."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import date

from msgspec.structs import replace

from tokenbook.config.settings import Account, ProviderSettings, Settings, is_loopback
from tokenbook.model.call import DEFAULT_ACCOUNT
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.model.periods import now_ms
from tokenbook.providers.bills import Bill
from tokenbook.providers.registry import GOOGLE_HOSTS
from tokenbook.reconcile.providers.base import FetchFailed, NoSuchReport, Order

_KEY_VARIABLES = {"openai": "OPENAI_ADMIN_KEY", "anthropic": "ANTHROPIC_ADMIN_KEY"}
_GOOGLE_EXPORT = "the CSV of Billing > Reports in the Google Cloud console, grouped by date and SKU"
_EXPORTS = {
    "openai": "the cost CSV that the Usage page of OpenAI's console exports",
    "anthropic": "the CSV that the Cost page of the Claude Console exports",
    "upstage": "a table of date, item and amount, copied from console.upstage.ai/billing",
    **dict.fromkeys(GOOGLE_HOSTS, _GOOGLE_EXPORT),
}


class NoBillSource(TokenbookError):
    """Nothing is set up from which this account's bill could be fetched."""

    def __init__(self, account: Account, how: str | None = None) -> None:
        export = _EXPORTS.get(account.provider.name, "a table of date, item and amount")
        fetching = f"{how}, or give" if how else "It has no billing API that tokenbook reads. Give"
        super().__init__(
            f"The bill of {account.path_name} cannot be fetched. {fetching} --file {export}."
        )


def fetch_bills(settings: Settings, account: Account, since: date, until: date) -> list[Bill]:
    """The costs, and the counts if they come apart, of the provider's days. Stores nothing."""
    if since > until:
        raise InputError(f"There are no days from {since} to {until}. Put the earlier one first.")
    order = Order(account, settings.other_accounts_projects(account), since, until, now_ms())
    source, url = _source_settings(settings, account), bills_url(settings, account)
    try:
        if account.provider.name in GOOGLE_HOSTS:
            return _from_bigquery(order, source, url)
        if account.provider.name in _KEY_VARIABLES:
            return _from_admin_api(order, source, url)
    except FetchFailed as failure:
        cause = str(failure)
    except ValueError as error:
        cause = f"its report cannot be understood: {str(error).rstrip('.')}"
    else:
        raise NoBillSource(account)
    raise TokenbookError(f"The bill of {account.path_name} was not fetched: {cause}.")


def bills_url(settings: Settings, account: Account) -> str | None:
    """Where the admin key goes, if not to the provider. A gateway for calls is never given it."""
    url = _source_settings(settings, account).bills_url
    if not url and account.base_url and is_loopback(account.base_url):
        url = account.base_url
    return url and url.rstrip("/")


def _source_settings(settings: Settings, account: Account) -> ProviderSettings:
    """An account's own settings, with what it takes from its provider's table."""
    own = account.settings
    shared = settings.providers.get(account.provider.name, own)
    own = replace(
        own,
        bills_url=own.bills_url or shared.bills_url,
        bills_api=own.bills_api or shared.bills_api,
    )
    # Unless it is narrowed to projects, a second account would get the first one's whole bill.
    if account.name != DEFAULT_ACCOUNT and not own.projects:
        return own
    variable = own.admin_key_env or shared.admin_key_env
    return replace(
        own,
        admin_key_env=variable or _KEY_VARIABLES.get(account.provider.name),
        bigquery_table=own.bigquery_table or shared.bigquery_table,
        bigquery_project=own.bigquery_project or shared.bigquery_project,
    )


def _from_bigquery(order: Order, source: ProviderSettings, url: str | None) -> list[Bill]:
    if not source.bigquery_table:
        how = f"Set `bigquery_table` under [providers.{order.account.path_name}]"
        raise NoBillSource(order.account, how)
    from tokenbook.reconcile.providers import google

    return google.fetch(order, source.bigquery_table, source.bigquery_project, url)


def _from_admin_api(order: Order, source: ProviderSettings, url: str | None) -> list[Bill]:
    account = order.account
    variable, key = _admin_key(account, source)
    # The HTTP stack is slow to import, and most commands never need it.
    from tokenbook.reconcile.providers import anthropic, openai
    from tokenbook.reconcile.providers.admin_api import Client

    def read(fetch: Callable[[Client, Order], list[Bill]], headers: dict[str, str]) -> list[Bill]:
        address = url or str(account.provider.base_url)
        with closing(Client(address, key, variable, headers)) as client:
            return fetch(client, order)

    if account.provider.name == "openai":
        return read(openai.fetch, openai.headers(key))
    analytics = anthropic.fetch_analytics, anthropic.headers(key, is_analytics=True)
    if source.bills_api == "analytics":
        return read(*analytics)
    try:
        return read(anthropic.fetch_legacy, anthropic.headers(key, is_analytics=False))
    except NoSuchReport:
        if source.bills_api is None and order.since >= anthropic.ANALYTICS_BEGIN:
            with suppress(NoSuchReport):
                return read(*analytics)
        raise


def _admin_key(account: Account, source: ProviderSettings) -> tuple[str, str]:
    """The variable's name, and the key in it."""
    if not (variable := source.admin_key_env):
        raise NoBillSource(
            account,
            f"Under [providers.{account.path_name}] set `admin_key_env`, or `projects` to have "
            f"its part of the bill that {_KEY_VARIABLES[account.provider.name]} reads",
        )
    if not (key := os.environ.get(variable, "").strip()):
        raise NoBillSource(account, f"Set {variable} to an admin key")
    if not (key.isascii() and key.isprintable()):
        raise FetchFailed(f"{variable} has characters that no key has. Copy the key again")
    return variable, key
