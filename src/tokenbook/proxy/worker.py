"""A worker process: one event loop that serves the proxy until it is told to stop."""

import asyncio
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tokenbook.config.logs import log_to_stderr
from tokenbook.config.settings import Settings
from tokenbook.ledger.journal import Journal
from tokenbook.model.errors import TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.proxy.auth import Authenticator
from tokenbook.proxy.listening import Certificate
from tokenbook.proxy.serving import new_loop, serving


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
