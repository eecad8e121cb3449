"""One process's append-only record of its calls: a line of JSON for each event."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import filelock
import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError

JOURNAL_FOLDER = "journal"
SEGMENT_BYTES = 16 * 2**20
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_encode = msgspec.json.Encoder().encode


def liveness_lock(folder: Path, writer: str) -> filelock.BaseFileLock:
    """Held for as long as a writer lives. The system lets go of it however the process ends."""
    path = folder / f"{writer}.lock"
    return filelock.FileLock(path, timeout=0, mode=OWNER_ONLY_FILE, thread_local=False)


class Journal:
    """Files are named `<writer>.<number>.jsonl`. Only the highest number is still written."""

    def __init__(self, home: Path) -> None:
        self.writer = os.urandom(8).hex()
        self._folder = home / JOURNAL_FOLDER
        self._liveness = liveness_lock(self._folder, self.writer)
        self._mutex = threading.Lock()
        self._segment = 0
        self._unwritten: list[bytes] = []
        self._torn = False
        self._unsynced = False
        try:
            make_private_folder(home)
            self._open_segment()
        except OSError as error:
            raise self._failure(error) from error

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten) or self._torn

    def append(self, record: Call) -> None:
        """Hand the record to the system, where it outlives this process, or raise LedgerError."""
        line = _encode(record) + b"\n"
        with self._mutex:
            try:
                if self._unwritten:
                    self._write_backlog()
                self._write(line)
            except OSError as error:
                raise self._failure(error) from error

    def append_or_keep(self, record: Call) -> None:
        """For what has happened already: if it cannot be written now, it is written later."""
        try:
            self.append(record)
        except LedgerError:
            with self._mutex:
                self._unwritten.append(_encode(record) + b"\n")

    def sync(self) -> None:
        """Call about once a second, from any thread, to bound what a power cut can lose."""
        try:
            with self._mutex:
                if not self._path.exists():  # Someone emptied the home folder.
                    self._liveness.release()
                    self._next_segment()
                self._write_backlog()
                if self._torn:
                    self._write(b"\n")  # Finds out whether there is room again.
                if not self._unsynced:
                    return
                self._unsynced = False
                handle = os.dup(self._handle)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        except OSError as error:
            raise self._failure(error) from error

    def close(self) -> None:
        with suppress(LedgerError):
            self.sync()
        os.close(self._handle)
        self._liveness.release()

    def _open_segment(self) -> None:
        make_private_folder(self._folder)
        if not self._liveness.is_locked:
            self._liveness.acquire()
        path = self._folder / f"{self.writer}.{self._segment:08d}.jsonl"
        self._handle = os.open(path, _APPEND, OWNER_ONLY_FILE)
        self._path, self._size = path, 0

    def _next_segment(self) -> None:
        finished = self._handle
        self._segment += 1
        self._open_segment()
        os.close(finished)

    def _write_backlog(self) -> None:
        while self._unwritten:
            self._write(self._unwritten[0])
            del self._unwritten[0]

    def _write(self, line: bytes) -> None:
        # Nothing may follow a line that a full disk cut short, so it ends its file.
        if self._size >= SEGMENT_BYTES or (self._torn and self._size):
            self._next_segment()
        self._torn = self._unsynced = True
        while line:
            written = os.write(self._handle, line)
            self._size += written
            line = line[written:]
        self._torn = False

    def _failure(self, error: OSError) -> LedgerError:
        return LedgerError(f"The journal in {self._folder} cannot be written: {error.strerror}.")
