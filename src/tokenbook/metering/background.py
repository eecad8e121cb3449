"""Work that no call may wait for. Its thread lives only while there is some, so a program that
then forks has none of ours, and one that exits waits for the last of it."""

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
# Starting a thread costs a call more than handing over a chore does.
_LINGER_SECONDS = 0.05

log = logging.getLogger("tokenbook")


class BackgroundQueue:
    """No lock is ever waited for: a finalizer can end a call while its thread is ending another."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._waiting: deque[tuple[Callable[[], object], int]] = deque()
        self._waiting_bytes = 0
        self._running = threading.Lock()
        self._complaint = ErrorLogger(log)
        self._has_dropped = False

    def add(self, chore: Callable[[], object], size: int = 0) -> None:
        """`size` is the memory that it holds. It is dropped if too much waits already."""
        if not self._waiting:
            self._waiting_bytes = 0  # The count is not locked, so it is kept from drifting.
        if self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) >= MAX_WAITING_TASKS:
            if not self._has_dropped:
                log.error("Calls end faster than their bodies can be stored; some are left out.")
            self._has_dropped = True
            return
        self._waiting_bytes += size
        self._waiting.append((chore, size))
        if self._running.acquire(blocking=False):
            if not threading.main_thread().is_alive():  # At exit no new thread is waited for.
                self._work(0)
                return
            try:
                threading.Thread(target=self._work, name="tokenbook", daemon=False).start()
            except RuntimeError:  # The next chore tries again.
                self._running.release()

    def _work(self, linger: float = _LINGER_SECONDS) -> None:
        while True:
            while self._waiting:
                chore, size = self._waiting.popleft()
                self._waiting_bytes -= size
                self._do(chore)
                del chore
            time.sleep(linger)
            self._running.release()
            if not (self._waiting and self._running.acquire(blocking=False)):
                return

    def _do(self, chore: Callable[[], object]) -> None:
        try:
            with self._complaint.catching(LedgerError):
                chore()
        except Exception as error:  # Only its type is told, as its text might quote a prompt.
            log.error("A body could not be stored or deleted (%s).", type(error).__name__)


background_queue = BackgroundQueue()
