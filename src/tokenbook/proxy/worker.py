"""A worker process: one event loop that serves the proxy and keeps its settings current."""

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
from tokenbook.pricing.book import CurrentPrices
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
    authenticator: Authenticator | None = None,
) -> AsyncIterator[None]:
    """Serve calls until the block ends, and then let those in flight finish."""
    enforcer = BudgetEnforcer(prices, has_background_sync=True)
    proxy = Proxy(
        settings,
        CallRecorder("proxy", journal, prices, enforcer, tags),
        authenticator or Authenticator(prices.home),
    )
    await _refresh(prices, enforcer, ErrorLogger(log))
    tune_gc()
    # These are separate tasks, so that syncing the journal never waits for a budget to be counted.
    tasks = [
        asyncio.create_task(job)
        for job in (_sync_journal_periodically(journal), _refresh_periodically(prices, enforcer))
    ]
    try:
        async with proxy.listening(listener, tls):
            yield
    finally:
        for task in tasks:
            task.cancel()


async def _refresh(prices: CurrentPrices, enforcer: BudgetEnforcer, errors: ErrorLogger) -> None:
    def refresh() -> None:
        try:
            prices.refresh(preload=True)
        finally:
            prompt_storage(prices.home).tidy(prices.book.settings.bodies)
            enforcer.refresh()

    with errors.catching(TokenbookError):  # On error, the last valid settings stay.
        await asyncio.to_thread(refresh)


async def _refresh_periodically(prices: CurrentPrices, enforcer: BudgetEnforcer) -> None:
    errors = ErrorLogger(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        await _refresh(prices, enforcer, errors)


async def _sync_journal_periodically(journal: Journal) -> None:
    errors = ErrorLogger(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        with errors.catching(LedgerError):
            await asyncio.to_thread(journal.sync)


def run_worker(
    home: Path,
    settings: Settings,
    listener: socket.socket,
    certificate: Certificate | None,
    pipe: Connection,
) -> None:
    """Send None on `pipe` when ready, or else the reason why the worker cannot start."""
    # Ctrl-C reaches every process of the group, and the supervisor decides what it means.
    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    log_to_stderr()
    try:
        tls = certificate.context() if certificate else None
        with closing(Journal(home)) as journal, asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(
                _serve(settings, journal, CurrentPrices(home, settings), listener, tls, pipe)
            )
    except TokenbookError as error:
        pipe.send(str(error))


async def _serve(
    settings: Settings,
    journal: Journal,
    prices: CurrentPrices,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    pipe: Connection,
) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    authenticator = Authenticator(prices.home, listener)
    async with serving(settings, journal, prices, listener, tls, authenticator=authenticator):
        with suppress(NotImplementedError):
            loop.add_signal_handler(signal.SIGTERM, stop.set)
        _on_pipe_closed(pipe, lambda: loop.call_soon_threadsafe(stop.set))
        with suppress(OSError):
            pipe.send(None)
        await stop.wait()


def _on_pipe_closed(pipe: Connection, callback: Callable[[], object]) -> None:
    """Call `callback` when the supervisor closes its end of the pipe, or dies."""

    def wait() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        with suppress(RuntimeError):  # The loop has already ended.
            callback()

    threading.Thread(target=wait, daemon=True).start()
