"""A proxy on an event loop, with the housekeeping that it needs."""

import asyncio
import logging
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tokenbook.budgets.gate import Gate
from tokenbook.capture.door import Door
from tokenbook.capture.prompts import prompts_of
from tokenbook.capture.proxy.app import Proxy
from tokenbook.capture.proxy.collector import spare_the_collector
from tokenbook.capture.proxy.reception import Reception
from tokenbook.capture.tags import UNTAGGED, Tags
from tokenbook.core.errors import LedgerError, TokenbookError
from tokenbook.core.logs import Complaint
from tokenbook.core.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.pricing.current import CurrentPrices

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
    reception: Reception | None = None,
) -> AsyncIterator[None]:
    """Takes calls until the block ends, and then lets those in hand finish."""
    gate = Gate(prices, is_tended=True)
    proxy = Proxy(
        settings, Door("proxy", journal, prices, gate, tags), reception or Reception(prices.home)
    )
    await _refresh(prices, gate, Complaint(log))
    spare_the_collector()
    # Apart, since counting a new budget may take long and the journal must not wait for that.
    chores = [asyncio.create_task(job) for job in (_sync(journal), _keep_current(prices, gate))]
    try:
        async with proxy.listening(listener, tls):
            yield
    finally:
        for chore in chores:
            chore.cancel()


async def _refresh(prices: CurrentPrices, gate: Gate, complaint: Complaint) -> None:
    def refresh() -> None:
        try:
            prices.refresh(preload=True)
        finally:
            prompts_of(prices.home).tidy(prices.book.settings.bodies)
            gate.catch_up()

    with complaint.about(TokenbookError):  # The last good settings stay in force.
        await asyncio.to_thread(refresh)


async def _keep_current(prices: CurrentPrices, gate: Gate) -> None:
    complaint = Complaint(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        await _refresh(prices, gate, complaint)


async def _sync(journal: Journal) -> None:
    complaint = Complaint(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        with complaint.about(LedgerError):
            await asyncio.to_thread(journal.sync)
