"""The holds and allowances that every process of a home folder shares, in a file of their own.

The ledger's lock can be held for seconds and its commits wait for the disk, so it cannot serve.
Nothing here has to outlive a power cut: the ledger has each hold too, and is counted again.
"""

import os
import sqlite3
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import filelock
import msgspec

from tokenbook.budgets.claims import (
    JOB_PREFIX,
    Claim,
    Hold,
    Shortfall,
    SyncState,
    allowance_value,
    find_shortfall,
)
from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.sections import Budget
from tokenbook.ledger.database import connect, migrations_beside, overwrite_deleted, wait_for_locks
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import HOUR_MS

COUNTERS_FILE = "holds.db"
LOCK_WAIT_SECONDS = 5
_MIGRATIONS = migrations_beside(__file__)
_THESE_CALLS = "call_id IN (SELECT value FROM json_each(?))"
_SETTLE = "UPDATE holds SET held = 0, spent = ? WHERE call_id = ?"
# Holds are slight while they come to less than a twentieth of what is left.
_SLIGHT = 20
_MOST_PUT_OFF = 4096
_IS_JOB = f"key GLOB '{JOB_PREFIX}*'"


class FileCounters:
    """`budgets.counters.Counters` describes each method."""

    def __init__(self, home: Path) -> None:
        self._path = home / COUNTERS_FILE
        self._db: sqlite3.Connection | None = None
        self._mutex = threading.RLock()
        self._slight: dict[str, int] = {}
        self._put_off: deque[tuple[int, str]] = deque(maxlen=_MOST_PUT_OFF)
        self._turn = filelock.FileLock(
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
        db = connect(self._path, _MIGRATIONS, any_thread=True)
        db.execute("PRAGMA synchronous = NORMAL")
        wait_for_locks(db, LOCK_WAIT_SECONDS)
        self._db, self._opened_as = db, self._path.stat()
        return db

    def close(self) -> None:
        with self._mutex:
            if self._db:
                self._db.close()
            self._db = None

    def hold(
        self, call_id: str, time_ms: int, claims: Sequence[Claim], hold: Hold, anyway: bool
    ) -> Shortfall | None:
        with self as db, db:
            db.execute("BEGIN IMMEDIATE")
            worst, is_slight = _judge(db, claims, hold)
            if worst and self._put_off:
                settled = [self._put_off.popleft() for _ in range(len(self._put_off))]
                db.executemany(f"{_SETTLE} AND held", settled)
                worst, is_slight = _judge(db, claims, hold)
            if is_slight:
                if len(self._slight) > _MOST_PUT_OFF:  # Their results went to other processes.
                    self._slight.clear()
                self._slight[call_id] = hold.nanos
            for claim in claims if anyway or not worst else ():
                db.execute(
                    "INSERT OR IGNORE INTO holds VALUES (?, ?, 0, ?, ?, ?)",
                    (call_id, claim.key, hold.nanos, time_ms, claim.expires_ms),
                )
        return worst

    def settle(self, call_id: str, nanos: int) -> None:
        # The ledger settles it within moments, and until then a slight hold is in nobody's way.
        if nanos <= self._slight.pop(call_id, -1):
            self._put_off.append((nanos, call_id))
            return
        with self as db:
            # A finalizer can end a call while its thread is in here. The ledger settles that one.
            if not db.in_transaction:
                db.execute(_SETTLE, (nanos, call_id))

    def write_off(self, call_ids: Collection[str]) -> None:
        sql = f"UPDATE holds SET held = 0, spent = spent + held WHERE {_THESE_CALLS}"
        with self as db:
            db.execute(sql, _as_list(call_ids))

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        return budgets

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        return has_stored_all

    def acquire_lease(self) -> bool:
        with self, suppress(filelock.Timeout):
            self._turn.acquire()
        return self._turn.is_locked

    def release_lease(self) -> None:
        self._turn.release(force=True)

    def sync_state(self) -> SyncState:
        with self._mutex:
            if self._db and not (
                self.exist and os.path.samestat(self._path.stat(), self._opened_as)
            ):
                self.close()  # It has been deleted, and other processes are on a new one.
            with self as db:
                return _progress(db)

    def calls(self) -> dict[str, int]:
        with self as db:
            return dict(db.execute("SELECT call_id, taken_ms FROM holds"))

    def held(self, but: Collection[str]) -> dict[str, int]:
        sql = (
            "SELECT key, sum(held + spent) FROM holds "
            f"WHERE held + spent AND NOT {_THESE_CALLS} GROUP BY key"
        )
        with self as db:
            return dict(db.execute(sql, _as_list(but)))

    def apply_sync(
        self,
        before: SyncState,
        after: SyncState,
        kept_scope_ids: Collection[str],
        spend: Mapping[str, tuple[int, int | None]],
        ended: Collection[str],
    ) -> bool:
        """A scope that has gone is left as it is, since another process may not have heard yet."""
        ids = _as_list(ended)
        with self as db, db:
            db.execute("BEGIN IMMEDIATE")
            if _progress(db).mark != before.mark:
                return False
            # The ledger knows nothing of a job's limit, so what its calls counted for stays.
            counted = f"iif({_IS_JOB}, spent + held, 0)"
            db.execute(f"UPDATE holds SET held = 0, spent = {counted} WHERE {_THESE_CALLS}", ids)
            db.execute(f"DELETE FROM holds WHERE {_THESE_CALLS}", ids)
            for scope_id in after.scope_ids.difference(kept_scope_ids):
                _forget_ledgers_spend(db, scope_id)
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
            db.create_function("is_unwanted", 1, lambda key: is_unwanted(allowance_value(key)))
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("DELETE FROM holds WHERE is_unwanted(key)")
                db.execute("DELETE FROM allowances WHERE is_unwanted(key)")
                unmarked = msgspec.structs.replace(_progress(db), mark=os.urandom(8).hex())
                db.execute("UPDATE progress SET json = ?", (msgspec.json.encode(unmarked),))
            overwrite_deleted(db)


def _progress(db: sqlite3.Connection) -> SyncState:
    (json,) = db.execute("SELECT json FROM progress").fetchone()
    return msgspec.json.decode(json, type=SyncState)


def _judge(
    db: sqlite3.Connection, claims: Sequence[Claim], hold: Hold
) -> tuple[Shortfall | None, bool]:
    """Why the hold cannot be granted, and whether all holds are slight beside what is left."""
    worst, is_slight = None, True
    for claim in claims:
        found = db.execute("SELECT spent, held FROM allowances WHERE key = ?", (claim.key,))
        spent, held = found.fetchone() or (0, 0)
        if (held + hold.nanos) * _SLIGHT > claim.limit_nanos - spent:
            is_slight = False
            if worst is None or worst.reason == "busy":
                worst = find_shortfall(claim, hold, spent, held) or worst
        elif claim.key.startswith(JOB_PREFIX):  # The ledger cannot settle these.
            is_slight = False
    return worst, is_slight


def _as_list(call_ids: Collection[str]) -> tuple[str]:
    return (msgspec.json.encode(list(call_ids)).decode(),)


def _forget_ledgers_spend(db: sqlite3.Connection, scope_id: str) -> None:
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
    """A child that inherited a connection would take its parent's locks for its own."""
    for counters in list(_instances):
        counters._mutex.acquire()
        _paused.append(counters)
        with suppress(sqlite3.Error):
            counters.close()


def _go_on() -> None:
    while _paused:
        _paused.pop()._mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_go_on, after_in_child=_go_on)
