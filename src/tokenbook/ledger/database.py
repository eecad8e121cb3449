"""Opens a SQLite file and brings its schema up to date."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tokenbook.config.home import OWNER_ONLY_FILE
from tokenbook.model.errors import LedgerError

LOCK_WAIT_SECONDS = 60
# Runs after the SQL migrations, in their transaction. It is given the version that the file had.
Upgrade = Callable[[sqlite3.Connection, int], None]


def migrations_beside(module_file: str) -> list[Path]:
    return sorted(Path(module_file).with_name("migrations").glob("[0-9]*.sql"))


def connect(
    path: Path, migrations: Sequence[Path], any_thread: bool = False, upgrade: Upgrade | None = None
) -> sqlite3.Connection:
    if not path.exists():
        # SQLite gives its side files the mode of the main one. An existing file is left alone:
        # closing any handle to it would drop this process's locks on it.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, OWNER_ONLY_FILE))
    connection = sqlite3.connect(
        path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=not any_thread
    )
    try:
        _use_write_ahead_log(connection)
        # Journal files are deleted once they are in here, so a commit must survive a power cut.
        connection.execute("PRAGMA synchronous = FULL")
        # macOS's plain fsync stops at the drive's cache.
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("PRAGMA cache_size = -32768")
        connection.execute("PRAGMA wal_autocheckpoint = 8192")
        _migrate(connection, path, migrations, upgrade)
    except BaseException:
        connection.close()
        raise
    return connection


def wait_for_locks(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Holds the write lock, so that what is read inside stays true until the commit."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def overwrite_deleted(connection: sqlite3.Connection) -> None:
    """Leave nothing of deleted rows in the file or its log."""
    connection.execute("VACUUM")
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    # It waits for readers, but not for another connection's checkpoint.
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError(
                "another program is still reading what was deleted; run this again when it is done"
            )
        time.sleep(0.05)


def copy_database(source: Path, target: Path) -> None:
    """As it is at one moment, while others write. Raises sqlite3.Error unless the copy is sound."""
    target.touch(OWNER_ONLY_FILE, exist_ok=False)
    with (
        closing(sqlite3.connect(source, timeout=LOCK_WAIT_SECONDS)) as original,
        closing(sqlite3.connect(target)) as copy,
    ):
        original.backup(copy)
        if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(f"{source} is damaged: {verdict}")


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # When two processes create the file at once, SQLite does not wait for this lock.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def _migrate(
    connection: sqlite3.Connection, path: Path, migrations: Sequence[Path], upgrade: Upgrade | None
) -> None:
    if _version(connection) > len(migrations):
        raise LedgerError(f"{path} was written by a newer tokenbook. Upgrade tokenbook to open it.")
    if _version(connection) == len(migrations):
        return
    with transaction(connection):
        version = _version(connection)
        for migration in migrations[version:]:
            # Not executescript, which commits first and would let go of the lock.
            for statement in migration.read_text("utf-8").split(";\n"):
                connection.execute(statement)
        if upgrade:
            upgrade(connection, version)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")
