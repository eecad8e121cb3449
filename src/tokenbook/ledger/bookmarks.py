"""Tracks how far each journal and each imported file has been read."""

import sqlite3
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tokenbook.ledger.database import LocalDatabase

# Standard input is never read twice, so its counts last only as long as the connection.
_STREAM_TABLE = """
    CREATE TEMP TABLE IF NOT EXISTS stream_occurrences (
        file, content, times, PRIMARY KEY (file, content)
    ) WITHOUT ROWID"""


class BookmarkStore(LocalDatabase):
    """The role of a store that keeps reading positions. It is the same for every store."""

    def journal_offset(self, file: str) -> int:
        sql = "SELECT bytes_read FROM journal_bookmarks WHERE file = ?"
        row = self.db.execute(sql, (file,)).fetchone()
        return int(row[0]) if row else 0

    def set_journal_offset(self, file: str, offset: int | None) -> None:
        if offset is None:
            self.db.execute("DELETE FROM journal_bookmarks WHERE file = ?", (file,))
        else:
            self.db.execute("REPLACE INTO journal_bookmarks VALUES (?, ?)", (file, offset))

    def delete_bookmarks(self, is_unwanted: Callable[[str], bool]) -> None:
        """Delete the bookmarks whose path or text matches. Reading them again adds nothing."""
        stored = self.db.execute("SELECT id, path, CAST(bookmark AS BLOB) FROM import_files")
        ids = [
            (file,)
            for file, *texts in stored.fetchall()
            if any(is_unwanted(text.decode(errors="replace")) for text in texts)
        ]
        self.db.executemany("DELETE FROM import_occurrences WHERE file = ?", ids)
        self.db.executemany("DELETE FROM import_files WHERE id = ?", ids)


def find_bookmark(store: BookmarkStore, path: bytes) -> bytes | None:
    row = store.db.execute("SELECT bookmark FROM import_files WHERE path = ?", (path,)).fetchone()
    return bytes(row[0]) if row else None


def bookmarked_paths(store: BookmarkStore) -> set[bytes]:
    return {bytes(path) for (path,) in store.db.execute("SELECT path FROM import_files")}


def save_bookmark(store: BookmarkStore, path: bytes, bookmark: bytes) -> None:
    store.db.execute(
        "INSERT INTO import_files (path, bookmark) VALUES (?1, ?2)"
        " ON CONFLICT (path) DO UPDATE SET bookmark = ?2",
        (path, bookmark),
    )


def _occurrence_place(path: bytes | None) -> tuple[str, str]:
    """Return the table of a file's counts, and SQL for the file's id, given its path as ?1."""
    if path:
        return "import_occurrences", "(SELECT id FROM import_files WHERE path = ?1)"
    return "stream_occurrences", "ifnull(?1, 0)"


class Occurrences(NamedTuple):
    """The counts that one batch of a file has changed."""

    path: bytes | None
    # Whether they take the place of all that an earlier reading of the file saved.
    is_first: bool
    counts: dict[str, int]

    def save(self, store: BookmarkStore) -> None:
        """Call it inside `writing`, after saving the file's bookmark."""
        table, file = _occurrence_place(self.path)
        if self.is_first:
            if not self.path:
                store.db.execute(_STREAM_TABLE)
            store.db.execute(f"DELETE FROM {table} WHERE file = {file}", (self.path,))
        store.db.executemany(
            f"REPLACE INTO {table} VALUES ({file}, ?2, ?3)",
            [(self.path, content, times) for content, times in sorted(self.counts.items())],
        )


class OccurrenceCounter(Counter[str]):
    """Counts each line's repeats in an imported file. Memory holds only two batches' counts."""

    def __init__(self, store: BookmarkStore, path: bytes | None, is_resumed: bool) -> None:
        super().__init__()
        self._db, self._path = store.db, path
        self._has_taken = self._has_saved = is_resumed
        # The counts that were taken last, which may still be being saved.
        self._taken: dict[str, int] = {}
        table, file = _occurrence_place(path)
        self._find = f"SELECT times FROM {table} WHERE file = {file} AND content = ?2"

    def __missing__(self, content: str) -> int:
        if content in self._taken or not self._has_saved:
            return self._taken.get(content, 0)
        row = self._db.execute(self._find, (self._path, content)).fetchone()
        return int(row[0]) if row else 0

    def take(self) -> Occurrences:
        """Return the counts to save. Those taken before must be saved before counting goes on."""
        self._has_saved, self._has_taken = self._has_taken, True
        self._taken = dict(self)
        self.clear()
        return Occurrences(self._path, not self._has_saved, self._taken)


def copy_progress(source: sqlite3.Connection | None, target: sqlite3.Connection) -> None:
    """Replace the target's bookmarks and journal offsets with the source's, or just clear them."""
    for table, width in (("journal_bookmarks", 2), ("import_files", 3), ("import_occurrences", 3)):
        target.execute(f"DELETE FROM {table}")
        rows = source.execute(f"SELECT * FROM {table}") if source else ()
        target.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * width)})", rows)
