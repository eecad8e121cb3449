"""The journal: one process's append-only log of its calls, with a line of JSON for each record.

A local writer shows that it is alive by holding a file lock. A writer on another machine cannot
hold a lock here, so it has a lease instead: a file whose modification time is renewed.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.model.call import Call
from tokenbook.model.errors import LedgerError

JOURNAL_FOLDER = "journal"
# Where the lines that cannot be decoded are kept.
UNREADABLE_FILE = "unreadable.txt"
SEGMENT_BYTES = 16 * 2**20
LEASE_SECONDS = 30
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_encode = msgspec.json.Encoder().encode


@contextmanager
def renew_lease(folder: Path, writer: str, is_last: bool) -> Iterator[None]:
    """Renew a remote writer's lease before and after its records are written.

    This way no record is ever without a lease. After the writer's last records, it expires at once.
    """
    lease = folder / f"{writer}.lease"
    try:
        lease.touch(OWNER_ONLY_FILE)
        yield
        lease.touch(OWNER_ONLY_FILE)
        if is_last:
            with suppress(FileNotFoundError):
                os.utime(lease, (0, 0))
    except OSError as error:
        raise _write_error(folder, error) from error


def expired_leases(folder: Path) -> list[Path]:
    """Return a file for each expired remote writer, to delete once its calls are marked lost."""
    for lease in folder.glob("*.lease"):
        with suppress(OSError):
            if lease.stat().st_mtime < time.time() - LEASE_SECONDS:
                lease.replace(lease.with_suffix(".lapsed"))
    return list(folder.glob("*.lapsed"))


def liveness_lock(folder: Path, writer: str) -> filelock.BaseFileLock:
    """Return the lock that a writer holds. The system releases it however the process ends."""
    path = folder / f"{writer}.lock"
    return filelock.FileLock(path, timeout=0, mode=OWNER_ONLY_FILE, thread_local=False)


def _write_error(folder: Path, error: OSError) -> LedgerError:
    return LedgerError(f"The journal in {folder} cannot be written: {error.strerror}.")


class Journal:
    """Appends records to the last of its segments, the files `<writer>.<number>.jsonl`."""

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
            raise _write_error(self._folder, error) from error

    @property
    def is_behind(self) -> bool:
        """Whether a write has failed and has not been made up for yet."""
        return bool(self._unwritten) or self._torn

    def append(self, record: Call) -> None:
        """Write the record so that it outlives this process, or raise LedgerError."""
        line = _encode(record) + b"\n"
        with self._mutex:
            try:
                if self._unwritten:
                    self._write_backlog()
                self._write(line)
            except OSError as error:
                raise _write_error(self._folder, error) from error

    def append_or_keep(self, record: Call) -> None:
        """Append a record of something that has already happened, retrying later on failure."""
        try:
            self.append(record)
        except LedgerError:
            with self._mutex:
                self._unwritten.append(_encode(record) + b"\n")

    def sync(self) -> None:
        """Flush to disk, from any thread. Call it each second to limit what a power cut loses."""
        try:
            with self._mutex:
                if not self._path.exists():  # Someone emptied the home folder.
                    self._liveness.release()
                    self._next_segment()
                self._write_backlog()
                if self._torn:
                    self._write(b"\n")  # Check whether the disk has room again.
                if not self._unsynced:
                    return
                self._unsynced = False
                handle = os.dup(self._handle)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        except OSError as error:
            raise _write_error(self._folder, error) from error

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
        # If a full disk cut the last line short, that line must be the last in its segment.
        if self._size >= SEGMENT_BYTES or (self._torn and self._size):
            self._next_segment()
        self._torn = self._unsynced = True
        while line:
            written = os.write(self._handle, line)
            self._size += written
            line = line[written:]
        self._torn = False
