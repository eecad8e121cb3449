"""The main process of `serve`: owns the port, keeps the workers alive and fills the store.

SQLite is written from here so that a slow disk or a locked database never stalls a stream.
"""

import logging
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from tokenbook.budgets.sync import CounterSync
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.ledger.opening import catch_up, open_store, translate_sqlite_errors
from tokenbook.ledger.store import Store
from tokenbook.metering.own_proxies import announce_proxy
from tokenbook.model.errors import InputError, SettingsError, TokenbookError
from tokenbook.pricing.current import CurrentPrices
from tokenbook.proxy.startup import Certificate, listen, tune_gc

FOLD_SECONDS = 0.5
WANTED_DESCRIPTORS = 65_536

log = logging.getLogger(__name__)


def _start_worker(*arguments: Any) -> None:
    from tokenbook.proxy.worker import run_worker  # Only workers need the HTTP stack.

    run_worker(*arguments)


class _Worker:
    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._orders, theirs = context.Pipe()
        self.process = context.Process(target=_start_worker, args=(*arguments, theirs))
        self.process.start()
        theirs.close()

    def wait_until_ready(self) -> None:
        try:
            problem = self._orders.recv()
        except (EOFError, OSError):
            problem = "A worker failed as it started."
        if problem:
            raise TokenbookError(problem)

    def stop(self) -> None:
        self._orders.close()


class Supervisor:
    def __init__(
        self,
        home: Path,
        settings: Settings,
        host: str,
        port: int,
        workers: int,
        certificate: Certificate | None,
    ) -> None:
        if workers > 1 and sys.platform == "win32":
            raise InputError("Windows cannot share a port between workers. Leave out --workers.")
        self._home, self._settings, self._worker_count = home, settings, workers
        self._prices = CurrentPrices(home, settings)
        self._follower = CounterSync(home, is_lasting=True)
        self._follower.configure(settings)
        if self._follower.is_needed:
            _ = self._follower.counters  # Raises now if the settings rule them out.
        self._certificate = certificate
        self._listener = listen(host, port)
        self._workers: list[_Worker] = []
        self._signals = 0
        self._complaint = ErrorLogger(log)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._certificate else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until a signal, then let calls finish. A second signal stops at once."""
        _raise_descriptor_limit()
        for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._count_signal)
        with (
            open_store(self._home, self._prices.reprice, self._settings.store_service) as store,
            closing(self._follower),
            announce_proxy(self._home, *self._listener.getsockname()[:2]),
        ):
            if not store.is_shared:  # A server that is down must not hold up the start.
                self._fold(store)
            try:
                self._workers = [self._new_worker() for _ in range(self._worker_count)]
                for worker in self._workers:
                    worker.wait_until_ready()
                on_ready()
                tune_gc()
                while not self._signals:
                    time.sleep(FOLD_SECONDS)
                    self._fold(store)
                    self._replace_dead_workers()
            finally:
                self._stop_workers(store)

    def _count_signal(self, *_: object) -> None:
        self._signals += 1
        # Acted on here, since the main loop may be waiting for a locked database.
        self._listener.close()
        for worker in self._workers:
            worker.stop()
            if self._signals > 1:
                worker.process.kill()

    def _new_worker(self) -> _Worker:
        # The last good ones, in case the file is broken now. One that is gone changes no route.
        latest = self._prices.book.settings
        settings = self._settings if latest == Settings() else latest
        return _Worker(self._home, settings, self._listener, self._certificate)

    def _fold(self, store: Store) -> None:
        with suppress(SettingsError):  # The workers report it.
            self._prices.refresh()
        # Calls wait safely in the journal for as long as this fails.
        with self._complaint.catching(TokenbookError):
            settings = self._prices.book.settings
            with translate_sqlite_errors(self._home):
                store.set_zone(str(settings.zone))
                catch_up(self._home, store)
                self._follower.sync(settings, settings.zone, lambda: nullcontext(store))
            if settings.store != self._settings.store:
                raise SettingsError("`store` has changed. It takes effect when `serve` restarts.")

    def _replace_dead_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            if not worker.process.is_alive() and not self._signals:
                log.warning("A worker ended with status %s.", worker.process.exitcode)
                worker.stop()
                self._workers[index] = self._new_worker()
                # One that cannot start ends the server: callers would wait on the port for ever.
                self._workers[index].wait_until_ready()

    def _stop_workers(self, store: Store) -> None:
        self._listener.close()
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.process.join(FOLD_SECONDS)
            if worker.process.is_alive():
                log.warning("Waiting for calls to finish. Interrupt again to stop at once.")
            while worker.process.is_alive():
                self._fold(store)
                worker.process.join(FOLD_SECONDS)
        self._fold(store)


def _raise_descriptor_limit() -> None:
    """Each stream takes two, and macOS allows 256 until it is asked for more."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (WANTED_DESCRIPTORS, 10_240, hard):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                return
