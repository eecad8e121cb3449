"""The column cache's file: a copy of the calls as NumPy arrays, and summaries of those.

Blocks are built when a query first needs them, and used only while their version matches the
ledger's, so no answer is ever stale. The cache has a file of its own, so filling it never blocks a
writer, and it may be deleted.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from tokenbook.ledger.database import connect, overwrite_deleted, transaction
from tokenbook.ledger.rows import encode
from tokenbook.ledger.sqlite.column_reading import (
    Coded,
    Columns,
    Numbers,
    read_blocks,
    read_calls_at,
)
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import IN_LIST, SqliteBuilder, snapshot
from tokenbook.model.errors import LedgerError

T = TypeVar("T")
Table = dict[str, Numbers]
# The length, the NumPy type, and the bytes, of which zeros have none.
_Packed = tuple[int, str, bytes]

_MIGRATIONS = sorted((Path(__file__).with_name("migrations") / "columns").glob("*.sql"))
_IN_BLOCKS = "FROM blocks WHERE name = ? AND start_ms BETWEEN ? AND ?"
_TYPES = {
    "u1": range(2**8),
    "<u2": range(2**16),
    "<u4": range(2**32),
    "<i8": range(-(2**63), 2**63),
}
_WORDS_AT_ONCE, _MAX_KNOWN_WORDS = 500, 50_000
_PAGE_BYTES = 16_384
# The oldest summaries make room for new ones. Counting each as large also limits their number.
_SUMMARY_BYTES, _MIN_SUMMARY_BYTES = 2**28, 2**17
_SUMMARY = msgspec.msgpack.Decoder(dict[str, tuple[int, str, memoryview]])


class _Emptied(Exception):
    """Another connection has emptied the cache, so the codes that were read mean nothing now."""


def _pack(numbers: Numbers) -> _Packed:
    """Pack integers in the narrowest type that fits."""
    low, high = int(numbers.min(initial=0)), int(numbers.max(initial=0))
    kind = next(kind for kind, values in _TYPES.items() if low in values and high in values)
    return len(numbers), kind, numbers.astype(kind).tobytes() if low or high else b""


def _unpack(length: int, kind: str, data: bytes | memoryview) -> Numbers:
    return np.frombuffer(data, kind) if data else np.zeros(length, kind)


class ColumnCache:
    """Text is stored as codes: 0 for null or '', and the rest in the table `words`.

    Use it inside a snapshot of the ledger, and through `run`.
    """

    def __init__(self, path: Path, ledger: sqlite3.Connection) -> None:
        self._path, self._ledger = path, ledger
        self._generation: int | None = None
        self._known: dict[str, dict[Any, int]] = {}
        with self._translate_errors():
            self._db = connect(path, _MIGRATIONS, page_bytes=_PAGE_BYTES)
            self._db.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise LedgerError(
                f"{self._path} cannot be brought up to date: {error}. "
                "It is only a cache, and may be deleted while tokenbook is not running."
            ) from error

    def close(self) -> None:
        self._db.close()

    def clear(self) -> None:
        with self._translate_errors():
            with transaction(self._db):
                for table in "blocks", "words", "summaries":
                    self._db.execute(f"DELETE FROM {table}")
                self._db.execute("UPDATE generation SET number = random()")
            overwrite_deleted(self._db)

    def run(self, work: Callable[[], T], forget: Callable[[], None] = lambda: None) -> T:
        """Do the work. Whenever the cache has been emptied, call `forget` and begin again."""
        with self._translate_errors():
            while True:
                try:
                    with self._using():
                        pass
                    return work()
                except _Emptied:
                    forget()

    @contextmanager
    def _using(self, to_write: bool = False) -> Iterator[None]:
        with (transaction if to_write else snapshot)(self._db):
            (generation,) = self._db.execute("SELECT number FROM generation").fetchone()
            if generation != self._generation:
                self._generation, self._known = generation, {}
                raise _Emptied
            yield

    def missing(
        self, blocks: Sequence[TimeBlock], names: Iterable[str]
    ) -> dict[TimeBlock, list[str]]:
        absent: dict[TimeBlock, list[str]] = {}
        with self._using():
            for name in names if blocks else ():
                span = name, blocks[0].start_ms, blocks[-1].start_ms
                versions = dict(self._db.execute(f"SELECT start_ms, stamp {_IN_BLOCKS}", span))
                for block in blocks:
                    if versions.get(block.start_ms) != block.version:
                        absent.setdefault(block, []).append(name)
        return absent

    def build(self, missing: Mapping[TimeBlock, Collection[str]]) -> None:
        for block, columns in read_blocks(self._ledger, missing):
            self._fill(block, columns)

    def _fill(self, block: TimeBlock, columns: Columns) -> dict[str, _Packed]:
        packed = {name: _pack(numbers) for name, numbers in self._encoded(columns).items()}
        with self._using(to_write=True):
            for name, own in packed.items():
                sql = "DELETE FROM blocks WHERE name = ? AND start_ms >= ? AND start_ms < ?"
                self._db.execute(sql, (name, block.start_ms, block.end_ms))
                row = name, block.start_ms, block.version, *own
                self._db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?, ?, ?)", row)
        return packed

    def column(self, name: str, blocks: Sequence[TimeBlock]) -> tuple[Numbers, list[int]]:
        """Return the column, and the length of each block's part of it."""
        sql = f"SELECT start_ms, stamp, length, type, data {_IN_BLOCKS}"
        with self._using():
            rows = self._db.execute(sql, (name, blocks[0].start_ms, blocks[-1].start_ms))
            stored = {row[:2]: row[2:] for row in rows}
        # A reader with another snapshot may have replaced a block since it was built.
        absent = {b: [name] for b in blocks if (b.start_ms, b.version) not in stored}
        for block, columns in read_blocks(self._ledger, absent):
            stored[block.start_ms, block.version] = self._fill(block, columns)[name]
        parts = [stored[block.start_ms, block.version] for block in blocks]
        return np.concatenate([_unpack(*part) for part in parts]), [part[0] for part in parts]

    def calls_at(self, times_ms: Iterable[int], names: Collection[str]) -> Table:
        """Read a few calls from the ledger, without building their blocks."""
        return self._encoded(read_calls_at(self._ledger, times_ms, names))

    def _encoded(self, columns: Columns) -> Table:
        return {
            name: self.encode(name, column) if isinstance(column, Coded) else column
            for name, column in columns.items()
        }

    def encode(self, name: str, column: Coded) -> Numbers:
        """Return the codes of some text. New words get one."""
        if not 0 < len(codes := self._known.get(name, {})) <= _MAX_KNOWN_WORDS:
            codes = self._known[name] = {None: 0, "": 0}
        unknown = [word for word in dict.fromkeys(column.words) if word not in codes]
        codes |= self.codes(name, unknown)
        if new := [word for word in unknown if word not in codes]:
            codes |= self._add_words(name, new)
        return np.fromiter(map(codes.__getitem__, column.words), np.int64).take(column.indexes)

    def _add_words(self, name: str, words: list[Any]) -> dict[Any, int]:
        with self._using(to_write=True):
            codes = {word: code for code, word in enumerate(words, self.count_words(name) + 1)}
            sql = "INSERT OR IGNORE INTO words VALUES (?, ?, ?)"
            added = self._db.executemany(sql, [(name, code, word) for word, code in codes.items()])
            # Another connection may have just added some of them.
            return codes if added.rowcount == len(words) else self.codes(name, words)

    def count_words(self, name: str) -> int:
        """Return the highest code. A few lower ones may be unused."""
        sql = "SELECT ifnull(max(code), 0) FROM words WHERE name = ?"
        return int(self._db.execute(sql, (name,)).fetchone()[0])

    def codes(self, name: str, words: Sequence[Any]) -> dict[Any, int]:
        """Return the codes of those words that have one."""
        codes: dict[Any, int] = {}
        for start in range(0, len(words), _WORDS_AT_ONCE):
            batch = words[start : start + _WORDS_AT_ONCE]
            places = ", ".join("?" * len(batch))
            sql = f"SELECT word, code FROM words WHERE name = ? AND word IN ({places})"
            with self._using():
                codes.update(self._db.execute(sql, (name, *batch)))
        return codes

    def words(self, name: str, codes: Numbers) -> list[Any]:
        sql = f"SELECT code, word FROM words WHERE name = :name AND code {IN_LIST}"
        listed = codes.tolist()
        wanted = encode(sorted(set(listed))).decode()
        with self._using():
            by_code = {0: None, **dict(self._db.execute(sql, {"name": name, "value": wanted}))}
        return list(map(by_code.__getitem__, listed))

    def codes_containing(self, name: str, text: str) -> tuple[Numbers, Numbers]:
        """Return the codes of the words that contain the text, and of those that equal it."""
        builder = SqliteBuilder("")
        sql = (
            f"SELECT group_concat(code), group_concat(iif(length(word) = {len(text)}, code, NULL)) "
            f"FROM words WHERE name = {builder.bind(name)} AND {builder.contains('word', text)}"
        )
        with self._using():
            lists = self._db.execute(sql, builder.parameters).fetchone()
        containing, equal = (np.fromstring(codes or "", np.intp, sep=",") for codes in lists)
        return containing, equal

    def ranks(self, name: str) -> Numbers:
        """Return, by code, each word's place in sorted order."""
        sql = "SELECT code FROM words WHERE name = ? ORDER BY word"
        with self._using():
            codes = [code for (code,) in self._db.execute(sql, (name,))]
        ranks = np.zeros(max(codes, default=0) + 1, np.int32)
        ranks[codes] = np.arange(len(codes))
        return ranks

    def summary(self, key: bytes, version: bytes, compute: Callable[[], Table]) -> Table:
        """Return the table that is kept under this key and version, or compute and keep it."""
        sql = "SELECT data FROM summaries WHERE key = ? AND version = ?"
        with self._using():
            row = self._db.execute(sql, (key, version)).fetchone()
        if row:
            return {name: _unpack(*packed) for name, packed in _SUMMARY.decode(row[0]).items()}
        table = compute()
        data = msgspec.msgpack.encode({name: _pack(numbers) for name, numbers in table.items()})
        if len(data) <= _SUMMARY_BYTES // 4:
            with self._using(to_write=True):
                values = key, version, max(len(data), _MIN_SUMMARY_BYTES), data
                self._db.execute("REPLACE INTO summaries VALUES (?, ?, ?, ?)", values)
                self._db.execute(
                    "DELETE FROM summaries WHERE rowid IN (SELECT id FROM ("
                    "SELECT rowid AS id, sum(bytes) OVER (ORDER BY rowid DESC) AS so_far "
                    "FROM summaries INDEXED BY summaries_by_size) WHERE so_far > ?)",
                    (_SUMMARY_BYTES,),
                )
        return table

    def agrees_with_ledger(self, blocks: list[TimeBlock]) -> bool:
        """Return whether every block that would be used matches the calls."""

        def check() -> bool:
            names = [name for (name,) in self._db.execute("SELECT DISTINCT name FROM blocks")]
            missing = self.missing(blocks, names)
            cached = {block: set(names).difference(missing.get(block, ())) for block in blocks}
            wanted = {block: own for block, own in cached.items() if own}
            self._known = {}
            return all(
                np.array_equal(self.column(name, [block])[0], numbers)
                for block, columns in read_blocks(self._ledger, wanted)
                for name, numbers in self._encoded(columns).items()
                if name in wanted[block]
            )

        return self.run(check)
