"""Reads and appends to the change log.

An object has a kind and a name, and its value is that of its latest change. Changes are numbered
without gaps, so every reader sees the same order, and has seen everything up to its cursor.
"""

import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from msgspec.structs import asdict, astuple

from tokenbook.config.run_time import ERASURE
from tokenbook.ledger.changes.copies import write_copies
from tokenbook.ledger.database import transaction
from tokenbook.model.errors import InputError, LedgerError
from tokenbook.model.periods import now_ms

T = TypeVar("T")
MAX_NAME_CHARACTERS = 2000
_encode = msgspec.json.Encoder(order="deterministic", decimal_format="{:f}".format).encode


class Edit(msgspec.Struct, frozen=True):
    """A change to make. `value` is anything that msgspec encodes as JSON, or None to delete."""

    kind: str
    name: str
    value: object


class Change(msgspec.Struct, frozen=True, gc=False):
    """One entry of the log."""

    number: int
    # Random, so that a restored log's entry is not mistaken for the one that had its number.
    id: str
    time_ms: int
    actor: str
    kind: str
    name: str
    # The object's JSON after the change, or None if it was deleted.
    value: str | None

    @property
    def cursor(self) -> str:
        return f"{self.number}:{self.id}"

    def decode(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.value or "null", type=shape)
        except msgspec.DecodeError as error:
            raise LedgerError(
                f"The {self.kind} {self.name} cannot be read: {error}. If a newer tokenbook "
                "stored it, upgrade this one."
            ) from None


class Note(msgspec.Struct, frozen=True):
    """The value of an entry about something that is kept outside the log, and may be older."""

    before: Any
    after: Any
    # An entry is logged only if its value differs from the previous one's.
    id: str = msgspec.field(default_factory=lambda: os.urandom(4).hex())


class Update(msgspec.Struct, frozen=True):
    """What a follower of the log has not seen yet."""

    cursor: str
    # The follower must first forget what it has: it is new, or the log was restored or rewritten.
    is_reset: bool
    # The latest change of each object, deletions included. Use them before the log is closed.
    changes: Iterator[Change]


COLUMNS = Change.__struct_fields__
# The columns from which an erasure removes a name.
REWRITTEN = ("actor", "name", "value")
_SELECT = f"SELECT {', '.join(COLUMNS)} FROM changes"
# SQLite takes the other columns from the row that has the maximum.
_SELECT_LATEST = f"SELECT max(number), {', '.join(COLUMNS[1:])} FROM changes"
_OF_KIND = "kind = :kind AND name >= :low AND name < :high"
# A name from `join_name`, with or without its escapes.
_IS_JOINED_NAME = "? IN (name, replace(replace(name, '%2F', '/'), '%25', '%'))"


def encode_value(value: object) -> str:
    return _encode(value).decode()


def join_name(*parts: str) -> str:
    """Name an object that belongs to another, such as a budget's allowance for one customer."""
    return "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)


def split_name(name: str) -> list[str]:
    return [unquote(part) for part in name.split("/")]


class ChangeLog:
    """The log in a home folder's SQLite file. `lock` takes that file's write lock."""

    def __init__(
        self,
        home: Path,
        db: sqlite3.Connection,
        lock: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        self._home, self.db, self._lock = home, db, lock or (lambda: transaction(db))

    def refresh(self) -> bool:
        """Fetch other machines' changes, which reads never do, and put all changes in force.

        Return True if the settings or the keys must be loaded again.
        """
        self.fetch_new()
        # Inside a transaction, the log may be out of date or not yet committed.
        return not self.db.in_transaction and write_copies(self._home, self.db)

    def fetch_new(self) -> None:
        """The ledger's own file has every change already."""

    def get(self, kind: str, name: str) -> Change | None:
        """Return the object's latest change, or None if the object does not exist now."""
        sql = f"{_SELECT} WHERE kind = ? AND name = ? ORDER BY number DESC LIMIT 1"
        change = next(self._select(sql, (kind, _valid_name(name))), None)
        return change if change and change.value is not None else None

    def page(self, kind: str, under: str = "", after: str = "", limit: int = -1) -> list[Change]:
        """List the objects that exist, by name. `under` is the name of what they belong to."""
        sql = f"{_SELECT_LATEST} WHERE {_OF_KIND} GROUP BY name HAVING value NOT NULL"
        values = _name_range(kind, under, after) | {"limit": limit}
        return list(self._select(f"{sql} ORDER BY name LIMIT :limit", values))

    def owners(self, kind: str, under: str, after: str, limit: int) -> list[str]:
        """Like `page`, but list the names of what the objects belong to."""
        sql = (
            f"SELECT name, value, max(number) FROM changes WHERE {_OF_KIND} "
            "GROUP BY name HAVING value NOT NULL ORDER BY name"
        )
        found, owner = set[str](), ""
        with closing(self.db.execute(sql, _name_range(kind, under, after))) as rows:
            for name, _, _ in rows:
                if (owner := name.rpartition("/")[0]) > after:
                    found.add(owner)
                if len(found) == limit:
                    break
        # The owner "a" comes before "a-b", but its objects come after that one's.
        shorter = (owner[:end] for end in range(len(under) + 1, len(owner)) if owner[end] < "/")
        found.update(each for each in shorter if each > after and self.page(kind, each, limit=1))
        return sorted(found)[: limit if limit >= 0 else None]

    def versions(self, kind: str, names: Iterable[str]) -> Iterator[Change]:
        """Return every change of these objects, by name and then oldest first."""
        sql = f"{_SELECT} WHERE kind = ? AND name = ? ORDER BY number"
        for name in sorted(set(names)):
            yield from self._select(sql, (kind, _valid_name(name)))

    def versions_under(self, kind: str, under: str = "") -> Iterator[Change]:
        """Like `versions`, for all the objects that belong to one, or all of the kind."""
        sql = f"{_SELECT} WHERE {_OF_KIND} ORDER BY name, number"
        return self._select(sql, _name_range(kind, under, ""))

    def values_under(self, kind: str, under: str) -> list[tuple[str, str | None]]:
        """Like `versions_under`, but faster: only the rest of each name, and the value."""
        sql = (
            f"SELECT substr(name, :rest), value FROM changes WHERE {_OF_KIND} ORDER BY name, number"
        )
        values = _name_range(kind, under, "") | {"rest": len(under) + 2}
        return self.db.execute(sql, values).fetchall()

    def history(
        self,
        kinds: Collection[str],
        name: str | None = None,
        actor: str | None = None,
        before: int | None = None,
        limit: int = -1,
    ) -> list[tuple[Change, str | None]]:
        """List changes, newest first, each with the value that it replaced."""
        named = _IS_JOINED_NAME if "/" in (name or "") else "name = ?"
        filters = {named: name and _valid_name(name), "actor = ?": actor, "number < ?": before}
        given = {condition: value for condition, value in filters.items() if value is not None}
        sql = f"{_SELECT} WHERE {' AND '.join(['kind = ?', *given])} ORDER BY number DESC LIMIT ?"
        found = [c for kind in kinds for c in self._select(sql, (kind, *given.values(), limit))]
        found.sort(key=lambda change: -change.number)
        return [
            (change, self._replaced(change)) for change in found[: None if limit < 0 else limit]
        ]

    def _replaced(self, change: Change) -> str | None:
        sql = f"{_SELECT} WHERE kind = ? AND name = ? AND number < ? ORDER BY number DESC LIMIT 1"
        old = next(self._select(sql, (change.kind, change.name, change.number)), None)
        return old.value if old else None

    def last(self) -> Change | None:
        return next(self._select(f"{_SELECT} ORDER BY number DESC LIMIT 1"), None)

    def entries(self, after: int = 0) -> Iterator[Change]:
        return self._select(f"{_SELECT} WHERE number > ? ORDER BY number", (after,))

    def since(self, cursor: str | None, kinds: Collection[str]) -> Update:
        """Return the changes of these kinds after the `cursor` of an earlier update."""
        last, start = self.last(), self._position(cursor)
        changes = self._select(
            f"{_SELECT} AS found WHERE kind IN ({', '.join('?' * len(kinds))}) AND number > ? AND "
            "number <= ? AND NOT EXISTS (SELECT 1 FROM changes WHERE kind = found.kind AND "
            "name = found.name AND number > found.number AND number <= ?) ORDER BY number",
            (*kinds, start or 0, *[last.number if last else 0] * 2),
        )
        return Update(last.cursor if last else "", start is None, changes)

    def _position(self, cursor: str | None) -> int | None:
        """Return the cursor's number, or None if the log up to there is not what it was."""
        if not cursor:
            return None if cursor is None else 0
        number, _, id_ = cursor.partition(":")
        sql = (
            "SELECT number FROM changes WHERE number = ?1 AND id = ?2 "
            "AND NOT EXISTS (SELECT 1 FROM changes WHERE kind = ?3 AND number > ?1)"
        )
        row = self.db.execute(sql, (int(number), id_, ERASURE)).fetchone()
        return int(row[0]) if row else None

    def put(self, actor: str, kind: str, name: str, value: object) -> bool:
        """Set an object, or delete it if `value` is None. Return False if it was so already."""
        return bool(self.commit(actor, lambda: [Edit(kind, name, value)]))

    def commit(self, actor: str, decide: Callable[[], Iterable[Edit]]) -> list[Change]:
        """Make all the edits that `decide` returns, or none, and return those that changed a value.

        What `decide` reads from this log is still true at the commit. It may be called again if
        another machine writes first, so it must change nothing itself.
        """
        changes = self._append_decided(actor, decide)
        if not self.db.in_transaction:
            write_copies(self._home, self.db)
        return changes

    def _append_decided(self, actor: str, decide: Callable[[], Iterable[Edit]]) -> list[Change]:
        with self.locked():
            changes = self._numbered(actor, decide())
            self.insert(changes)
        return changes

    def has(self, change: Change) -> bool:
        """Return whether another log's entry is in this one, at the same place."""
        found = next(self.entries(change.number - 1), None)
        return found is not None and found.id == change.id

    def append(self, last: Change | None, changes: Sequence[Change]) -> bool:
        """Store the entries that follow `last`. Return False if another writer's came first."""
        with self.locked():
            if is_next := self.last() == last:
                self.insert(changes)
        return is_next

    def rewrite(self, changes: Sequence[Change]) -> None:
        """Replace entries in place. Followers read the log again at the next ERASURE entry."""
        columns = ", ".join(f"{name} = :{name}" for name in REWRITTEN)
        with self.locked():
            sql = f"UPDATE changes SET {columns} WHERE number = :number"
            self.db.executemany(sql, map(asdict, changes))

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext() if self.db.in_transaction else self._lock()

    def insert(self, changes: Iterable[Change]) -> None:
        """Store entries that have their numbers already. The caller holds the lock."""
        sql = f"INSERT INTO changes VALUES ({', '.join('?' * len(COLUMNS))})"
        self.db.executemany(sql, map(astuple, changes))

    def _numbered(self, actor: str, edits: Iterable[Edit]) -> list[Change]:
        values = {(edit.kind, edit.name): edit.value for edit in edits}
        last, changes, time_ms = self.last(), list[Change](), now_ms()
        for (kind, name), value in values.items():
            old, new = self.get(kind, name), None if value is None else encode_value(value)
            if new != (old and old.value):
                number = (last.number if last else 0) + len(changes) + 1
                changes.append(Change(number, os.urandom(8).hex(), time_ms, actor, kind, name, new))
        return changes

    def _select(self, sql: str, values: Sequence[Any] | dict[str, Any] = ()) -> Iterator[Change]:
        for row in self.db.execute(sql, values):
            yield Change(*row)


def _valid_name(name: str) -> str:
    if len(name) > MAX_NAME_CHARACTERS:
        raise InputError(f"A name has at most {MAX_NAME_CHARACTERS:,} characters.")
    if "\0" in name or name.encode(errors="replace").decode() != name:
        raise InputError(f"The name {name!r} is not valid text.")
    return name


def _name_range(kind: str, under: str, after: str) -> dict[str, Any]:
    # "0" follows "/", and SQLite sorts a blob after any text.
    low, high = (f"{_valid_name(under)}/", f"{under}0") if under else ("", b"")
    return {"kind": kind, "low": max(low, after and _valid_name(after) + "\x01"), "high": high}
