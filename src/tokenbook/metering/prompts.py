"""Hashes the prefixes of prompts, and runs the background work on stored transcripts."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from time import monotonic

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.sections import BodySettings
from tokenbook.ledger.bodies import BODIES_FOLDER, BodyStore
from tokenbook.model.errors import LedgerError
from tokenbook.model.prefixes import MIN_PROMPT_BYTES, SECRET_BYTES, PrefixHasher
from tokenbook.wire.request import RequestWithPrompt

SECRET_FILE = "prefixes.key"
TIDY_SECONDS = 60
_READ_OR_ADD = os.O_RDWR | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
MAX_WAITING_BYTES = 128 * 2**20
MAX_WAITING_TASKS = 10_000
# The thread waits briefly for more work, because starting a new one slows the next call.
_LINGER_SECONDS = 0.05

log = logging.getLogger("tokenbook")


class BackgroundQueue:
    """A bounded queue for work that no call should wait for, such as storing transcripts.

    Its thread exists only while there is work, so a program that forks later has no extra thread,
    and one that exits waits for the work. It never blocks on a lock, because a finalizer may end
    one call while its thread is ending another.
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


class PromptStorage:
    """One home folder's secret for prefix hashes, and its transcript clean-up."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._hasher: PrefixHasher | None = None
        self._tidied_at = float("-inf")

    def prefixes(self, request: RequestWithPrompt, settings: BodySettings) -> bytes | None:
        if not settings.prefix_hashes:
            return None
        parts = request.prompt_parts()
        if self._hasher is None and sum(map(len, parts)) >= MIN_PROMPT_BYTES:
            with suppress(OSError):  # The journal already reports an unwritable folder.
                self._hasher = PrefixHasher(self._secret())
        return self._hasher.hash_prompt(*parts) if self._hasher else None

    def tidy(self, settings: BodySettings) -> None:
        """Occasionally delete expired transcripts in the background. It is cheap to call often."""
        now = monotonic()
        if now - self._tidied_at >= min(TIDY_SECONDS, settings.keep_ms / 10_000):
            self._tidied_at = now
            if os.access(self._home / BODIES_FOLDER, os.F_OK):
                background_queue.add(BodyStore(self._home, settings).delete_expired)

    def _secret(self) -> bytes:
        """Read or create the secret. Racing processes may each append one; all use the first."""
        make_private_folder(self._home)
        handle = os.open(self._home / SECRET_FILE, _READ_OR_ADD, OWNER_ONLY_FILE)
        with os.fdopen(handle, "a+b") as file:
            if os.fstat(handle).st_size < SECRET_BYTES:
                file.write(os.urandom(SECRET_BYTES))
            file.seek(0)
            return file.read(SECRET_BYTES)


prompt_storage = lru_cache(maxsize=None)(PromptStorage)
