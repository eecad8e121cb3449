"""The main process of `serve`: owns the port, keeps the workers alive and ingests their journals.

The ledger is written from here, so that a slow disk or a locked database never stalls a stream.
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

from tokenbook.budgets.own_spend import keep_totals
from tokenbook.budgets.sync import CounterSync
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.ledger.change_follower import ChangeFollower
from tokenbook.ledger.opening import catch_up, open_store, translate_sqlite_errors
from tokenbook.ledger.store import Store
from tokenbook.metering.own_proxies import announce_proxy
from tokenbook.model.errors import InputError, SettingsError, TokenbookError
from tokenbook.pricing.book import CurrentPrices
from tokenbook.proxy.startup import Certificate, listen, raise_descriptor_limit, tune_gc

INGEST_SECONDS = 0.5
# The exit code after SIGKILL.
_KILLED = -9

log = logging.getLogger(__name__)


def _start_worker(*arguments: Any) -> None:
    from tokenbook.proxy.worker import run_worker  # Only workers need the HTTP stack.

    run_worker(*arguments)


class _Worker:
    def __init__(self, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_end = context.Pipe()
        self.process = context.Process(target=_start_worker, args=(*arguments, child_end))
        self.process.start()
        child_end.close()

    def wait_until_ready(self) -> None:
        try:
            problem = self._pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            # One that was killed, as for lack of memory, is replaced like any other.
            problem = None if self.process.exitcode == _KILLED else "A worker failed as it started."
        if problem:
            raise TokenbookError(problem)

    def stop(self) -> None:
        self._pipe.close()


class Supervisor:
    """Runs the workers, and stores their journals in the ledger twice a second."""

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
        self._counter_sync = CounterSync(home, keeps_lease=True)
        self._counter_sync.configure(settings)
        if self._counter_sync.is_needed:
            _ = self._counter_sync.counters  # Fail at start if they are misconfigured.
        self._certificate = certificate
        self._listener = listen(host, port)
        self._workers: list[_Worker] = []
        self._follower: ChangeFollower | None = None
        self._zone: str | None = None
        self._signals = 0
        self._errors = ErrorLogger(log)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        scheme = "https" if self._certificate else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until a signal, then let calls finish. A second signal stops at once."""
        raise_descriptor_limit()
        for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._on_signal)
        with (
            open_store(self._home, self._prices.reprice, self._settings.store_service) as store,
            closing(self._counter_sync),
            announce_proxy(self._home, *self._listener.getsockname()[:2]),
        ):
            if service := self._settings.store_service:  # An outage must not stop the start.
                self._follower = ChangeFollower(self._home, service, self._prices.reprice)
            else:
                self._ingest(store)
            try:
                self._workers = [self._new_worker() for _ in range(self._worker_count)]
                for worker in self._workers:
                    worker.wait_until_ready()
                on_ready()
                tune_gc()
                while not self._signals:
                    time.sleep(INGEST_SECONDS)
                    self._ingest(store)
                    self._replace_dead_workers()
            finally:
                self._stop_workers(store)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        # Stop the workers here, since the main loop may be waiting for a locked database.
        self._listener.close()
        for worker in self._workers:
            worker.stop()
            if self._signals > 1:
                worker.process.kill()

    def _new_worker(self) -> _Worker:
        # Use the last valid settings. If the file has gone missing, keep the original routes.
        latest = self._prices.book.settings
        settings = self._settings if latest == Settings() else latest
        return _Worker(self._home, settings, self._listener, self._certificate)

    def _ingest(self, store: Store) -> None:
        with suppress(SettingsError):  # The workers report it.
            self._prices.refresh()
        # Calls wait safely in the journal for as long as this fails.
        with self._errors.catching(TokenbookError):
            settings = self._prices.book.settings
            with translate_sqlite_errors(self._home):
                if not store.is_shared:  # A writer may have died before its change was in force.
                    store.check_location()
                    store.changes.refresh()
                # Only once for each zone, or two servers in different ones would take turns.
                if (zone := str(settings.zone)) != self._zone:
                    store.set_zone(zone)
                    store.align_rollups()
                    self._zone = zone
                catch_up(self._home, store)
                self._counter_sync.sync(settings, settings.zone, lambda: nullcontext(store))
                keep_totals(store, settings)
            if settings.store != self._settings.store:
                raise SettingsError("`store` has changed. It takes effect when `serve` restarts.")

    def _replace_dead_workers(self) -> None:
        for index, worker in enumerate(self._workers):
            if not worker.process.is_alive() and not self._signals:
                log.warning("A worker ended with status %s.", worker.process.exitcode)
                worker.stop()
                self._workers[index] = self._new_worker()
                # If it cannot start, the server exits. Otherwise callers would wait forever.
                self._workers[index].wait_until_ready()

    def _stop_workers(self, store: Store) -> None:
        self._listener.close()
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.process.join(INGEST_SECONDS)
            if worker.process.is_alive():
                log.warning("Waiting for calls to finish. Interrupt again to stop at once.")
            while worker.process.is_alive():
                self._ingest(store)
                worker.process.join(INGEST_SECONDS)
        self._ingest(store)
