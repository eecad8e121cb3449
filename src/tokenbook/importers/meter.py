"""`tokenbook.meter`: one exchange to priced calls, under the user's settings."""

import os
from collections.abc import Mapping
from functools import lru_cache
from time import perf_counter
from typing import Any

from tokenbook.config.home import HOME_VARIABLE, default_home
from tokenbook.config.settings import Settings
from tokenbook.importers.exchange import ExchangeMeter, parse_exchange
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.usage import SETTLED
from tokenbook.pricing.current import CurrentPrices

# Looking at the files is a quarter of a call's time. A loop of calls with gaps too short to have
# written a file in looks only now and then, for other programs' edits.
_TOO_SHORT_TO_WRITE_SECONDS = 10e-6
_LOOK_AGAIN_SECONDS = 0.1


class _HomeMeter:
    def __init__(self) -> None:
        self._prices = CurrentPrices(default_home(), Settings())
        self._meter = ExchangeMeter(self._prices.book, DEFAULT_ACCOUNT)
        self._looked_at = self._finished_at = float("-inf")

    def calls(self, exchange: str | bytes | Mapping[str, Any]) -> list[Call]:
        now = perf_counter()
        in_a_loop = now - self._finished_at < _TOO_SHORT_TO_WRITE_SECONDS
        if not in_a_loop or now - self._looked_at > _LOOK_AGAIN_SECONDS:
            if self._prices.refresh() is not self._meter.book:
                self._meter = ExchangeMeter(self._prices.book, DEFAULT_ACCOUNT)
            self._looked_at = now
        records = self._meter.records(parse_exchange(exchange))
        self._finished_at = perf_counter()
        if len(records) == 1 and records[0].creates:
            return records
        return [record for record in records if record.usage_status != SETTLED]


@lru_cache(maxsize=4)
def _meter_of(home_variable: str | None) -> _HomeMeter:
    return _HomeMeter()


def meter(exchange: str | bytes | Mapping[str, Any]) -> list[Call]:
    """Price one exchange, given as a mapping or as JSON text, and store nothing.

    The list is empty for a request that is never billed. Raises TokenbookError for input that is
    not an exchange; a reply that cannot be read gives a call that says so.
    """
    return _meter_of(os.environ.get(HOME_VARIABLE)).calls(exchange)
