"""The stores that several proxies share."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.support.clickhouse import ClickHouse
from tests.support.valkey import ValkeyServer


class Cluster(NamedTuple):
    settings: str
    # By name, each with `stop` and `start`.
    stores: dict


@contextmanager
def cluster_in(folder):
    """Valkey keeps nothing on disk, so it comes back empty."""
    with ClickHouse(folder / "clickhouse") as ledger, ValkeyServer(folder / "valkey") as counters:
        settings = f'store = "{ledger.new_url()}"\n{counters.setting}'
        yield Cluster(settings, {"ClickHouse": ledger, "Valkey": counters})
