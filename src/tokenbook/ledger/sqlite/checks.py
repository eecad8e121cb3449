"""Finds a ledger's faults. Each check has one snapshot, so new calls cannot look like a fault."""

import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from tokenbook.ledger.database import LOCK_WAIT_SECONDS, set_buffers
from tokenbook.ledger.reader import ROLLUP_MISMATCH, UNBALANCED_CALLS
from tokenbook.ledger.sqlite import budget_rollups, daily_rollups, hourly_rollups
from tokenbook.ledger.sqlite.sql import snapshot
from tokenbook.model.errors import count_text

_Result = TypeVar("_Result")
_ORPHANS = "SELECT count(*) FROM merged_records WHERE call_id NOT IN (SELECT id FROM call_rows)"


@contextmanager
def finding_faults(db: sqlite3.Connection, path: Path) -> Iterator[Callable[[], list[str]]]:
    """Start the checks that are all SQL in threads, and yield a function that does the rest."""
    with _beside(path, _damage) as damage, _beside(path, daily_rollups.check) as daily:
        yield lambda: _faults(db, damage, daily)


def _faults(
    db: sqlite3.Connection, damage: Future[list[str]], daily: Future[list[str]]
) -> list[str]:
    """If the file is damaged, report only that."""
    try:
        with snapshot(db):
            hourly, unbalanced = hourly_rollups.check(db)
            budgets, (orphans,) = budget_rollups.check(db), db.execute(_ORPHANS).fetchone()
        wrong = daily.result() + budgets + hourly
    except Exception:  # Damage can make the other checks fail in any way.
        if not damage.result():
            raise
    if damage.result():
        return [f"SQLite reports damage: {text}" for text in damage.result()]
    faults = [f"The totals in {table} {ROLLUP_MISMATCH}." for table in wrong]
    if unbalanced:
        faults.append(UNBALANCED_CALLS.format(count_text(unbalanced)))
    if orphans:
        faults.append(f"{orphans:,} merged records have lost their call.")
    return faults


def _damage(db: sqlite3.Connection) -> list[str]:
    set_buffers(db, times_usual=3)  # It looks up every row in the indexes of random ids.
    return [text for (text,) in db.execute("PRAGMA integrity_check(5)") if text != "ok"]


@contextmanager
def _beside(
    path: Path, check: Callable[[sqlite3.Connection], _Result]
) -> Iterator[Future[_Result]]:
    """Run a check on a connection of its own, and stop it if the block ends first."""
    db = sqlite3.connect(path, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
    is_unwanted = False

    def run() -> _Result:
        set_buffers(db)
        db.set_progress_handler(lambda: is_unwanted, 5_000_000)
        with snapshot(db):
            return check(db)

    with closing(db), ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(run)
        finally:
            is_unwanted = True
