"""Starts the ClickHouse and Valkey servers that several proxies share."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.support.clickhouse import ClickHouse
from tests.support.valkey import ValkeyServer


class Cluster(NamedTuple):
    """The shared stores, and the settings lines that point at them."""

    settings: str
    # Each store, by name, has `stop` and `start` methods.
    stores: dict


@contextmanager
def cluster_in(folder):
    """Valkey keeps nothing on disk, so it comes back empty."""
    with ClickHouse(folder / "clickhouse") as ledger, ValkeyServer(folder / "valkey") as counters:
        settings = f'store = "{ledger.new_url()}"\n{counters.setting}'
        yield Cluster(settings, {"ClickHouse": ledger, "Valkey": counters})
