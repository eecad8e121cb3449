from datetime import date

import pytest

from tests.support.bill_servers import ADMIN_KEYS, BillServer
from tokenbook.config.loading import parse_settings
from tokenbook.reconcile.fetch import fetch_bills


@pytest.fixture
def server(monkeypatch):
    for variable, key in ADMIN_KEYS.items():
        monkeypatch.setenv(variable, key)
    with BillServer() as running:
        yield running


@pytest.fixture
def fetch(server):
    """Fetches from `server`. `settings` is appended to the provider's table."""

    def fetch(provider, settings="", since=date(2026, 3, 1), until=date(2026, 3, 31), account=None):
        parsed = parse_settings(f'[providers.{provider}]\nbills_url = "{server.url}"\n{settings}')
        (found,) = (one for one in parsed.accounts() if one.path_name == (account or provider))
        return fetch_bills(parsed, found, since, until)

    return fetch
