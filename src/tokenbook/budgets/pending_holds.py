"""The holds and settlements that are not in the holds' database yet, in shared memory.

Adding one here costs a small part of a transaction. Every transaction that changes the database
first applies them, so the counters are always the database plus this log.
"""

import mmap
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep, time_ns

import msgspec

from tokenbook.config.home import OWNER_ONLY_FILE

if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, mode: int) -> None:
        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, mode, 1)

    _LOCK, _UNLOCK = msvcrt.LK_NBLCK, msvcrt.LK_UNLCK
else:
    import fcntl

    _set_lock, _LOCK, _UNLOCK = fcntl.flock, fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_UN

CAPACITY = 2**21
# The header's fields. Each is written in one step, so a process may be killed at any point.
# The version is odd while the database is being changed. The other two are positions, which only
# grow: the entries from the first to the second follow the header.
_VERSION, _START, _END = range(3)
_HEADER_BYTES = 24
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.00002, 0.001


class Entry(msgspec.Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """A new hold on one allowance. With no key, it is the cost that replaces a hold."""

    hold_id: str
    nanos: int
    key: str = ""
    taken_ms: int = 0
    expires_ms: int | None = None


_encode_lines = msgspec.json.Encoder().encode_lines
_decode_lines = msgspec.json.Decoder(Entry).decode_lines


def pauses(seconds: float) -> Iterator[None]:
    """Yield after each of a series of growing pauses, until the time is up."""
    give_up_at, pause = monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while monotonic() < give_up_at:
        sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        yield


class PendingLog:
    """A file that every process maps. `read`, `append` and `erase_removed` need its lock."""

    # These are as of the latest `lock`. The version differs after each change of the database, and
    # is odd during one. The last quarter is kept for settlements, which should never wait.
    version = end = 0
    has_room = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self.mutex = threading.RLock()
        self._descriptor: int | None = None
        self._is_locked = False
        # From a finalizer that ended a call while its own thread had the lock.
        self._late: list[Entry] = []

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        descriptor, size = os.open(self._path, flags, OWNER_ONLY_FILE), _HEADER_BYTES + CAPACITY
        try:
            # Real zeros, because a full disk would kill a process that wrote to a mapped hole.
            while (missing := size - os.fstat(descriptor).st_size) > 0:
                os.write(descriptor, bytes(missing))
            self._memory = mmap.mmap(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        self._header = memoryview(self._memory)[:_HEADER_BYTES].cast("q")
        self._descriptor = descriptor
        return descriptor

    @property
    def is_replaced(self) -> bool:
        """Whether other processes may now use another file."""
        with self.mutex:
            return self._descriptor is not None and not os.fstat(self._descriptor).st_nlink

    def close(self) -> None:
        with self.mutex:
            if self._descriptor is not None:
                self._header.release()
                self._memory.close()
                os.close(self._descriptor)
                self._descriptor = None

    def lock(self, seconds: float) -> None:
        """Raises TimeoutError. The system releases the lock however a process ends."""
        if not self.mutex.acquire(True, seconds):
            raise TimeoutError("database is locked")
        try:
            descriptor = self._open() if self._descriptor is None else self._descriptor
            try:
                _set_lock(descriptor, _LOCK)
            except (BlockingIOError, PermissionError):
                _wait_for_lock(descriptor, seconds)
        except BaseException:
            self.mutex.release()
            raise
        self._is_locked = True
        self.version, start, self.end = self._header.tolist()
        if not (start and 0 <= self.end - start <= CAPACITY):
            # The file is new, or a power cut damaged it. Start past every earlier position.
            self.version = start = self.end = time_ns() & ~1
            self._header[_VERSION] = self._header[_START] = self._header[_END] = start
        self.has_room = self.end - start < CAPACITY * 3 // 4

    def unlock(self) -> None:
        try:
            while self._late:
                self.append([self._late.pop(0)])
        finally:
            self._is_locked = False
            _set_lock(self._descriptor or 0, _UNLOCK)
            self.mutex.release()

    @contextmanager
    def locked(self, seconds: float) -> Iterator[None]:
        self.lock(seconds)
        try:
            yield
        finally:
            self.unlock()

    def read(self, position: int = 0) -> list[Entry]:
        """The entries from this position on."""
        offset = _HEADER_BYTES - self._header[_START]
        lines = self._memory[max(offset + position, _HEADER_BYTES) : offset + self.end]
        try:
            return _decode_lines(lines)
        except (msgspec.DecodeError, UnicodeError):  # After a power cut, which ended all calls.
            return [*_undamaged(lines)]

    def append(self, entries: list[Entry]) -> bool:
        """Returns False if they do not fit."""
        lines, at = _encode_lines(entries), _HEADER_BYTES + self.end - self._header[_START]
        if at + len(lines) > _HEADER_BYTES + CAPACITY:
            return False
        self._memory[at : at + len(lines)] = lines
        self._header[_END] = self.end = self.end + len(lines)
        return True

    def add(self, settlements: list[Entry], seconds: float) -> bool:
        """Append them under the lock. Returns False if they do not fit."""
        if not self.mutex.acquire(True, seconds):
            raise TimeoutError("database is locked")
        try:
            if self._is_locked:
                self._late += settlements
                return True
            self.lock(seconds)
            try:
                return self.append(settlements)
            finally:
                self.unlock()
        finally:
            self.mutex.release()

    def begin_change(self, applied: int, seconds: float) -> tuple[list[Entry], int, int]:
        """Stop new holds, and return the entries to apply, the position after them and the version.

        Call this under the database's write lock. `applied` is the position that it has.
        """
        with self.locked(seconds):
            if self.version & 1:  # The last change has not ended, as when its process was killed.
                self._remove_before(applied)
            self._header[_VERSION] = version = self.version + 1 | 1
            return self.read(), self.end, version

    def end_change(self, applied: int, version: int, seconds: float) -> None:
        """If this fails, or the next change has begun, that one does the work."""
        with suppress(OSError), self.locked(seconds):
            if self.version == version:
                self._remove_before(applied)
                self._header[_VERSION] = version + 1

    def _remove_before(self, position: int) -> None:
        start, end = self._header[_START], self._header[_END]
        if start < position <= end:
            kept = end - position
            self._memory.move(_HEADER_BYTES, _HEADER_BYTES + position - start, kept)
            self._header[_START] = position
            self._erase(kept, end - start)

    def erase_removed(self) -> None:
        """Overwrite any names that a killed process left behind the last entry."""
        self._erase(self._header[_END] - self._header[_START], CAPACITY)
        self._memory.flush()

    def _erase(self, first: int, last: int) -> None:
        self._memory[_HEADER_BYTES + first : _HEADER_BYTES + last] = bytes(last - first)


def _wait_for_lock(descriptor: int, seconds: float) -> None:
    for _ in pauses(seconds):
        with suppress(BlockingIOError, PermissionError):
            return _set_lock(descriptor, _LOCK)
    raise TimeoutError("database is locked")


def _undamaged(lines: bytes) -> Iterable[Entry]:
    for line in lines.split(b"\n"):
        with suppress(msgspec.DecodeError, UnicodeError):
            yield from _decode_lines(line)
