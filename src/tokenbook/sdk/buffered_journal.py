"""A journal that is safe to write from anywhere in the tracked program."""

import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from threading import Lock, Thread, get_ident

from msgspec.structs import replace

from tokenbook.ledger.journal import Journal
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError
from tokenbook.sdk.diagnostics import warn_once

MAX_WAITING_RECORDS = 10_000
SYNC_SECONDS = 1
# The placeholder writer in a start record that is created before the journal is open.
UNOPENED = "unopened"


class BufferedJournal:
    """Never raises. Records that cannot be written wait in memory for the next attempt."""

    def __init__(self, home: Path) -> None:
        self.writer = UNOPENED
        self._home = home
        self._journal: Journal | None = None
        self._waiting: deque[Call] = deque(maxlen=MAX_WAITING_RECORDS)
        self._mutex = Lock()
        # A finalizer or a signal handler can end a call while its thread is writing another.
        self._writing: set[int] = set()
        self._is_syncing = self._is_unsynced = self._is_disowned = False

    def append(self, record: Call) -> None:
        if self._is_disowned:
            return
        self._write(record)
        self._is_unsynced = True
        # Starting a thread while the interpreter exits raises or, before Python 3.12, hangs.
        if not (self._is_syncing or sys.is_finalizing()):
            self._is_syncing = True
            with suppress(RuntimeError):
                Thread(target=self._sync_while_busy, name="tokenbook", daemon=True).start()

    def flush(self) -> bool:
        if not self._is_disowned:
            self._write(None)
        return not self._waiting

    def _write(self, record: Call | None, to_disk: bool = False) -> None:
        """Write the waiting records and then `record`, which waits too if that fails."""
        thread = get_ident()
        if thread in self._writing:
            self._enqueue(record)
            return
        self._writing.add(thread)
        try:
            if self._waiting or not self._journal or (record and record.writer == UNOPENED):
                self._enqueue(record)
                record = None
                self._write_waiting()
            elif record:
                self._journal.append(record)
            if to_disk and self._journal:
                self._journal.sync()
        except LedgerError:
            self._enqueue(record)
            warn_once(
                f"the journal in {self._home} cannot be written. Calls continue, and the latest "
                "are recorded once it can be. Free some space, or move TOKENBOOK_HOME."
            )
        finally:
            self._writing.discard(thread)

    def disown(self) -> None:
        """Stop writing in a forked child, since the files and open calls belong to the parent."""
        self._is_disowned = True

    def _enqueue(self, record: Call | None) -> None:
        if record:
            self._waiting.append(record)

    def _write_waiting(self) -> None:
        with self._mutex:
            while self._waiting:
                self._journal = self._journal or Journal(self._home)
                self.writer = self._journal.writer
                record = self._waiting.popleft()
                try:
                    self._journal.append(replace(record, writer=record.writer and self.writer))
                except LedgerError:
                    self._waiting.appendleft(record)
                    raise

    def _sync_while_busy(self) -> None:
        """Sync until calls stop, so that no thread is left if the program forks later."""
        while self._is_unsynced or self._waiting:
            self._is_unsynced = False
            time.sleep(SYNC_SECONDS)
            self._write(None, to_disk=True)
        self._is_syncing = False
