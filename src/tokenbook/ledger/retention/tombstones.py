"""Tombstones: hashes of a pruned call's ids, by which it is recognized if it is imported again.

A tombstone is a 64-bit hash and a detail. A summary carries the tombstones of its calls, so they go
wherever its totals go, including into exports.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

import msgspec
from xxhash import xxh3_64_intdigest

from tokenbook.ledger.rows import Tombstone, encode
from tokenbook.model.call import Call
from tokenbook.model.evidence import usage_counts
from tokenbook.model.merge import Row
from tokenbook.model.periods import DAY_MS
from tokenbook.model.response_ids import UNIQUE_ID_LENGTH, is_clock_reading

# The detail of a record id is 0, and that of a user is the time of erasure. For a response id, the
# low 16 bits are a hash of its token counts, or 1 if they are uncertain. The higher bits are its
# day, if the id is short enough that a provider might use it again.
RECORD_DETAIL, _ANY_COUNTS, _DAY_UNIT = 0, 1, 2**16
# The detail of a response id that several calls had, which therefore identifies none of them.
_REPEATED = 2**30 * _DAY_UNIT + _ANY_COUNTS
_NUMBERS = msgspec.msgpack.Decoder(list[int])


def _hash(*parts: object) -> int:
    return xxh3_64_intdigest(encode(parts)) - 2**63


def id_hash(record_id: str) -> int:
    return _hash("record", record_id)


def response_hash(provider: str, response_id: str) -> int:
    return _hash("reply", provider if len(response_id) < UNIQUE_ID_LENGTH else None, response_id)


def user_hash(name: str) -> int:
    return _hash("user", name)


def _response_detail(record: Call) -> int:
    is_certain = record.usage_status == "final" and not record.retold
    counts = 2 + _hash(usage_counts(record)) % (_DAY_UNIT - 2) if is_certain else _ANY_COUNTS
    is_short = len(record.response_id or "") < UNIQUE_ID_LENGTH
    return record.time_ms // DAY_MS * _DAY_UNIT * is_short + counts


class TombstoneIndex(dict[int, list[int]]):
    """The details of some tombstones, by hash."""

    def __init__(self, tombstones: Iterable[Tombstone]) -> None:
        for hashed, detail in tombstones:
            self.setdefault(hashed, []).append(detail)

    def was_pruned(self, record: Call) -> bool:
        """Return whether `merge` would have put the record in a row that left these tombstones."""
        if id_hash(record.id) in self:
            return True
        if not record.response_id:
            return False
        if not (details := self.get(response_hash(record.provider, record.response_id))):
            return False
        if record.creates and _REPEATED in details:
            return False
        own_day, own = divmod(_response_detail(record), _DAY_UNIT)
        # The time of such a record need not be the time at which the response was created.
        is_untimed = record.retold or not record.creates
        return any(
            is_untimed or abs(day - own_day) <= 1 if _ANY_COUNTS in (own, counts) else counts == own
            for day, counts in (divmod(detail, _DAY_UNIT) for detail in details)
        )


def repeated_ids(rows: Iterable[Row]) -> set[str]:
    counts = Counter(row.call.response_id for row in rows if row.call.creates)
    return {each for each, n in counts.items() if each and (n > 1 or is_clock_reading(each))}


def tombstones_for(rows: Iterable[Row], repeated: Collection[str] = ()) -> Iterator[Tombstone]:
    """Yield the tombstones that a summary of the rows must carry."""
    for row in rows:
        call = row.call
        if call.marks:
            yield from read_tombstones(call)
        if not call.summarizes:
            for record in row.records or (call,):
                yield id_hash(record.id), RECORD_DETAIL
            if call.response_id:
                detail = _REPEATED if call.response_id in repeated else _response_detail(call)
                yield response_hash(call.provider, call.response_id), detail


def record_hashes(summary: Call) -> set[int]:
    """Return the hashes of the ids of the records that a summary counts."""
    return {hashed for hashed, detail in read_tombstones(summary) if detail == RECORD_DETAIL}


def read_tombstones(call: Call) -> list[Tombstone]:
    """Decode a call's tombstones. Raise ValueError or msgspec.DecodeError if they are damaged."""
    numbers = _NUMBERS.decode(call.marks) if call.marks else []
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def pack_tombstones(tombstones: Iterable[Tombstone]) -> bytes:
    return msgspec.msgpack.encode(list(chain.from_iterable(sorted(set(tombstones)))))
