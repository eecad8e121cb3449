"""A worker process: one event loop that serves the proxy until it is told to stop."""

import asyncio
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tokenbook.budgets.enforcer import BudgetEnforcer
from tokenbook.config.logs import ErrorLogger, log_to_stderr
from tokenbook.config.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import LedgerError, TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.proxy.app import Proxy
from tokenbook.proxy.auth import Authenticator
from tokenbook.proxy.startup import Certificate, tune_gc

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
    tune_gc()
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
            gate.refresh()

    with complaint.catching(TokenbookError):  # The last good settings stay in force.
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
        with complaint.catching(LedgerError):
            await asyncio.to_thread(journal.sync)


def run_worker(
    home: Path,
    settings: Settings,
    listener: socket.socket,
    certificate: Certificate | None,
    orders: Connection,
) -> None:
    """Sends None on `orders` when ready, or else why it cannot start."""
    # Ctrl-C reaches every process of the group, and the supervisor decides what it means.
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    log_to_stderr()
    try:
        tls = certificate.context() if certificate else None
        with closing(Journal(home)) as journal, asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(
                _serve(settings, journal, CurrentPrices(home, settings), listener, tls, orders)
            )
    except TokenbookError as error:
        orders.send(str(error))


async def _serve(
    settings: Settings,
    journal: Journal,
    prices: CurrentPrices,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    orders: Connection,
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    reception = Authenticator(prices.home, listener)
    async with serving(settings, journal, prices, listener, tls, reception=reception):
        with suppress(NotImplementedError):
            loop.add_signal_handler(signal.SIGTERM, stop.set)
        _when_closed(orders, lambda: loop.call_soon_threadsafe(stop.set))
        with suppress(OSError):
            orders.send(None)
        await stop.wait()


def _when_closed(orders: Connection, then: Callable[[], object]) -> None:
    """The supervisor closes its end to stop a worker, and so does its death."""

    def wait() -> None:
        with suppress(EOFError, OSError):
            orders.recv()
        with suppress(RuntimeError):  # The loop has already ended.
            then()

    threading.Thread(target=wait, daemon=True).start()
