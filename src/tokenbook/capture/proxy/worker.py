"""A worker process: one event loop that serves the proxy until it is told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tokenbook.capture.door import Door
from tokenbook.capture.proxy.app import Proxy
from tokenbook.capture.proxy.listening import Certificate
from tokenbook.core.errors import LedgerError, SettingsError, TokenbookError
from tokenbook.core.logs import Complaint, log_to_stderr
from tokenbook.core.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.pricing.current import CurrentPrices

SYNC_SECONDS = 1
BACKLOG = 4096

log = logging.getLogger(__name__)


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
        with closing(Journal(home)) as journal, asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(
                _serve(settings, journal, CurrentPrices(home, settings), listener, tls, orders)
            )
    except TokenbookError as error:
        orders.send(str(error))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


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
    proxy = Proxy(settings, Door("proxy", journal, prices))
    await _refresh(prices, Complaint(log))
    # Nearly all that a call allocates is freed by reference counts; the collector only costs time.
    gc.freeze()
    gc.set_threshold(20_000)
    server = await loop.create_server(proxy, sock=listener, backlog=BACKLOG, ssl=tls)
    syncing = asyncio.create_task(_keep_house(journal, prices))
    with suppress(NotImplementedError):
        loop.add_signal_handler(signal.SIGTERM, stop.set)
    _when_closed(orders, lambda: loop.call_soon_threadsafe(stop.set))
    with suppress(OSError):
        orders.send(None)
    await stop.wait()
    server.close()
    await proxy.drain()
    syncing.cancel()


def _when_closed(orders: Connection, then: Callable[[], object]) -> None:
    """The supervisor closes its end to stop a worker, and so does its death."""

    def wait() -> None:
        with suppress(EOFError, OSError):
            orders.recv()
        with suppress(RuntimeError):  # The loop has already ended.
            then()

    threading.Thread(target=wait, daemon=True).start()


async def _refresh(prices: CurrentPrices, complaint: Complaint) -> None:
    with complaint.about(SettingsError):  # The last good prices stay in force.
        await asyncio.to_thread(prices.refresh, preload=True)


async def _keep_house(journal: Journal, prices: CurrentPrices) -> None:
    complaint, price_complaint = Complaint(log), Complaint(log)
    while True:
        await asyncio.sleep(SYNC_SECONDS)
        with complaint.about(LedgerError):
            await asyncio.to_thread(journal.sync)
        await _refresh(prices, price_complaint)
