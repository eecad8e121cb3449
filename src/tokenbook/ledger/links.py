"""Finds the stored records that may be of the same call as some others, with no response id.

Records are found by keys. A record *seeks* the keys of the records that it may belong with, and
*offers* its own. Two records are related if one seeks a key that the other offers. A store keeps
*links*, each of which is a key and a record's id:

| Key         | Is sought by                  | Is offered by                          |
| ----------- | ----------------------------- | -------------------------------------- |
| `call`      | A call to a tokenbook proxy   | That proxy's record                    |
| `evidence`  | A copy, for each step of time | A more direct record of that size      |
| `span`      | A span, for its parent        | The parent                             |
| `counts`    | A span with no response id    | A span of that minute with its counts  |
| `same`      | Records that are to be merged | The same records                       |

An ordinary call stores no link. What it offers is found from its row, and a batch of such calls
costs one lookup, for `minute` links, which say what is being sought in each step. A step is a
minute, except for an agent's log, whose original may be a quarter hour older.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from xxhash import xxh3_64_hexdigest

from tokenbook.ledger.sql import SqlBuilder
from tokenbook.model import evidence
from tokenbook.model.call import Call
from tokenbook.model.evidence import ANY_SIZE, GRID_START_MS, Witness, minute_of
from tokenbook.model.matching import counts_key, response_key, span_key
from tokenbook.model.periods import MINUTE_MS

# A key, which starts with the side that the record is on, and the record's id.
Link = tuple[str, str]
SEEKS, OFFERS, MINUTE = "<", ">", "@"
_CALL = "call"
# A row's `Witness`. Only the proxy and the tracker make rows of any other source.
_WITNESS = f"""CASE
    WHEN creates = 0 THEN {Witness.FETCH:d}
    WHEN source = 'otel' THEN {Witness.SPAN:d}
    WHEN retold = 1 AND instr(ifnull(client, ''), '{evidence.GATEWAY_CLIENT}') = 1
        THEN {Witness.GATEWAY_LOG:d}
    WHEN retold = 1 AND client = '{evidence.MINUTE_LOG_CLIENT}' THEN {Witness.MINUTE_LOG:d}
    WHEN retold = 1 AND instr(ifnull(client, ''), '{evidence.APP_CLIENT}') = 1
        THEN {Witness.APP_LOG:d}
    WHEN source = 'import' AND retold = 1 THEN {Witness.LOG:d}
    WHEN source = 'record' THEN {Witness.RECORDED_RESPONSE:d}
    WHEN source = 'import' AND endpoint = '' THEN {Witness.IMPORTED_RESPONSE:d}
    WHEN source = 'import' THEN {Witness.EXCHANGE:d}
    ELSE 0 END"""
_SIZE = "coalesce(nullif(output_tokens, 0), input_tokens, 0)"
_RANGES_AT_ONCE = 50
_LOG, _LOG_STEP_MINUTES = int(Witness.LOG), 16

ReadLinks = Callable[[Collection[str]], Iterable[Link]]
Fetch = Callable[[str, SqlBuilder], Iterable[tuple[Any, ...]]]


def _step_minutes(witness: int) -> int:
    return _LOG_STEP_MINUTES if witness == _LOG else 1


def _step_start(minute: int, witness: int) -> int:
    return minute - minute % _step_minutes(witness)


def _same_keys(record: Call, crowded: Collection[str]) -> list[str]:
    keys = {span_key(record), response_key(record) if record.response_id in crowded else None}
    keys.discard(None)
    return [f"same {xxh3_64_hexdigest(ascii(key).encode())}" for key in keys]


def links_of(record: Call, crowded: Collection[str]) -> Iterator[Link]:
    """Yield the links that must be stored with a record."""
    if record.proxy_call_id:
        yield f"{SEEKS}{_CALL} {record.proxy_call_id}", record.id
        yield f"{MINUTE}{minute_of(evidence.live_call_time(record.proxy_call_id))}", _CALL
    if record.span_id:
        yield f"{OFFERS}span {record.span_id}", record.id
        if counts := counts_key(record):
            key = f"counts {' '.join(map(str, counts))}"
            yield OFFERS + key, record.id
            if not record.response_id:
                yield SEEKS + key, record.id
    if record.parent_span_id:
        yield f"{SEEKS}span {record.parent_span_id}", record.id
    if record.span_id or record.response_id in crowded:
        for key in _same_keys(record, crowded):
            yield from ((side + key, record.id) for side in (SEEKS, OFFERS))
    if evidence.may_be_copy(record, crowded):
        earliest, latest = map(minute_of, evidence.bounded_start_times(record))
        witness, size = int(evidence.witness_of(record)), evidence.size_sought(record)
        for minute in range(_step_start(earliest, witness), latest + 1, _step_minutes(witness)):
            yield f"{SEEKS}evidence {minute} {witness} {size}", record.id
            yield f"{MINUTE}{minute}", str(witness)


def stored_links(records: Iterable[Call], crowded: Collection[str]) -> set[Link]:
    """Return the links of all the records. Most have none, which is quicker to see than to ask."""
    return {
        link
        for each in records
        if each.proxy_call_id
        or each.span_id
        or each.parent_span_id
        or each.response_id in crowded
        or evidence.may_be_copy(each, crowded)
        for link in links_of(each, crowded)
    }


def _other_side(key: str) -> str:
    return (OFFERS if key[0] == SEEKS else SEEKS) + key[1:]


def _placed_later(records: Iterable[Call]) -> list[tuple[int, Call]]:
    """A time with no seconds may also stand for one in the next minute of the grid."""
    rounded = (record for record in records if not record.time_ms % MINUTE_MS)
    return [(minute_of(evidence.last_start_ms(record)), record) for record in rounded]


def _minutes(records: Collection[Call]) -> set[int]:
    minutes = {*map(minute_of, {each.time_ms for each in records}), *dict(_placed_later(records))}
    return minutes | {_step_start(minute, _LOG) for minute in minutes}


def minute_keys(records: Collection[Call]) -> set[str]:
    """Return the keys that a search from these records reads first."""
    return {f"{MINUTE}{minute}" for minute in _minutes(records)}


class LinkSearch:
    """Follows links from some records to others. It asks the store about each key only once."""

    def __init__(self, read: ReadLinks, fetch: Fetch, new_builder: Callable[[], SqlBuilder]):
        self._read, self._fetch, self._new_builder = read, fetch, new_builder
        self._sought_in: dict[int, list[str]] = {}
        self._asked: set[str] = set()
        # Every link that has been met, whether it is stored or not.
        self._links: set[Link] = set()

    def related_ids(self, records: Collection[Call], crowded: Collection[str]) -> set[str]:
        """Return the ids of the records that these are directly related to."""
        own = {link for link in stored_links(records, crowded) if link[0][0] != MINUTE}
        own.update(self._offers(records))
        if not (keys := {_other_side(key) for key, _ in own} - self._asked):
            self._links |= own
            return set()
        self._asked |= keys
        found = {*self._read(keys), *self._offered_by_rows([k for k in keys if k[0] == OFFERS])}
        self._links |= own | found
        return {record_id for _, record_id in found}

    def seekers_of(self, records: Collection[Call]) -> set[str]:
        """Return the ids of the records that seek what these offer without a stored link."""
        keys = {_other_side(key) for key, _ in self._offers(records)}
        return {record_id for _, record_id in self._read(keys)} if keys else set()

    def connections(self) -> dict[str, set[str]]:
        """Return the ids of the records that each key relates to one another."""
        sides: dict[str, set[str]] = {}
        for key, record_id in self._links:
            sides.setdefault(key, set()).add(record_id)
        sought = (key for key in sides if key[0] == SEEKS and _other_side(key) in sides)
        both = {key[1:]: sides[key] | sides[_other_side(key)] for key in sought}
        return {key: ids for key, ids in both.items() if len(ids) > 1}

    def _offers(self, records: Collection[Call]) -> Iterator[Link]:
        """Yield what the records offer that some record may be seeking."""
        placed, minutes = _placed_later(records), _minutes(records)
        if new := minutes - self._sought_in.keys():
            self._sought_in |= {minute: [] for minute in new}
            for key, sought in self._read([f"{MINUTE}{minute}" for minute in new]):
                self._sought_in[int(key[1:])].append(sought)
        if any(map(self._sought_in.get, minutes)):
            placed += [(minute_of(record.time_ms), record) for record in records]
        for minute, record in placed:
            by_logs = {str(_LOG)}.intersection(self._sought_in[_step_start(minute, _LOG)])
            for sought in by_logs.union(self._sought_in[minute]):
                if sought == _CALL:
                    if record.source == "proxy":
                        yield f"{OFFERS}{_CALL} {record.id}", record.id
                elif evidence.witness_of(record) < int(sought) and evidence.has_evidence(record):
                    step = _step_start(minute, int(sought))
                    for size in (evidence.size_of(record), ANY_SIZE):
                        yield f"{OFFERS}evidence {step} {sought} {size}", record.id

    def _offered_by_rows(self, keys: list[str]) -> Iterator[Link]:
        """Find the records that offer these keys without storing them."""
        wanted: dict[int, dict[int, set[int]]] = {}
        for key in keys:
            kind, _, value = key[1:].partition(" ")
            if kind == _CALL:
                yield key, value
            elif kind == "evidence":
                minute, witness, size = map(int, value.split())
                wanted.setdefault(witness, {}).setdefault(minute, set()).add(size)
        for witness, by_step in wanted.items():
            within = range(_step_minutes(witness))
            sizes = {step + more: own for step, own in by_step.items() for more in within}
            for record_id, time_ms, size, own in self._rows_before(witness, sizes):
                last_ms = time_ms + evidence.dropped_ms(time_ms, own)
                for minute in range(minute_of(time_ms), minute_of(last_ms) + 1):
                    for each in sizes.get(minute, set()) & {size, ANY_SIZE}:
                        step = _step_start(minute, witness)
                        yield f"{OFFERS}evidence {step} {witness} {each}", record_id

    def _rows_before(self, witness: int, sizes: dict[int, set[int]]) -> Iterator[tuple[Any, ...]]:
        """Yield the rows of more direct witnesses that have one of the sizes for their minute."""
        runs: list[list[int]] = []
        for minute in sorted(sizes):
            if runs and runs[-1][-1] == minute - 1:
                runs[-1].append(minute)
            else:
                runs.append([minute])
        for start in range(0, len(runs), _RANGES_AT_ONCE):
            builder, tests = self._new_builder(), []
            for run in runs[start : start + _RANGES_AT_ONCE]:
                first, end = (GRID_START_MS + each * MINUTE_MS for each in (run[0], run[-1] + 1))
                test = builder.between(first - first % MINUTE_MS, end)
                own = set().union(*(sizes[each] for each in run))
                listed = ", ".join(map(str, own))
                tests.append(
                    f"({test})" if ANY_SIZE in own else f"({test} AND {_SIZE} IN ({listed}))"
                )
            is_candidate = f"{_WITNESS} < {witness} AND summarizes IS NULL AND writer IS NULL"
            condition = f"({' OR '.join(tests)}) AND {is_candidate}"
            sql = f"SELECT id, time_ms, {_SIZE}, {_WITNESS} FROM {builder.rows} WHERE {condition}"
            yield from self._fetch(sql, builder)
