"""Runs the dashboard in a child process, so that a slow page never stalls a stream."""

import logging
import multiprocessing
import signal
import sys
import threading
import time
from multiprocessing.process import BaseProcess

from tokenbook.model.errors import TokenbookError
from tokenbook.web.server.children import become_background_child
from tokenbook.web.server.site import Site

NICENESS = 10
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 30

log = logging.getLogger(__name__)


class DashboardProcess:
    """Keeps the child running. The parent owns the port, so requests wait during a restart."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._process: BaseProcess | None = None
        self._stopped, self._starting = threading.Event(), threading.Lock()
        self._monitor = threading.Thread(target=self._keep_alive, daemon=True)

    def start(self) -> None:
        self._monitor.start()

    def stop(self) -> None:
        with self._starting:
            self._stopped.set()
        if self._process:
            self._process.kill()  # It has no state of its own to save.
            self._monitor.join()

    def _keep_alive(self) -> None:
        if sys.platform != "win32":
            # The child inherits this mask, so Ctrl-C cannot reach it even while it starts.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        pause = FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            reason = self._run_once()
            if time.monotonic() - started > LONGEST_PAUSE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            if self._stopped.wait(pause):
                return
            log.warning("The dashboard ended (%s). Starting it again.", reason)
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def _run_once(self) -> str:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(self._site,))
        with self._starting:
            if self._stopped.is_set():
                return "stopped"
            try:
                process.start()
            except OSError as error:
                return str(error.strerror)
            self._process = process
        process.join()
        return f"status {process.exitcode}"


def _serve(site: Site) -> None:
    become_background_child(NICENESS)
    # Only this process needs the web stack.
    from tokenbook.web.server.serving import DashboardServer

    try:
        DashboardServer(site).run_until_stopped()
    except TokenbookError as error:
        sys.exit(f"tokenbook: {error}")
