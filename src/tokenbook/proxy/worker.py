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
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from tokenbook.budgets.enforcer import BudgetEnforcer
from tokenbook.config.logs import ErrorLogger, log_to_stderr
from tokenbook.config.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.metering.live import RecordSink
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.errors import LedgerError, TokenbookError
from tokenbook.pricing.book import CurrentPrices
from tokenbook.proxy.app import Proxy
from tokenbook.proxy.auth import Authenticator
from tokenbook.proxy.startup import Certificate, tune_gc

SYNC_SECONDS = 1
# With the delay of the change log's follower, a change is then in force within a second.
RELOAD_SECONDS = 0.2

log = logging.getLogger(__name__)


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


@asynccontextmanager
async def serving(
    settings: Settings,
    journal: RecordSink,
    prices: CurrentPrices,
    listener: socket.socket,
    tls: ssl.SSLContext | None = None,
    tags: Tags = UNTAGGED,
    authenticator: Authenticator | None = None,
    new_proxy: Callable[[Settings, CallRecorder, Authenticator], Proxy] = Proxy,
) -> AsyncIterator[None]:
    """Serve calls until the block ends, and then let those in flight finish."""
    enforcer = BudgetEnforcer(prices, has_background_sync=True)
    recorder = CallRecorder("proxy", journal, prices, enforcer, tags)
    proxy = new_proxy(settings, recorder, authenticator or Authenticator(prices.home))

    def refresh() -> None:
        prompt_storage(prices.home).tidy(prices.book.settings.bodies)
        enforcer.refresh()

    def reload() -> None:
        before = prices.book
        if prices.refresh(preload=True) is not before:  # On error, the last valid settings stay.
            with suppress(LedgerError):  # The regular refresh reports it.
                refresh()

    for job in (partial(prices.refresh, preload=True), refresh):
        with ErrorLogger(log).catching(TokenbookError):
            await asyncio.to_thread(job)
    tune_gc()
    # These are separate tasks, so that syncing the journal never waits for a budget to be counted.
    jobs = {reload: RELOAD_SECONDS, refresh: SYNC_SECONDS}
    jobs |= {journal.sync: SYNC_SECONDS} if isinstance(journal, Journal) else {}
    tasks = [asyncio.create_task(_repeat_in_thread(*job)) for job in jobs.items()]
    try:
        async with proxy.listening(listener, tls):
            yield
    finally:
        for task in tasks:
            task.cancel()


async def _repeat_in_thread(job: Callable[[], object], seconds: float) -> None:
    errors = ErrorLogger(log)
    while True:
        await asyncio.sleep(seconds)
        with errors.catching(TokenbookError):
            await asyncio.to_thread(job)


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

    async def serve(journal: Journal, tls: ssl.SSLContext | None) -> None:
        prices, authenticator = CurrentPrices(home, settings), Authenticator(home, listener)
        async with serving(settings, journal, prices, listener, tls, authenticator=authenticator):
            await _report_ready_and_wait(pipe)

    try:
        tls = certificate.context() if certificate else None
        with closing(Journal(home)) as journal, asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(serve(journal, tls))
    except TokenbookError as error:
        with suppress(OSError):  # Another worker's failure has already stopped the server.
            pipe.send(str(error))


async def _report_ready_and_wait(pipe: Connection) -> None:
    """Return on SIGTERM, or when the supervisor closes its end of the pipe or dies."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def wait_for_close() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        with suppress(RuntimeError):  # The loop has already ended.
            loop.call_soon_threadsafe(stop.set)

    with suppress(NotImplementedError):
        loop.add_signal_handler(signal.SIGTERM, stop.set)
    threading.Thread(target=wait_for_close, daemon=True).start()
    with suppress(OSError):
        pipe.send(None)
    await stop.wait()
