"""Opens SQLite files, brings their schemas up to date, and runs transactions on them."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.model.errors import LedgerError

LOCK_WAIT_SECONDS = 60
# Another process may be upgrading the file, which takes minutes for a very large ledger.
_UPGRADE_WAIT_SECONDS = 900
# Runs after the SQL migrations, in their transaction. It is given the version that the file had.
Upgrade = Callable[[sqlite3.Connection, int], None]


def migrations_beside(module_file: str) -> list[Path]:
    """List the SQL files in the `migrations` folder next to a module, in order."""
    return sorted(Path(module_file).with_name("migrations").glob("[0-9]*.sql"))


def connect(
    path: Path,
    migrations: Sequence[Path],
    any_thread: bool = False,
    upgrade: Upgrade | None = None,
    page_bytes: int = 4096,
) -> sqlite3.Connection:
    if not path.exists():
        # SQLite gives its side files the mode of the main one. An existing file is left alone:
        # closing any handle to it would drop this process's locks on it.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, OWNER_ONLY_FILE))
    connection = sqlite3.connect(
        path, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=not any_thread
    )
    try:
        connection.execute(f"PRAGMA page_size = {page_bytes}")  # Affects only a new file.
        _use_write_ahead_log(connection)
        # Journal files are deleted once they are stored, so a commit must survive a power cut.
        connection.execute("PRAGMA synchronous = FULL")
        # macOS's plain fsync stops at the drive's cache.
        connection.execute("PRAGMA fullfsync = ON")
        set_buffers(connection)
        _migrate(connection, path, migrations, upgrade)
    except BaseException:
        connection.close()
        raise
    return connection


def set_buffers(connection: sqlite3.Connection, times_usual: int = 1) -> None:
    """Size the page cache and the write-ahead log. Both spare rewriting a page again and again."""
    connection.execute(f"PRAGMA cache_size = {-32768 * times_usual}")
    connection.execute(f"PRAGMA wal_autocheckpoint = {8192 * times_usual**2}")


def wait_for_locks(connection: sqlite3.Connection, seconds: float) -> None:
    connection.execute(f"PRAGMA busy_timeout = {round(seconds * 1000)}")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Hold the write lock, so that whatever is read inside stays true until the commit."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


class LocalDatabase:
    """The SQLite file that every store has on this machine, and the write lock that it provides.

    For the SQLite store it is the ledger itself. Other stores keep only bookmarks in it.
    """

    def __init__(
        self, path: Path, migrations: Sequence[Path], upgrade: Upgrade | None = None
    ) -> None:
        self._path, self._migrations, self._upgrade = path, migrations, upgrade
        self._is_writing = False
        # Raises LedgerError if the home folder's calls now belong in a different store.
        self.check_location: Callable[[], None] = lambda: None
        self._connect()

    def _connect(self) -> None:
        self.db = connect(self._path, self._migrations, upgrade=self._upgrade)
        self._opened_as = self._path.stat()

    @property
    def path(self) -> Path:
        return self._path

    def close(self) -> None:
        self.db.close()

    def reopen_if_replaced(self) -> None:
        """If the file has been deleted or replaced, switch to the one that is there now."""
        if not (self._path.exists() and os.path.samestat(self._path.stat(), self._opened_as)):
            self.close()
            make_private_folder(self._path.parent)
            self._connect()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep out this machine's other writers. All changes to a store are made inside this.

        Bookmarks are committed together with the records that are added inside, or after them.
        """
        with transaction(self.db):
            self.check_location()
            self._is_writing = True
            try:
                yield
            finally:
                self._is_writing = False


def overwrite_deleted(connection: sqlite3.Connection) -> None:
    """Remove every trace of deleted rows from the file and its write-ahead log."""
    connection.execute("VACUUM")
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    # A checkpoint waits for readers, but not for another connection's checkpoint.
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError(
                "another program is still reading what was deleted; run this again when it is done"
            )
        time.sleep(0.05)


def copy_database(source: Path, target: Path) -> None:
    """Copy a snapshot while others write. Raise sqlite3.Error if the copy is damaged."""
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
    if _version(connection) == len(migrations):
        return
    wait_for_locks(connection, _UPGRADE_WAIT_SECONDS)
    with transaction(connection):
        if (version := _version(connection)) > len(migrations):
            raise LedgerError(
                f"{path} was written by a newer tokenbook. Upgrade tokenbook to open it."
            )
        for migration in migrations[version:]:
            # executescript would commit first, and so release the lock.
            for statement in migration.read_text("utf-8").split(";\n"):
                connection.execute(statement)
        if upgrade:
            upgrade(connection, version)
        connection.execute(f"PRAGMA user_version = {len(migrations)}")
    wait_for_locks(connection, LOCK_WAIT_SECONDS)
