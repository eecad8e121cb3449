"""Counters in a SQLite file, which all the processes of a home folder share.

The ledger's own file would be too slow: its lock can be held for seconds, and its commits wait for
the disk. This file need not survive a power cut, since it can be rebuilt from the ledger.
"""

import os
import re
import sqlite3
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import starmap
from pathlib import Path

import filelock
import msgspec

from tokenbook.budgets import counters
from tokenbook.budgets.counters import JOB_PREFIX, Claim, Hold, Shortfall, SyncState, SyncUpdate
from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import Budget
from tokenbook.ledger.database import connect, migrations_beside, overwrite_deleted, wait_for_locks
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import HOUR_MS

COUNTERS_FILE = "holds.db"
LOCK_WAIT_SECONDS = 5
_MIGRATIONS = migrations_beside(__file__)
_THESE_CALLS = "call_id IN (SELECT value FROM json_each(?))"
_SETTLE = "UPDATE holds SET held = 0, spent = ?2 WHERE call_id = ?1"
_IS_JOB = f"key GLOB '{JOB_PREFIX}*'"

_MAX_DEFERRABLE = 4096


class _DeferredSettlements:
    """A shared file of settlements that are not in the database yet.

    Appending to it costs a fraction of a transaction. Until a line is applied its call counts at
    its hold, which is too much, so every process applies the lines before it rejects a call.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def append(self, costs: Mapping[str, int]) -> bool:
        """Returns False unless the next `apply`, in any process, is certain to read them."""
        lines = "".join(starmap("{} {}\n".format, costs.items())).encode()
        try:
            if (descriptor := self._descriptor) is None:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
                descriptor = self._descriptor = os.open(self._path, flags, OWNER_ONLY_FILE)
            is_whole = os.write(descriptor, lines) == len(lines)
            # `apply` unlinks the file before it reads, so it has not read one that is still linked.
            if is_whole and os.fstat(descriptor).st_nlink:
                return True
        except OSError:  # Not `suppress`, which is slow for code that every call runs.
            pass
        self.close()
        return False

    def apply(self, db: sqlite3.Connection, skipping: Collection[str] = ()) -> None:
        """Call this under the database's write lock."""
        with suppress(FileNotFoundError), self._path.open(encoding="latin-1") as file:
            self._path.unlink()
            costs = dict(re.findall(r"(?m)^(\S+) (\d{1,18})\n", file.read()))
            rows = [(call_id, int(costs[call_id])) for call_id in costs.keys() - skipping]
            db.executemany(f"{_SETTLE} AND held", rows)  # Unless a later result has settled it.

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class FileCounters:
    """Implements `Counters`. Used as a context manager, it locks and yields its connection."""

    def __init__(self, home: Path) -> None:
        self._path = home / COUNTERS_FILE
        self._db: sqlite3.Connection | None = None
        self._mutex = threading.RLock()
        self._deferred = _DeferredSettlements(home / "holds.settled")
        # The holds that this process took and whose settlement may be deferred, by call id.
        self._deferrable: dict[str, int] = {}
        self._lease = filelock.FileLock(
            home / "holds.lock", timeout=0, mode=OWNER_ONLY_FILE, thread_local=False
        )
        _instances.add(self)

    @property
    def exist(self) -> bool:
        return self._path.exists()

    def __enter__(self) -> sqlite3.Connection:
        self._mutex.acquire()
        try:
            return self._db or self._open()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._mutex.release()
        if isinstance(error, (sqlite3.Error, OSError)):
            raise LedgerError(f"The holds in {self._path} cannot be used: {error}.") from error

    def _open(self) -> sqlite3.Connection:
        make_private_folder(self._path.parent)
        # Every commit writes whole pages for a few short rows, so small pages make it faster.
        db = connect(self._path, _MIGRATIONS, any_thread=True, page_bytes=1024)
        db.execute("PRAGMA synchronous = NORMAL")
        wait_for_locks(db, LOCK_WAIT_SECONDS)
        self._db, self._opened_as = db, self._path.stat()
        return db

    def close(self) -> None:
        with self._mutex:
            if self._db:
                self._db.close()
            self._db = None
            self._deferred.close()

    def hold(
        self, call_id: str, time_ms: int, claims: Sequence[Claim], hold: Hold, force: bool
    ) -> Shortfall | None:
        with self as db, db:
            db.execute("BEGIN IMMEDIATE")
            if shortfall := counters.find_shortfall(hold, _read_figures(db, claims)):
                self._deferred.apply(db)
                shortfall = counters.find_shortfall(hold, _read_figures(db, claims))
            for claim in claims if force or not shortfall else ():
                db.execute(
                    "INSERT OR IGNORE INTO holds VALUES (?, ?, 0, ?, ?, ?)",
                    (call_id, claim.key, hold.nanos, time_ms, claim.expires_ms),
                )
        # A sync would charge a job its whole hold, and Windows cannot unlink an open file.
        can_defer = not (shortfall or force or os.name == "nt")
        for claim in claims:
            can_defer &= not claim.key.startswith(JOB_PREFIX)
        if can_defer:
            if len(self._deferrable) > _MAX_DEFERRABLE:  # Their results went to other processes.
                self._deferrable.clear()
            self._deferrable[call_id] = hold.nanos
        return shortfall

    def settle(self, costs: Mapping[str, int]) -> None:
        # A cost above its hold cannot wait, since other calls could be admitted in its place.
        can_wait = True
        for call_id, nanos in costs.items():
            can_wait &= nanos <= self._deferrable.pop(call_id, -1)
        with self._mutex:
            if can_wait and self._deferred.append(costs):
                return
        with self as db:
            if db.in_transaction:  # A finalizer has ended a call. The next sync settles it.
                return
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany(_SETTLE, costs.items())

    def write_off(self, call_ids: Collection[str]) -> None:
        sql = f"UPDATE holds SET held = 0, spent = spent + held WHERE {_THESE_CALLS}"
        with self as db, db:
            db.execute("BEGIN IMMEDIATE")
            self._deferred.apply(db)
            db.execute(sql, _json_parameter(call_ids))

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        return budgets

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        return has_stored_all

    def acquire_lease(self) -> bool:
        with self, suppress(filelock.Timeout):
            self._lease.acquire()
        return self._lease.is_locked

    def release_lease(self) -> None:
        self._lease.release(force=True)

    def sync_state(self) -> SyncState:
        with self._mutex:
            is_there = self._db and self.exist
            if not (is_there and os.path.samestat(self._path.stat(), self._opened_as)):
                self.close()  # If the file was deleted, other processes now use a new one.
            with self as db:
                return _read_state(db)

    def hold_times(self) -> dict[str, int]:
        with self as db:
            return dict(db.execute("SELECT call_id, taken_ms FROM holds"))

    def held_amounts(self, excluding: Collection[str]) -> dict[str, int]:
        sql = (
            "SELECT key, sum(held + spent) FROM holds "
            f"WHERE held + spent AND NOT {_THESE_CALLS} GROUP BY key"
        )
        with self as db:
            return dict(db.execute(sql, _json_parameter(excluding)))

    def apply_sync(self, update: SyncUpdate) -> bool:
        """A removed scope keeps its figures, since another process may still have old settings."""
        before, after, kept_scope_ids, spend, ended = update
        ids = _json_parameter(ended)
        with self as db, db:
            db.execute("BEGIN IMMEDIATE")
            if _read_state(db).cursor != before.cursor:
                return False
            self._deferred.apply(db, skipping=ended)
            # The ledger does not know about jobs' limits, so a job's calls stay counted here.
            counted = f"iif({_IS_JOB}, spent + held, 0)"
            db.execute(f"UPDATE holds SET held = 0, spent = {counted} WHERE {_THESE_CALLS}", ids)
            db.execute(f"DELETE FROM holds WHERE {_THESE_CALLS}", ids)
            for scope_id in after.scope_ids.difference(kept_scope_ids):
                _reset_synced_spend(db, scope_id)
            db.executemany(
                "INSERT INTO allowances VALUES (?, ?, 0, ?) "
                "ON CONFLICT DO UPDATE SET spent = spent + excluded.spent",
                [(key, *figures) for key, figures in spend.items()],
            )
            if before.time_ms // HOUR_MS != after.time_ms // HOUR_MS:
                db.execute("DELETE FROM holds WHERE expires_ms < ? AND NOT held", (after.time_ms,))
                db.execute(
                    "DELETE FROM allowances WHERE expires_ms < ? "
                    "AND key NOT IN (SELECT key FROM holds)",
                    (after.time_ms,),
                )
            db.execute("UPDATE progress SET json = ?", (msgspec.json.encode(after),))
        return True

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        if not self.exist:
            return
        with self as db:
            db.create_function("is_unwanted", 1, lambda k: is_unwanted(counters.allowance_value(k)))
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("DELETE FROM holds WHERE is_unwanted(key)")
                db.execute("DELETE FROM allowances WHERE is_unwanted(key)")
                state = msgspec.structs.replace(_read_state(db), cursor=os.urandom(8).hex())
                db.execute("UPDATE progress SET json = ?", (msgspec.json.encode(state),))
            overwrite_deleted(db)


def _read_state(db: sqlite3.Connection) -> SyncState:
    (json,) = db.execute("SELECT json FROM progress").fetchone()
    return msgspec.json.decode(json, type=SyncState)


def _read_figures(db: sqlite3.Connection, claims: Sequence[Claim]) -> list[tuple[Claim, int, int]]:
    figures = []
    for claim in claims:
        row = db.execute("SELECT spent, held FROM allowances WHERE key = ?", (claim.key,))
        spent, held = row.fetchone() or (0, 0)
        figures.append((claim, spent, held))
    return figures


def _json_parameter(call_ids: Collection[str]) -> tuple[str]:
    return (msgspec.json.encode(list(call_ids)).decode(),)


def _reset_synced_spend(db: sqlite3.Connection, scope_id: str) -> None:
    keys = (f"{scope_id} *",)
    db.execute("DELETE FROM allowances WHERE key GLOB ?", keys)
    db.execute(
        "INSERT INTO allowances SELECT key, sum(spent), sum(held), max(expires_ms) FROM holds "
        "WHERE key GLOB ? GROUP BY key",
        keys,
    )


_instances: weakref.WeakSet[FileCounters] = weakref.WeakSet()
_paused: list[FileCounters] = []


def _close_for_fork() -> None:
    """A child that inherited a connection would mistake its parent's locks for its own."""
    for instance in list(_instances):
        instance._mutex.acquire()
        _paused.append(instance)
        with suppress(sqlite3.Error):
            instance.close()


def _resume() -> None:
    while _paused:
        _paused.pop()._mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_resume, after_in_child=_resume)
