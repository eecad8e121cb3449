"""Runs work that no call should wait for, such as storing transcripts.

The thread exists only while there is work. A program that forks later therefore has no extra
thread, and a program that exits waits for the work to finish.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from tokenbook.config.logs import ErrorLogger
from tokenbook.model.errors import LedgerError

MAX_WAITING_BYTES = 128 * 2**20
MAX_WAITING_TASKS = 10_000
# The thread waits briefly for more work, because starting a new one slows the next call.
_LINGER_SECONDS = 0.05

log = logging.getLogger("tokenbook")


class BackgroundQueue:
    """A bounded queue of tasks.

    It never blocks on a lock, because a finalizer may end one call while its thread is ending
    another.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._waiting: deque[tuple[Callable[[], object], int]] = deque()
        self._waiting_bytes = 0
        self._running = threading.Lock()
        self._error_logger = ErrorLogger(log)
        self._has_dropped = False

    def add(self, task: Callable[[], object], size: int = 0) -> None:
        """Queue a task that holds `size` bytes of memory. It is dropped if the queue is full."""
        if not self._waiting:
            self._waiting_bytes = 0  # The total is updated without a lock, so correct any drift.
        if self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) >= MAX_WAITING_TASKS:
            if not self._has_dropped:
                log.error("Calls end faster than their bodies can be stored; some are left out.")
            self._has_dropped = True
            return
        self._waiting_bytes += size
        self._waiting.append((task, size))
        if self._running.acquire(blocking=False):
            # Python does not wait for a thread that is started during exit.
            if not threading.main_thread().is_alive():
                self._work(0)
                return
            try:
                threading.Thread(target=self._work, name="tokenbook", daemon=False).start()
            except RuntimeError:  # The next task tries again.
                self._running.release()

    def _work(self, linger: float = _LINGER_SECONDS) -> None:
        while True:
            while self._waiting:
                task, size = self._waiting.popleft()
                self._waiting_bytes -= size
                self._run_task(task)
                del task
            time.sleep(linger)
            self._running.release()
            if not (self._waiting and self._running.acquire(blocking=False)):
                return

    def _run_task(self, task: Callable[[], object]) -> None:
        try:
            with self._error_logger.catching(LedgerError):
                task()
        except Exception as error:  # Log only the type, since the message might quote a prompt.
            log.error("A body could not be stored or deleted (%s).", type(error).__name__)


background_queue = BackgroundQueue()
