"""Derives rows from the entries, so that writers need no lock.

Records are related if they share a request id, a response id or a link, directly or through others.
Entries are never removed, so a family of related entries only grows. Its size is the version of its
rows: the writer that inserts last sees the whole family, so its rows win. A family does fall apart
when its response id becomes crowded, and each part then gets a version above any size.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from tokenbook.ledger.clickhouse.client import QUERY_SECONDS, ClickHouseClient
from tokenbook.ledger.clickhouse.entries import (
    CLOSED,
    VOID,
    ResponseIds,
    StoredEntry,
    connection_entries,
    entries_of,
    has_any_record,
    insert_entries,
    link_entry,
    read_entries,
    response_key,
    time_and_key,
)
from tokenbook.ledger.clickhouse.sql import ClickHouseBuilder, among, literal
from tokenbook.ledger.links import Link, LinkSearch, links_of, minute_keys
from tokenbook.ledger.rows import COLUMN_NAMES, MERGED, columns_of, encode, records_of, to_columns
from tokenbook.ledger.upgrade import decode_record, may_need_upgrade
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row, merge
from tokenbook.model.response_ids import CROWDED_ABOVE

_ROW_COLUMNS = (*COLUMN_NAMES, "records", "version", "is_deleted", "stamp")
_DERIVED_AT_ONCE = 50_000
_CROWDED_VERSION = 2**32
# Starts the key of records that a link has related, which is never crowded.
_CONNECTED = "="
# A response id stays crowded, so each client finds that out only once.
_crowded_keys: WeakKeyDictionary[ClickHouseClient, set[str]] = WeakKeyDictionary()


def is_crowded(client: ClickHouseClient, response_id: str) -> bool:
    """Whether this client has found the id to be crowded."""
    return response_key(response_id) in _crowded_keys.get(client, ())


def _link_search(client: ClickHouseClient, known: Mapping[str, list[str]]) -> LinkSearch:
    """`known` has the ids of the keys that have been read already."""

    def read(keys: Collection[str]) -> Iterator[Link]:
        yield from ((key, each) for key in keys for each in known.get(key, ()))
        unknown = [key for key in keys if key not in known]
        yield from ((entry.key, entry.value) for entry in read_entries(client, {"reply": unknown}))

    return LinkSearch(read, lambda sql, _: client.fetch(sql), lambda: ClickHouseBuilder(UTC))


class RelatedEntries:
    """A snapshot of all the entries that are related to some requests and responses."""

    def __init__(
        self,
        client: ClickHouseClient,
        ids: Iterable[str],
        unstored: Collection[Call] = (),
        response_ids: ResponseIds = (),
        expected: Collection[Call] = (),
    ):
        """Start from stored requests, records that may not be stored yet, and responses.

        `expected` has records that will probably be found, which saves a query for their links.
        """
        self._client, self._crowded = client, _crowded_keys.setdefault(client, set())
        # By request, then by digest.
        self._entries: dict[str, dict[int, StoredEntry]] = {}
        self._records: dict[str, list[Call]] = {}
        # For each request, every time at which a row for it may have been written.
        self.times: dict[str, set[int]] = {}
        # The requests of each response key, and the reverse.
        self._requests: dict[str, set[str]] = {}
        self._responses: dict[str, set[str]] = {}
        links: dict[str, list[str]] = {key: [] for key in minute_keys([*unstored, *expected])}
        self._search, self.crowded = _link_search(client, links), set[str]()
        wanted = [*response_ids, *(record.response_id for record in unstored)]
        new_ids = {*ids, *(record.id for record in unstored)}
        new_keys = {response_key(each) for each in wanted if each}
        asked_ids, asked_keys, unfollowed = set(new_ids), set(new_keys), list(unstored)
        link_keys = set(links)
        while new_ids or new_keys:
            keys = (new_keys - self._crowded) | link_keys
            self._add_entries(read_entries(client, {"record": new_ids, "reply": keys}), links)
            link_keys = set()
            linked = self._set_aside_crowded(new_keys)
            unfollowed += [record for each in new_ids for record in self._records.get(each, ())]
            new_keys = self._requests.keys() - asked_keys
            if not new_keys:  # Links depend on which ids are crowded, and that is now known.
                linked |= self._follow_links(unfollowed)
                unfollowed = []
            new_ids = (linked | self._responses.keys()) - asked_ids
            asked_ids |= new_ids
            asked_keys |= new_keys

    def _follow_links(self, records: list[Call]) -> set[str]:
        if self._crowded:
            ids = filter(None, {record.response_id for record in records})
            self.crowded.update(each for each in ids if response_key(each) in self._crowded)
        return self._search.related_ids(records, self.crowded)

    def _set_aside_crowded(self, keys: Iterable[str]) -> set[str]:
        """Stop following keys that are crowded. Return the requests of those that only just are."""
        affected: set[str] = set()
        for key in keys:
            requests = self._requests.get(key, set())
            if len(requests) <= CROWDED_ABOVE or key in self._crowded or key[0] == _CONNECTED:
                continue
            ((creators,),) = self._client.fetch(
                "SELECT uniqExact(key) FROM entries WHERE kind = 'record' AND "
                f"key {among(sorted(requests)[: 20 * CROWDED_ABOVE])} AND "
                """position(value, '"creates":false') = 0"""
            )
            if creators > CROWDED_ABOVE:
                self._crowded.add(key)
                if len(requests) < 4 * CROWDED_ABOVE:
                    affected |= requests
                for request in requests - self._entries.keys():
                    del self._responses[request]
        return affected

    def _add_entries(self, entries: Iterable[StoredEntry], links: dict[str, list[str]]) -> None:
        by_request: dict[str, dict[int, StoredEntry]] = {}
        for entry in entries:
            if entry.kind == "reply" and entry.key in links:
                links[entry.key].append(entry.value)
            elif entry.kind == "reply":
                self._link(entry.value, entry.key)
            elif entry.is_void or entry.digest not in by_request.get(entry.key, ()):
                by_request.setdefault(entry.key, {})[entry.digest] = entry
        self._entries |= by_request
        for request, own in by_request.items():
            records, times = [], set()
            for entry in own.values():
                if not entry.is_void:
                    records.append(record := decode_record(entry.value))
                    time_ms, key = time_and_key(record)
                elif entry.digest != CLOSED:
                    time_ms, key = VOID.decode(entry.value)
                else:
                    continue
                times.add(time_ms)
                if key:
                    self._link(request, key)
            self._records[request], self.times[request] = records, times

    def _link(self, request: str, key: str) -> None:
        self._requests.setdefault(key, set()).add(request)
        self._responses.setdefault(request, set()).add(key)

    def rows(self, price: Pricer) -> list[Row]:
        records: list[Call] = []
        closed = {key: own[CLOSED].value for key, own in self._entries.items() if CLOSED in own}
        for request, own in self._records.items():
            if request not in closed:
                records += own
            elif closed[request]:
                records.append(decode_record(closed[request]))
        rows = merge(records, price, self.crowded)
        return [row for row in rows if not has_any_record(row, closed)] if closed else rows

    def entries_to_store(self, records: Iterable[Call]) -> Iterator[StoredEntry]:
        """Yield entries for those of the records that are not stored, or have been voided."""
        for record in records:
            own = self._entries.get(record.id, {})
            if record not in self._records.get(record.id, ()) and CLOSED not in own:
                yield from entries_of(record, sum(entry.is_void for entry in own.values()))

    def missing_entries(self) -> set[StoredEntry]:
        """Return what must be stored so that every later reader finds the same family."""
        needed: set[StoredEntry] = set()
        for key, ids in self._search.connections().items():
            for request in ids - self._requests.get(_CONNECTED + key, set()):
                for record in self._records.get(request, ())[:1]:
                    needed.update(connection_entries(_CONNECTED + key, record))
        return needed

    def links_of_crowded(self) -> set[Link]:
        """Return the links that records need only because their response id is crowded."""
        records = (
            r for own in self._records.values() for r in own if r.response_id in self.crowded
        )
        return {link for r in records for link in {*links_of(r, self.crowded)} - {*links_of(r, ())}}

    def is_overtaken(self) -> bool:
        """Whether a copy has been stored meanwhile, whose writer could not see these rows yet."""
        records = [record for own in self._records.values() for record in own]
        copies = _link_search(self._client, {}).seekers_of(records)
        return not copies <= self._entries.keys()

    def versions(self) -> dict[str, int]:
        """Return each request's family size. A void entry counts twice, as it was once live."""
        versions: dict[str, int] = {}
        for first in self._entries:
            if first not in versions:
                family = self._family(first)
                entries = [e for request in family for e in self._entries.get(request, {}).values()]
                version = sum(1 + entry.is_void for entry in entries)
                if self._crowded and any(
                    self._crowded & self._responses.get(r, set()) for r in family
                ):
                    version += _CROWDED_VERSION
                versions |= dict.fromkeys(family, version)
        return versions

    def _family(self, first: str) -> set[str]:
        family, waiting, seen = {first}, [first], set[str]()
        while waiting:
            for key in self._responses.get(waiting.pop(), ()):
                if key not in seen and key not in self._crowded:
                    seen.add(key)
                    waiting += self._requests[key] - family
                    family |= self._requests[key]
        return family

    def voided(self, request: str, kept: Collection[Call]) -> Iterator[StoredEntry]:
        """Yield the entries that void a request's records, except for those in `kept`."""
        live = (entry for entry in self._entries.get(request, {}).values() if not entry.is_void)
        for entry, record in zip(live, self._records.get(request, ()), strict=True):
            if record not in kept:
                yield entry._replace(is_void=1, value=encode(time_and_key(record)).decode())


def derive_rows(
    client: ClickHouseClient,
    price: Pricer,
    ids: Collection[str],
    response_ids: ResponseIds = (),
    inserted: Collection[Call] = (),
) -> None:
    """Write the rows of these requests and all related ones. It is safe to repeat at any time.

    `inserted` has the records that were just stored, which may be those of an undone import.
    """
    stored_links: set[Link] = set()
    stored_prices: set[bytes] = set()
    while True:
        related = RelatedEntries(client, ids, (), response_ids, inserted)
        rows, links = related.rows(price), related.links_of_crowded() - stored_links
        stored_links |= links
        needed = [*related.missing_entries(), *(link_entry(*link) for link in links)]
        needed += related.entries_to_store(inserted)
        inserted = ()
        if needed:
            insert_entries(client, needed)
        # If the merge repriced a record, store it, or a later merge would use later rates.
        elif priced := list(_new_prices(related, rows, stored_prices)):
            insert_entries(client, priced)
        else:
            _write_rows(client, related, rows)
            if not related.is_overtaken():
                return


def _new_prices(
    related: RelatedEntries, rows: list[Row], seen: set[bytes]
) -> Iterator[StoredEntry]:
    """Yield entries for the records that the merge has repriced, but only once for each result.

    A log's record whose billing is overruled is repriced by every merge, as its first claim stays.
    """
    for record in records_of(rows):
        if entries := [*related.entries_to_store([record])]:
            result = encode(replace(record, repriced=0))
            yield from () if result in seen else entries
            seen.add(result)


def _write_rows(client: ClickHouseClient, related: RelatedEntries, rows: list[Row]) -> None:
    versions, stamp = related.versions(), secrets.randbits(64)
    live = {(row.call.time_ms, row.call.id) for row in rows}
    written = []
    for row, *columns in zip(rows, *columns_of(rows), strict=True):
        records = encode(row.records).decode() if len(row.records) > 1 else ""
        written.append([*columns, records, versions[row.call.id], 0, stamp])
    for request, times in related.times.items():
        deleted = (time_ms for time_ms in times if (time_ms, request) not in live)
        written += [[*_deleted_row(ms, request, versions[request]), stamp] for ms in deleted]
    client.insert("call_rows", _ROW_COLUMNS, written)


def upgrade_rows(client: ClickHouseClient, price: Pricer) -> None:
    """Derive again the rows that this release merges or decodes differently.

    The entries stay as they are. A row keeps its version, and replaces the old one by being later.
    """
    sql = "SELECT DISTINCT key FROM entries WHERE kind = 'record' AND NOT is_void AND "
    derive_selected(client, price, sql + may_need_upgrade("key", "value"), "key", QUERY_SECONDS)
    # Earlier releases merged requests that had the same response id and counts.
    ids = "arrayJoin(arrayMap(each -> JSONExtractString(each, 'id'), JSONExtractArrayRaw(records)))"
    merged = f"SELECT {ids} AS request FROM call_rows FINAL WHERE lineage = {MERGED}"
    sql = f"SELECT request FROM ({merged}) WHERE 1"
    derive_selected(client, price, sql, "request", QUERY_SECONDS)


def derive_selected(
    client: ClickHouseClient, price: Pricer, sql: str, column: str, seconds: float
) -> None:
    """Derive, page by page, the rows of the requests whose ids `sql` selects in `column`."""
    last, page = "", f"ORDER BY {column} LIMIT {_DERIVED_AT_ONCE}"
    while rows := client.fetch(f"{sql} AND {column} > {literal(last)} {page}", seconds):
        derive_rows(client, price, [request for (request,) in rows])
        (last,) = rows[-1]


def _deleted_row(time_ms: int, request: str, version: int) -> list[Any]:
    blank: dict[str, Any] = dict.fromkeys(("source", "provider", "account", "api", "endpoint"), "")
    call = Call(id=request, time_ms=time_ms, recorded_ms=time_ms, **blank)
    return [*to_columns(Row(call)), "", version, 1]
