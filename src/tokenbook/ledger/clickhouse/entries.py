"""The table of entries, from which every row is derived.

| kind       | key                  | value                                                  |
| ---------- | -------------------- | ------------------------------------------------------ |
| record     | The request's id     | The record. Once void, its time and reply key, in JSON |
| reply      | A reply id's hash    | The id of a request that has a record of that reply    |
| mark       | A pruned call's hash | Nothing: the digest is the mark's detail               |
| unfinished | Random               | The ids whose rows a replacement has yet to write      |

Records are related if they share a request or a reply, directly or through others. Entries are
added or made void and never taken away, so the size of a family of related ones only grows. That
is the version of its rows: whoever inserts last reads all of it, and so outranks everyone else.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.sql import among
from tokenbook.ledger.retention.erasure import FREE_TEXT
from tokenbook.ledger.retention.tombstones import Tombstone, read_tombstones
from tokenbook.ledger.rows import encode, records_of
from tokenbook.ledger.upgrade import decode_record
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row, merge

Kind = Literal["record", "reply", "mark", "unfinished"]
# The digest of a void entry which says that no record of its request counts any more.
_CLOSED = 0
_VOID = msgspec.json.Decoder(tuple[int, str | None])
_KEYS_AT_ONCE = 20_000


class StoredEntry(NamedTuple):
    kind: Kind
    key: str
    digest: int
    is_void: int
    value: str


def _digest(text: bytes) -> int:
    return xxh3_64_intdigest(text) - 2**63


def _reply_key(reply_id: str) -> str:
    # Two replies with one hash are only merged side by side, to no effect.
    return xxh3_64_hexdigest(reply_id.encode(errors="surrogatepass"))


def _traces(record: Call) -> tuple[int, str | None]:
    """What must be known of a record even when it is void."""
    return record.time_ms, _reply_key(record.response_id) if record.response_id else None


def entries_of(record: Call) -> Iterator[StoredEntry]:
    text = encode(record)
    yield StoredEntry("record", record.id, _digest(text), 0, text.decode())
    if record.response_id:
        reply_key = _reply_key(record.response_id)
        yield StoredEntry("reply", reply_key, _digest(record.id.encode()), 0, record.id)
    if record.marks:
        yield from (
            StoredEntry("mark", f"{hashed:x}", detail, 0, "")
            for hashed, detail in read_tombstones(record)
        )


def closing_entry(record: Call, has_siblings: bool) -> StoredEntry:
    """Ends a request for good. Other rows of its reply keep apart only while its outline stays."""
    outline = ""
    if has_siblings:
        blank: dict[str, Any] = dict.fromkeys((*FREE_TEXT, "user", "prefixes", "marks"))
        blank |= {"tags": {}, "raw_usage_json": None, "endpoint": record.endpoint and "/"}
        outline = encode(msgspec.structs.replace(record, **blank)).decode()
    return StoredEntry("record", record.id, _CLOSED, 1, outline)


def closed_among(requests: str) -> str:
    """A SELECT of those, of another SELECT's, that have been ended for good."""
    return (
        f"SELECT key FROM entries WHERE kind = 'record' AND key IN ({requests}) "
        f"AND digest = {_CLOSED} AND is_void"
    )


def read_entries(
    server: ClickHouseClient, keys: dict[Kind, Collection[str]]
) -> Iterator[StoredEntry]:
    """One may come twice, or both live and void, until ClickHouse has merged its parts."""
    for start in range(0, max(map(len, keys.values())), _KEYS_AT_ONCE):
        pieces = {kind: [*own][start : start + _KEYS_AT_ONCE] for kind, own in keys.items()}
        wanted = (f"kind = '{kind}' AND key {among(own)}" for kind, own in pieces.items() if own)
        sql = f"SELECT {', '.join(StoredEntry._fields)} FROM entries WHERE {' OR '.join(wanted)}"
        yield from map(StoredEntry._make, server.fetch(sql))


def stored_tombstones(server: ClickHouseClient, hashes: Collection[int]) -> set[Tombstone]:
    found = read_entries(server, {"mark": [f"{hashed:x}" for hashed in hashes]})
    return {(int(entry.key, 16), entry.digest) for entry in found}


def insert_entries(server: ClickHouseClient, entries: Iterable[StoredEntry]) -> None:
    server.insert("entries", StoredEntry._fields, list(entries))


class RelatedEntries:
    """All the entries that are related to some requests and replies, as they were just now."""

    def __init__(
        self, server: ClickHouseClient, ids: Iterable[str], replies: Iterable[str | None] = ()
    ):
        # By request, then by digest.
        self._entries: dict[str, dict[int, StoredEntry]] = {}
        self._records: dict[str, list[Call]] = {}
        # By request, every time at which a row of it may have been written.
        self.times: dict[str, set[int]] = {}
        # The requests of each reply key, and the reverse.
        self._requests: dict[str, set[str]] = {}
        self._replies: dict[str, set[str]] = {}
        new_ids, new_replies = set(ids), {_reply_key(reply) for reply in replies if reply}
        asked_ids, asked_replies = set(new_ids), set(new_replies)
        while new_ids or new_replies:
            self._take(read_entries(server, {"record": new_ids, "reply": new_replies}))
            new_ids = self._replies.keys() - asked_ids
            new_replies = self._requests.keys() - asked_replies
            asked_ids |= new_ids
            asked_replies |= new_replies

    def _take(self, entries: Iterable[StoredEntry]) -> None:
        found: dict[str, dict[int, StoredEntry]] = {}
        for entry in entries:
            if entry.kind == "reply":
                self._link(entry.value, entry.key)
            elif entry.is_void or entry.digest not in found.get(entry.key, ()):
                found.setdefault(entry.key, {})[entry.digest] = entry
        self._entries |= found
        for request, own in found.items():
            records, times = [], set()
            for entry in own.values():
                if not entry.is_void:
                    records.append(record := decode_record(entry.value))
                    time_ms, reply_key = _traces(record)
                elif entry.digest != _CLOSED:
                    time_ms, reply_key = _VOID.decode(entry.value)
                else:
                    continue
                times.add(time_ms)
                if reply_key:
                    self._link(request, reply_key)
            self._records[request], self.times[request] = records, times

    def _link(self, request: str, reply_key: str) -> None:
        self._requests.setdefault(reply_key, set()).add(request)
        self._replies.setdefault(request, set()).add(reply_key)

    def rows(self, price: Pricer) -> list[Row]:
        records: list[Call] = []
        closed = {key: own[_CLOSED].value for key, own in self._entries.items() if _CLOSED in own}
        for request, own in self._records.items():
            if request not in closed:
                records += own
            elif closed[request]:
                records.append(decode_record(closed[request]))
        rows = merge(records, price)
        if not closed:
            return rows
        return [row for row in rows if not any(each.id in closed for each in records_of([row]))]

    def lacking(self, records: Iterable[Call]) -> list[Call]:
        return [record for record in records if record not in self._records.get(record.id, ())]

    def versions(self) -> dict[str, int]:
        """By request, the size of its family. A void entry has been two."""
        versions: dict[str, int] = {}
        for first in self._entries:
            if first not in versions:
                family = self._family(first)
                entries = [e for request in family for e in self._entries.get(request, {}).values()]
                versions |= dict.fromkeys(family, sum(1 + entry.is_void for entry in entries))
        return versions

    def _family(self, first: str) -> set[str]:
        family, waiting, seen = {first}, [first], set[str]()
        while waiting:
            for reply_key in self._replies.get(waiting.pop(), ()):
                if reply_key not in seen:
                    seen.add(reply_key)
                    waiting += self._requests[reply_key] - family
                    family |= self._requests[reply_key]
        return family

    def voided(self, request: str, kept: Collection[Call]) -> Iterator[StoredEntry]:
        """What takes a request's records away, but for those kept."""
        live = (entry for entry in self._entries.get(request, {}).values() if not entry.is_void)
        for entry, record in zip(live, self._records.get(request, ()), strict=True):
            if record not in kept:
                yield entry._replace(is_void=1, value=encode(_traces(record)).decode())
