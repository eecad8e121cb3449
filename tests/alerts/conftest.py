import uuid
from datetime import datetime
from decimal import Decimal

import pytest

from tests.support.notifiers import Webhook
from tests.support.records import finished
from tokenbook.alerts.check import check_alerts
from tokenbook.model.periods import to_ms
from tokenbook.services.context import open_context


def ms(time):
    """Takes milliseconds, or a time in UTC as text."""
    return time if isinstance(time, int) else to_ms(datetime.fromisoformat(f"{time}Z"))


class AlertLedger:
    """A home folder whose rules are run at chosen times."""

    def __init__(self, home):
        self.home = home
        self.configure("")

    def configure(self, settings, zone="UTC"):
        (self.home / "tokenbook.toml").write_text(f'timezone = "{zone}"\n{settings}')

    def call(self, time, usd="0", **fields):
        nanos = int(Decimal(usd).scaleb(9))
        return finished(uuid.uuid4().hex, tokens=nanos, time_ms=ms(time), **fields)

    def add(self, calls):
        with open_context(self.home) as context, context.store.writing():
            context.store.add(calls)

    def spend(self, time, usd="0", count=1, **fields):
        self.add(self.call(time, usd, **fields) for _ in range(count))

    def check(self, time):
        with open_context(self.home) as context:
            check = check_alerts(context.home, context.store, context.prices, ms(time))
        assert check.failures == []
        return check.raised

    def titles(self, time):
        return [alert.title for alert in self.check(time)]


@pytest.fixture
def ledger(home):
    return AlertLedger(home)


@pytest.fixture
def hook():
    with Webhook() as running:
        yield running
