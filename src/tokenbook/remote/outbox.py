"""Stands in for the journal: records wait in memory, and a thread takes them to the server."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import msgspec

from tokenbook.model.call import STARTED, Call
from tokenbook.model.reported import is_reported
from tokenbook.remote.link import Link, Unanswered
from tokenbook.remote.messages import MAX_RECORDS

MAX_WAITING_RECORDS = 40_000
# With its last record, under the 1 MB that reverse proxies take by default.
BATCH_BYTES = 2**19
GATHER_SECONDS = 0.05
RETRY_SECONDS = 0.5
# Renews the lease on its calls in flight, and brings any new budget.
HEARTBEAT_SECONDS = 2
FLUSH_SECONDS = 5


class Outbox:
    """`append` never raises and takes no lock, since a finalizer or a signal may call it."""

    # The server puts its own name for this process in its place.
    writer = "remote"

    def __init__(self, link: Link, say_once: Callable[[str], None]) -> None:
        self._link, self._say_once = link, say_once
        self._waiting: deque[Call] = deque(maxlen=MAX_WAITING_RECORDS)
        # Taken from those, and kept until the server has them.
        self._batch: list[msgspec.Raw] = []
        self._turn = threading.RLock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._is_running = self._is_filling = self._is_disowned = self._has_finalizer = False

    @property
    def is_behind(self) -> bool:
        # In the order that a record moves, so that one on its way is not missed.
        return bool(self._waiting or self._is_filling or self._batch)

    def append(self, record: Call) -> None:
        if self._is_disowned or is_reported(record):  # The server made that one itself.
            return
        if len(self._waiting) == MAX_WAITING_RECORDS:
            self._say_once(
                f"{MAX_WAITING_RECORDS:,} records are waiting for {self._link.server.url}, so the "
                "oldest are being lost."
            )
        self._waiting.append(record)
        self.start()
        if self._wake.empty():
            self._wake.put(None)
        if record.revision != STARTED and self._may_be_killed() and not self._link.trouble:
            self.flush()

    def _may_be_killed(self) -> bool:
        """`multiprocessing` skips atexit in its children, and ends a pool's with a signal."""
        processes = sys.modules.get("multiprocessing.process")
        if not (processes and processes.parent_process()):
            return False
        if not self._has_finalizer:
            self._has_finalizer = True
            sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=0)
        return bool(processes.current_process().daemon)

    def start(self) -> None:
        if self._is_running or sys.is_finalizing():
            return
        self._is_running = True
        with suppress(RuntimeError):
            threading.Thread(target=self._run, name="tokenbook", daemon=True).start()

    def flush(self) -> bool:
        """Whether the server now has every record."""
        return not self.is_behind or self.send()

    def send(self, is_last: bool = False) -> bool:
        """All that waits, or else an empty report."""
        if self._is_disowned or not self._turn.acquire(timeout=FLUSH_SECONDS):
            return False
        try:
            # No more than waits now, or a busy program's flush would never end.
            left = len(self._waiting)
            while True:
                if not self._batch:
                    left -= self._fill_batch()
                is_all = left <= 0 or not self._waiting
                self._send_batch(is_last and is_all)
                if is_all:
                    return True
        except Unanswered as error:
            self._say_once(f"{error} Rows wait in memory, and are sent when it takes them.")
            return False
        finally:
            self._turn.release()

    def close(self) -> None:
        """As the process ends. A server that is restarting gets a few seconds."""
        deadline = time.monotonic() + FLUSH_SECONDS
        if self._is_disowned or (self._link.trouble and not self.is_behind):
            return
        while not self.send(is_last=True) and self.is_behind:
            trouble = self._link.trouble
            if time.monotonic() > deadline or (trouble and trouble.status in (401, 403)):
                lost = len(self._waiting) + len(self._batch)
                self._say_once(f"{lost:,} records never reached {self._link.server.url}.")
                return
            time.sleep(RETRY_SECONDS)

    def disown(self) -> None:
        """In a forked child: what waits, and the calls in flight, are the parent's."""
        self._is_disowned = True

    def _fill_batch(self) -> int:
        latest: dict[str, bytes] = {}  # A call's result makes its start needless.
        size = taken = 0
        self._is_filling = True
        while self._waiting and len(latest) < MAX_RECORDS and size < BATCH_BYTES:
            record = self._waiting.popleft()
            latest[record.id] = msgspec.json.encode(record)
            size, taken = size + len(latest[record.id]), taken + 1
        self._batch = list(map(msgspec.Raw, latest.values()))
        self._is_filling = False
        return taken

    def _send_batch(self, is_last: bool) -> None:
        batch = self._batch
        try:
            complaint = self._link.report(records=batch, is_last=is_last).complaint
        except Unanswered as error:
            if error.status not in (400, 413):  # Those would hold up every later record for ever.
                raise
            complaint = str(error).removesuffix(".")
        if complaint:
            self._say_once(f"a call was not booked: {complaint}.")
        if self._batch is batch:
            self._batch = []

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                self._wake.get(timeout=0 if self._link.trouble else HEARTBEAT_SECONDS)
            time.sleep(GATHER_SECONDS if self.send() else RETRY_SECONDS)
