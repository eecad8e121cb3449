"""Counters in the home folder, which all of its processes share: a SQLite file and a log.

The ledger's own file would be too slow: its lock can be held for seconds, and its commits wait for
the disk. These files need not survive a power cut, since they can be rebuilt from the ledger.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from pathlib import Path

import filelock
import msgspec

from tokenbook.budgets import holds_database
from tokenbook.budgets.counters import (
    INLINE_SECONDS,
    Claim,
    Condition,
    Figures,
    HoldChange,
    SyncState,
    SyncUpdate,
    TermsChanged,
)
from tokenbook.budgets.holds_database import Stored, read_allowance, read_figures
from tokenbook.budgets.pending_holds import Entry, PendingLog, pauses
from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import Budget
from tokenbook.ledger.database import connect, migrations_beside, overwrite_deleted, wait_for_locks
from tokenbook.model.errors import LedgerError, WouldBlock

COUNTERS_FILE = "holds.db"
LOCK_WAIT_SECONDS = 5
# A new hold waits longer for this process's other threads, which on a busy machine are only slow.
_TURN_WAIT_SECONDS = 30
# The log's lock is held for microseconds, unless its process is not running.
_SETTLE_WAIT_SECONDS = 1
_MIGRATIONS = migrations_beside(__file__)


class _CurrentFigures:
    """The database's figures with the log's entries applied, for one version of the log."""

    def __init__(self, db: sqlite3.Connection, version: int) -> None:
        self.db, self.version, self.position = db, version, 0
        self._stored: dict[str, Stored] = {}
        # What the entries add to the spent and the held amount of each allowance.
        self._added: dict[str, tuple[int, int]] = {}
        # The key, and the spent and the held amount, of each part of the holds that they name.
        self.holds: dict[str, list[tuple[str, int, int]]] = {}

    def apply(self, entries: Sequence[Entry], position: int) -> None:
        holds, added, unknown = self.holds, self._added, []
        for entry in entries:
            if key := entry.key:
                holds.setdefault(entry.hold_id, []).append((key, 0, entry.nanos))
                spent, held = added.get(key, (0, 0))
                added[key] = spent, held + entry.nanos
            elif parts := holds.get(entry.hold_id):
                for number, (key, own_spent, own_held) in enumerate(parts):
                    spent, held = added.get(key, (0, 0))
                    added[key] = spent + entry.nanos - own_spent, held - own_held
                    parts[number] = key, entry.nanos, 0
            else:
                unknown.append(entry)
        if unknown:
            found = holds_database.read_holds(self.db, {entry.hold_id for entry in unknown})
            for id_, key, spent, held in found:
                holds.setdefault(id_, []).append((key, spent, held))
            self.apply([entry for entry in unknown if entry.hold_id in holds], position)
        self.position = position

    def read(self, claim: Claim) -> Stored:
        key = claim.key
        if not (stored := self._stored.get(key)):
            stored = self._stored[key] = read_allowance(self.db, claim)
        if added := self._added.get(key):
            return stored[0] + added[0], stored[1] + added[1], stored[2], stored[3]
        return stored


class FileCounters:
    """Implements `Counters`. A new hold that has room, and a settlement, go only into the log."""

    def __init__(self, home: Path) -> None:
        self._path = home / COUNTERS_FILE
        self._db: sqlite3.Connection | None = None
        self._mutex = threading.RLock()
        self._wait_seconds = 0.0
        # Set when an event loop finds the counters locked, until a thread has got the lock.
        self._is_contended = False
        self._pending = PendingLog(home / f"{COUNTERS_FILE}-pending")
        self._figures: _CurrentFigures | None = None
        self._lease = filelock.FileLock(
            home / "holds.lock", timeout=0, mode=OWNER_ONLY_FILE, thread_local=False
        )
        _instances.add(self)

    @property
    def exist(self) -> bool:
        return self._path.exists()

    @contextmanager
    def _connection(self, wait_seconds: float = LOCK_WAIT_SECONDS) -> Iterator[sqlite3.Connection]:
        if not self._mutex.acquire(timeout=wait_seconds):
            raise self._failure("database is locked")
        try:
            db = self._db or self._open()
            if wait_seconds != self._wait_seconds:
                wait_for_locks(db, wait_seconds)
                self._wait_seconds = wait_seconds
            yield db
        except (sqlite3.Error, OSError) as error:
            raise self._failure(error) from error
        finally:
            self._mutex.release()

    @contextmanager
    def _changing(
        self, wait_seconds: float = LOCK_WAIT_SECONDS, ended: Callable[[], set[str]] = set
    ) -> Iterator[sqlite3.Connection]:
        """A transaction that has the log's entries, except those of the `ended` holds."""
        with self._connection(wait_seconds) as db:
            db.execute("BEGIN IMMEDIATE")
            version = applied = 0
            try:
                with db:
                    earlier = holds_database.applied_position(db)
                    entries, position, version = self._pending.begin_change(earlier, wait_seconds)
                    if entries:
                        holds_database.apply_entries(db, entries, position, ended())
                    self._is_contended = False
                    yield db
                applied = position
            finally:
                self._pending.end_change(applied, version, wait_seconds)

    def _failure(self, cause: object) -> LedgerError:
        return LedgerError(f"The holds in {self._path} cannot be used: {cause}.")

    def _open(self) -> sqlite3.Connection:
        make_private_folder(self._path.parent)
        # Every commit writes whole pages for a few short rows, so small pages make it faster.
        db = connect(self._path, _MIGRATIONS, any_thread=True, page_bytes=1024)
        db.execute("PRAGMA synchronous = NORMAL")
        self._db, self._opened_as, self._wait_seconds = db, self._path.stat(), 0
        return db

    def close(self) -> None:
        with self._mutex:
            if self._db:
                self._db.close()
            self._db = self._figures = None
            self._pending.close()

    def hold(
        self,
        change: HoldChange,
        may_block: bool = True,
        on_grant: Callable[[], None] | None = None,
        before: list[Figures] | None = None,
    ) -> list[Figures] | None:
        if not may_block and (self._db is None or self._is_contended):
            raise WouldBlock
        is_new = change.time_ms is not None
        seconds = (_TURN_WAIT_SECONDS if is_new else LOCK_WAIT_SECONDS) if may_block else 0
        if not self._mutex.acquire(True, seconds or INLINE_SECONDS):
            raise self._failure("database is locked") if may_block else self._contended()
        try:
            found = None
            if is_new and on_grant and self._db and self._lock_unchanging(may_block):
                change, found = self._hold_in_log(self._db, change, on_grant)
            if found is None:
                is_made, found = self._hold_in_database(change, may_block, on_grant)
                if not is_made:
                    return found
        finally:
            self._mutex.release()
        if before is not None:
            before += found
        return None

    def _contended(self) -> WouldBlock:
        self._is_contended = True
        return WouldBlock()

    def _hold_in_log(
        self, db: sqlite3.Connection, change: HoldChange, on_grant: Callable[[], None]
    ) -> tuple[HoldChange, list[Figures] | None]:
        """Like `_renewed_if_true`, with None if the database has to decide. It unlocks the log."""
        log, figures = self._pending, self._figures
        try:
            if figures is None or figures.version != log.version:
                figures = _CurrentFigures(db, log.version)
            if figures.position != log.end:
                self._figures = None  # Until it is whole again.
                figures.apply(log.read(figures.position), log.end)
            self._figures, self._is_contended = figures, False
            change, found = _renewed_if_true(change, figures.read)
            if found is None or not log.has_room:
                return change, None
            entries, time_ms = [], change.time_ms or 0
            for each in change.conditions:
                claim = each.claim
                id_, nanos = change.hold_on(claim)
                if each.new_notes is not None or not nanos or id_ in figures.holds:
                    return change, None
                entries.append(Entry(id_, nanos, claim.key, time_ms, claim.expires_ms))
            on_grant()  # First, so that every hold has a row to settle it.
            log.append(entries)
            figures.apply(entries, log.end)
            return change, found
        except sqlite3.Error as error:
            raise self._failure(error) from error
        finally:
            log.unlock()

    def _lock_unchanging(self, may_block: bool) -> bool:
        """Lock the log, unless the database is still being changed after a short wait."""
        log, waiting = self._pending, None
        while True:
            try:
                log.lock(LOCK_WAIT_SECONDS if may_block else INLINE_SECONDS)
            except OSError as error:
                raise (self._failure(error) if may_block else self._contended()) from error
            if not log.version & 1:
                return True
            log.unlock()
            waiting = waiting or pauses(INLINE_SECONDS)
            if next(waiting, True):
                if may_block:
                    return False
                raise self._contended()

    def _hold_in_database(
        self, change: HoldChange, may_block: bool, on_grant: Callable[[], None] | None
    ) -> tuple[bool, list[Figures]]:
        """Whether the change was made, and what each claim had until then."""
        has_lock = False
        try:
            with self._changing(LOCK_WAIT_SECONDS if may_block else INLINE_SECONDS) as db:
                has_lock = True
                without_own = partial(read_figures, db, change=change)
                change, found = _renewed_if_true(change, partial(read_allowance, db), without_own)
                if found is None:
                    return False, [*map(without_own, change.conditions)]
                holds_database.apply_change(db, change)
                if on_grant:  # Before the commit, so that every hold has a row to settle it.
                    on_grant()
                return True, found
        except LedgerError:
            if may_block or has_lock:
                raise
            raise self._contended() from None

    def settle(self, costs: Mapping[str, int]) -> None:
        entries = [*starmap(Entry, costs.items())]
        try:
            while not self._pending.add(entries, _SETTLE_WAIT_SECONDS):
                with self._changing():
                    pass
        except OSError as error:
            raise self._failure(error) from error

    def unconfirmed_holds(self) -> Collection[str]:
        return ()

    def write_off(self, call_ids: Collection[str]) -> None:
        with self._changing() as db:
            holds_database.write_off(db, call_ids)

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        return budgets

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        return has_stored_all

    def acquire_lease(self) -> bool:
        with self._connection(), suppress(filelock.Timeout):
            self._lease.acquire()
        return self._lease.is_locked

    def release_lease(self) -> None:
        self._lease.release(force=True)

    def sync_state(self) -> SyncState:
        with self._mutex:
            is_there = self._db and self.exist and not self._pending.is_replaced
            if not (is_there and os.path.samestat(self._path.stat(), self._opened_as)):
                self.close()  # If a file was deleted, other processes now use a new one.
            with self._connection() as db:
                return holds_database.read_state(db)

    def hold_times(self) -> dict[str, int]:
        with self._connection() as db:
            with self._pending.locked(LOCK_WAIT_SECONDS):  # First, since holds move from here.
                entries = self._pending.read()
            pending = {each.hold_id: each.taken_ms for each in entries if each.key}
            return pending | holds_database.hold_times(db)

    def held_amounts(self, excluding: Collection[str]) -> dict[str, int]:
        with self._changing() as db:
            return holds_database.held_amounts(db, excluding)

    def own_terms(self, keys: Collection[str]) -> dict[str, str]:
        with self._connection() as db:
            return holds_database.own_terms(db, keys)

    def apply_sync(self, update: SyncUpdate) -> bool:
        """A removed scope keeps its figures, since another process may still have old settings."""
        with self._connection() as db:
            write = holds_database.prepare_sync(db, update)

            def is_current() -> bool:
                return holds_database.read_state(db).cursor == update.before.cursor

            with self._changing(ended=lambda: set(update.ended_calls if is_current() else ())):
                if not is_current():
                    return False
                write()
        return True

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        if not self.exist:
            return
        with self._connection():
            with self._changing() as db:
                holds_database.purge(db, is_unwanted)
            with self._pending.locked(LOCK_WAIT_SECONDS):
                self._pending.erase_removed()
            overwrite_deleted(db)


def _renewed_if_true(
    change: HoldChange,
    read: Callable[[Claim], Stored],
    without_own: Callable[[Condition], Figures] | None = None,
) -> tuple[HoldChange, list[Figures] | None]:
    """What each claim has spent and held, if all the conditions are true.

    A claim that is out of date is renewed first, if the change allows it. `without_own` leaves out
    the call's own hold, and is asked only if there is no room with it.
    """
    found, are_true = [], True  # Every claim's terms are checked: a rejection may rest on any.
    for each in change.conditions:
        claim, most = each.claim, each.max_used_nanos
        spent, held, notes, terms = read(claim)
        if claim.terms != terms:
            return _renewed_if_true(_renewed(change, claim.terms_key, terms), read, without_own)
        found.append(Figures(claim, spent + claim.base_nanos, held))
        if each.notes is not None and each.notes != notes:
            are_true = False
        elif most is not None and spent + held + claim.base_nanos > most:
            figures = without_own(each) if without_own else found[-1]
            are_true &= figures.spent_nanos + figures.held_nanos <= most
    return change, found if are_true else None


def _renewed(change: HoldChange, key: str, terms: str) -> HoldChange:
    if not (renew := change.renew):
        raise TermsChanged(key, terms)
    conditions = [
        each.on(renew(each.claim, terms)) if each.claim.terms_key == key else each
        for each in change.conditions
    ]
    return msgspec.structs.replace(change, conditions=conditions)


_instances: weakref.WeakSet[FileCounters] = weakref.WeakSet()
_paused: list[FileCounters] = []


def _close_for_fork() -> None:
    """A child that inherited a connection would mistake its parent's locks for its own."""
    for instance in list(_instances):
        instance._mutex.acquire()
        instance._pending.mutex.acquire()
        _paused.append(instance)
        with suppress(sqlite3.Error):
            instance.close()


def _resume() -> None:
    while _paused:
        instance = _paused.pop()
        instance._pending.mutex.release()
        instance._mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_resume, after_in_child=_resume)
