"""How far each imported file has been read. It is committed with its rows, or after them."""

import sqlite3
from collections import Counter

from tokenbook.ledger.store import Store

# Standard input has no second reading, so its counts go when the connection does.
_STREAM_TABLE = """
    CREATE TEMP TABLE IF NOT EXISTS stream_occurrences (
        file, content, times, PRIMARY KEY (file, content)
    ) WITHOUT ROWID"""


def find_bookmark(store: Store, path: bytes) -> bytes | None:
    found = store.local.execute(
        "SELECT bookmark FROM import_files WHERE path = ?", (path,)
    ).fetchone()
    return bytes(found[0]) if found else None


def save_bookmark(store: Store, path: bytes, bookmark: bytes) -> None:
    store.local.execute(
        "INSERT INTO import_files (path, bookmark) VALUES (?1, ?2)"
        " ON CONFLICT (path) DO UPDATE SET bookmark = ?2",
        (path, bookmark),
    )


def delete_bookmarks(connection: sqlite3.Connection, text: str) -> None:
    """Those with the text in their path or content. Their files are read anew, to the same end."""
    mention = "import_files WHERE instr(path, ?1) OR instr(CAST(bookmark AS BLOB), ?1)"
    for sql in (
        f"DELETE FROM import_occurrences WHERE file IN (SELECT id FROM {mention})",
        f"DELETE FROM {mention}",
    ):
        connection.execute(sql, (text.encode(),))


class OccurrenceCounter(Counter[str]):
    """How often each content has come in one file. Memory holds only what `save` has not taken."""

    def __init__(self, store: Store, path: bytes | None, is_resumed: bool) -> None:
        super().__init__()
        self._db, self._path, self._has_saved = store.local, path, is_resumed
        self._table = "import_occurrences" if path else "stream_occurrences"
        self._file = "(SELECT id FROM import_files WHERE path = ?1)" if path else "ifnull(?1, 0)"
        self._find = f"SELECT times FROM {self._table} WHERE file = {self._file} AND content = ?2"

    def __missing__(self, content: str) -> int:
        if not self._has_saved:
            return 0
        found = self._db.execute(self._find, (self._path, content)).fetchone()
        return int(found[0]) if found else 0

    def save(self) -> None:
        """Call it inside `Store.writing`, after the file's bookmark has been saved."""
        if not self._has_saved:
            if not self._path:
                self._db.execute(_STREAM_TABLE)
            self._db.execute(f"DELETE FROM {self._table} WHERE file = {self._file}", (self._path,))
        self._db.executemany(
            f"REPLACE INTO {self._table} VALUES ({self._file}, ?2, ?3)",
            [(self._path, content, times) for content, times in sorted(self.items())],
        )
        self._has_saved = True
        self.clear()


def copy_progress(source: sqlite3.Connection | None, target: sqlite3.Connection) -> None:
    """Replace the target's bookmarks and journal offsets with the source's, or with none."""
    for table, width in (("journal_offsets", 2), ("import_files", 3), ("import_occurrences", 3)):
        target.execute(f"DELETE FROM {table}")
        rows = source.execute(f"SELECT * FROM {table}") if source else ()
        target.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * width)})", rows)
