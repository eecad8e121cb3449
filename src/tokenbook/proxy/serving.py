"""A proxy on an event loop, with the housekeeping that it needs."""

import asyncio
import logging
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenbook.budgets.enforcer import BudgetEnforcer
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import LedgerError, TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.proxy.app import Proxy
from tokenbook.proxy.auth import Authenticator
from tokenbook.proxy.collector import spare_the_collector

SYNC_SECONDS = 1

log = logging.getLogger(__name__)


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


@asynccontextmanager
async def serving(
    settings: Settings,
    journal: Journal,
    prices: CurrentPrices,
    listener: socket.socket,
    tls: ssl.SSLContext | None = None,
    tags: Tags = UNTAGGED,
    reception: Authenticator | None = None,
) -> AsyncIterator[None]:
    """Takes calls until the block ends, and then lets those in hand finish."""
    gate = BudgetEnforcer(prices, is_tended=True)
    proxy = Proxy(
        settings,
        CallRecorder("proxy", journal, prices, gate, tags),
        reception or Authenticator(prices.home),
    )
    await _refresh(prices, gate, ErrorLogger(log))
    spare_the_collector()
    # Apart, since counting a new budget may take long and the journal must not wait for that.
    chores = [asyncio.create_task(job) for job in (_sync(journal), _keep_current(prices, gate))]
    try:
        async with proxy.listening(listener, tls):
            yield
    finally:
        for chore in chores:
            chore.cancel()


async def _refresh(prices: CurrentPrices, gate: BudgetEnforcer, complaint: ErrorLogger) -> None:
    def refresh() -> None:
        try:
            prices.refresh(preload=True)
        finally:
            prompt_storage(prices.home).tidy(prices.book.settings.bodies)
            gate.catch_up()

    with complaint.about(TokenbookError):  # The last good settings stay in force.
        await asyncio.to_thread(refresh)


async def _keep_current(prices: CurrentPrices, gate: BudgetEnforcer) -> None:
    complaint = ErrorLogger(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        await _refresh(prices, gate, complaint)


async def _sync(journal: Journal) -> None:
    complaint = ErrorLogger(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        with complaint.about(LedgerError):
            await asyncio.to_thread(journal.sync)
