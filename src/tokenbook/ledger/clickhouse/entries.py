"""The table of entries, which is the source of truth, and the derivation of rows from it.

| kind       | key                  | value                                                  |
| ---------- | -------------------- | ------------------------------------------------------ |
| record     | The request's id     | The record, or once void, its time and response key    |
| reply      | A response id's hash | The id of a request that has a record of that response |
| mark       | A tombstone's hash   | Nothing. The digest is the tombstone's detail          |
| unfinished | Random               | The ids whose rows a replacement has not written yet   |

Records are related if they share a request id or a response id, directly or through others. Entries
are added or voided but never removed, so a family of related entries only grows. Its size is the
version of its rows: the writer that inserts last sees the whole family, so its rows win.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tokenbook.ledger.clickhouse.client import QUERY_SECONDS, ClickHouseClient
from tokenbook.ledger.clickhouse.sql import among, literal
from tokenbook.ledger.retention.tombstones import read_tombstones
from tokenbook.ledger.rows import COLUMN_NAMES, FREE_TEXT, encode, records_of, to_columns
from tokenbook.ledger.upgrade import decode_record, may_need_upgrade
from tokenbook.model.call import Call
from tokenbook.model.merge import Pricer, Row, merge

EntryKind = Literal["record", "reply", "mark", "unfinished"]
ResponseIds = Collection[str | None]
# The digest of the void entry that closes a request, after which none of its records count.
_CLOSED = 0
SELECT_CLOSED = f"SELECT key FROM entries WHERE kind = 'record' AND digest = {_CLOSED} AND is_void"
_VOID = msgspec.json.Decoder(tuple[int, str | None])
_ROW_COLUMNS = (*COLUMN_NAMES, "records", "version", "is_deleted")
_KEYS_AT_ONCE, _DERIVED_AT_ONCE = 20_000, 50_000


class StoredEntry(NamedTuple):
    """One row of the table `entries`."""

    kind: EntryKind
    key: str
    digest: int
    is_void: int
    value: str


def _digest(text: bytes) -> int:
    return xxh3_64_intdigest(text) - 2**63


def _response_key(response_id: str) -> str:
    # A hash collision is harmless: it only puts two rows in the same merge.
    return xxh3_64_hexdigest(response_id.encode(errors="surrogatepass"))


def _time_and_key(record: Call) -> tuple[int, str | None]:
    """Return what must still be known about a record after it is voided."""
    return record.time_ms, _response_key(record.response_id) if record.response_id else None


def entries_of(record: Call) -> Iterator[StoredEntry]:
    text = encode(record)
    yield StoredEntry("record", record.id, _digest(text), 0, text.decode())
    if record.response_id:
        response_key = _response_key(record.response_id)
        yield StoredEntry("reply", response_key, _digest(record.id.encode()), 0, record.id)
    for hashed, detail in read_tombstones(record) if record.marks else ():
        yield StoredEntry("mark", f"{hashed:x}", detail, 0, "")


def closing_entry(record: Call, has_siblings: bool) -> StoredEntry:
    """Close a request for good. Rows that share its response id need a stub of it to stay apart."""
    stub = ""
    if has_siblings:
        blank: dict[str, Any] = dict.fromkeys((*FREE_TEXT, "user", "prefixes", "marks"))
        blank |= {"tags": {}, "raw_usage_json": None, "endpoint": record.endpoint and "/"}
        stub = encode(msgspec.structs.replace(record, **blank)).decode()
    return StoredEntry("record", record.id, _CLOSED, 1, stub)


def read_entries(
    client: ClickHouseClient, keys: dict[EntryKind, Collection[str]]
) -> Iterator[StoredEntry]:
    """Yield entries by key. Until ClickHouse merges its parts, one may appear more than once."""
    for start in range(0, max(map(len, keys.values())), _KEYS_AT_ONCE):
        batches = {kind: [*own][start : start + _KEYS_AT_ONCE] for kind, own in keys.items()}
        wanted = (f"kind = '{kind}' AND key {among(own)}" for kind, own in batches.items() if own)
        sql = f"SELECT {', '.join(StoredEntry._fields)} FROM entries WHERE {' OR '.join(wanted)}"
        yield from map(StoredEntry._make, client.fetch(sql))


def insert_entries(client: ClickHouseClient, entries: Iterable[StoredEntry]) -> None:
    client.insert("entries", StoredEntry._fields, list(entries))


def has_any_record(row: Row, ids: Collection[str]) -> bool:
    return any(record.id in ids for record in records_of([row]))


class RelatedEntries:
    """A snapshot of all the entries that are related to some requests and responses."""

    def __init__(
        self, client: ClickHouseClient, ids: Iterable[str], response_ids: ResponseIds = ()
    ):
        # By request, then by digest.
        self._entries: dict[str, dict[int, StoredEntry]] = {}
        self._records: dict[str, list[Call]] = {}
        # For each request, every time at which a row for it may have been written.
        self.times: dict[str, set[int]] = {}
        # The requests of each response key, and the reverse.
        self._requests: dict[str, set[str]] = {}
        self._responses: dict[str, set[str]] = {}
        new_ids, new_responses = set(ids), {_response_key(each) for each in response_ids if each}
        asked_ids, asked_responses = set(new_ids), set(new_responses)
        while new_ids or new_responses:
            self._add_entries(read_entries(client, {"record": new_ids, "reply": new_responses}))
            new_ids = self._responses.keys() - asked_ids
            new_responses = self._requests.keys() - asked_responses
            asked_ids |= new_ids
            asked_responses |= new_responses

    def _add_entries(self, entries: Iterable[StoredEntry]) -> None:
        by_request: dict[str, dict[int, StoredEntry]] = {}
        for entry in entries:
            if entry.kind == "reply":
                self._link(entry.value, entry.key)
            elif entry.is_void or entry.digest not in by_request.get(entry.key, ()):
                by_request.setdefault(entry.key, {})[entry.digest] = entry
        self._entries |= by_request
        for request, own in by_request.items():
            records, times = [], set()
            for entry in own.values():
                if not entry.is_void:
                    records.append(record := decode_record(entry.value))
                    time_ms, response_key = _time_and_key(record)
                elif entry.digest != _CLOSED:
                    time_ms, response_key = _VOID.decode(entry.value)
                else:
                    continue
                times.add(time_ms)
                if response_key:
                    self._link(request, response_key)
            self._records[request], self.times[request] = records, times

    def _link(self, request: str, response_key: str) -> None:
        self._requests.setdefault(response_key, set()).add(request)
        self._responses.setdefault(request, set()).add(response_key)

    def rows(self, price: Pricer) -> list[Row]:
        records: list[Call] = []
        closed = {key: own[_CLOSED].value for key, own in self._entries.items() if _CLOSED in own}
        for request, own in self._records.items():
            if request not in closed:
                records += own
            elif closed[request]:
                records.append(decode_record(closed[request]))
        rows = merge(records, price)
        return [row for row in rows if not has_any_record(row, closed)] if closed else rows

    def missing(self, records: Iterable[Call]) -> list[Call]:
        return [record for record in records if record not in self._records.get(record.id, ())]

    def versions(self) -> dict[str, int]:
        """Return each request's family size. A void entry counts twice, as it was once live."""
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
            for response_key in self._responses.get(waiting.pop(), ()):
                if response_key not in seen:
                    seen.add(response_key)
                    waiting += self._requests[response_key] - family
                    family |= self._requests[response_key]
        return family

    def voided(self, request: str, kept: Collection[Call]) -> Iterator[StoredEntry]:
        """Yield the entries that void a request's records, except for those in `kept`."""
        live = (entry for entry in self._entries.get(request, {}).values() if not entry.is_void)
        for entry, record in zip(live, self._records.get(request, ()), strict=True):
            if record not in kept:
                yield entry._replace(is_void=1, value=encode(_time_and_key(record)).decode())


def insert_records(client: ClickHouseClient, records: Iterable[Call]) -> None:
    insert_entries(client, (entry for record in records for entry in entries_of(record)))


def derive_rows(
    client: ClickHouseClient, price: Pricer, ids: Collection[str], response_ids: ResponseIds = ()
) -> None:
    """Write the rows of these requests and all related ones. It is safe to repeat at any time."""
    while True:
        related = RelatedEntries(client, ids, response_ids)
        rows = related.rows(price)
        # If the merge repriced a record, store it, or a later merge would use later rates.
        if not (priced_again := related.missing(records_of(rows))):
            break
        insert_records(client, priced_again)
    versions = related.versions()
    live = {(row.call.time_ms, row.call.id) for row in rows}
    written = []
    for row in rows:
        records = encode(row.records).decode() if len(row.records) > 1 else ""
        written.append([*to_columns(row), records, versions[row.call.id], 0])
    for request, times in related.times.items():
        deleted = (time_ms for time_ms in times if (time_ms, request) not in live)
        written += [_deleted_row(time_ms, request, versions[request]) for time_ms in deleted]
    client.insert("call_rows", _ROW_COLUMNS, written)


def upgrade_rows(client: ClickHouseClient, price: Pricer) -> None:
    """Derive again the rows whose format 1 records gain a field when they are decoded.

    The entries stay as they are. A row keeps its version, and replaces the old one by being later.
    """
    sql = "SELECT DISTINCT key FROM entries WHERE kind = 'record' AND NOT is_void AND "
    derive_selected(client, price, sql + may_need_upgrade("key", "value"), "key", QUERY_SECONDS)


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
