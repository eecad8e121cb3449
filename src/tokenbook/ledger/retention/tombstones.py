"""What is left to know a pruned call by: hashes of its ids, so that it is never counted again.

A mark is a 64-bit hash and a detail. Summaries carry theirs, so they go wherever the totals go.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import msgspec
from xxhash import xxh3_64_intdigest

from tokenbook.model.call import Call
from tokenbook.model.merge import UNIQUE_ID_LENGTH, Row, usage_counts
from tokenbook.model.periods import DAY_MS

Tombstone = tuple[int, int]
# By hash.
TombstoneIndex = dict[int, list[int]]

# A record's detail is 0, and a user's the time of erasure. A reply's is 1 or a hash of its counts,
# and above those 16 bits its day, if its id is short enough to come round again.
RECORD_DETAIL, _ANY_COUNTS, _A_DAY = 0, 1, 2**16
_NUMBERS = msgspec.msgpack.Decoder(list[int])
_encode = msgspec.json.Encoder().encode


def _hash(*parts: object) -> int:
    return xxh3_64_intdigest(_encode(parts)) - 2**63


def id_hash(record_id: str) -> int:
    return _hash("record", record_id)


def response_hash(provider: str, reply_id: str) -> int:
    return _hash("reply", provider if len(reply_id) < UNIQUE_ID_LENGTH else None, reply_id)


def user_hash(name: str) -> int:
    return _hash("user", name)


def _reply_detail(record: Call) -> int:
    is_sure = record.usage_status == "final" and not record.retold
    counts = 2 + _hash(usage_counts(record)) % (_A_DAY - 2) if is_sure else _ANY_COUNTS
    is_short = len(record.response_id or "") < UNIQUE_ID_LENGTH
    return record.time_ms // DAY_MS * _A_DAY * is_short + counts


def index_tombstones(marks: Iterable[Tombstone]) -> TombstoneIndex:
    details: TombstoneIndex = {}
    for hashed, detail in marks:
        details.setdefault(hashed, []).append(detail)
    return details


def was_pruned(record: Call, known: TombstoneIndex) -> bool:
    """Whether `merge` would have put the record into one of the rows that left these marks."""
    if id_hash(record.id) in known:
        return True
    if not record.response_id:
        return False
    if not (details := known.get(response_hash(record.provider, record.response_id))):
        return False
    own_day, own = divmod(_reply_detail(record), _A_DAY)
    # Such a record has a time of its own, which need not be the reply's.
    is_untimed = record.retold or not record.creates
    return any(
        is_untimed or abs(day - own_day) <= 1 if _ANY_COUNTS in (own, counts) else counts == own
        for day, counts in (divmod(detail, _A_DAY) for detail in details)
    )


def tombstones_for(row: Row) -> Iterator[Tombstone]:
    """Those that a summary of the row must carry."""
    call = row.call
    yield from read_tombstones(call)
    if not call.summarizes:
        yield from ((id_hash(record.id), RECORD_DETAIL) for record in row.records or (call,))
        if call.response_id:
            yield response_hash(call.provider, call.response_id), _reply_detail(call)


def read_tombstones(call: Call) -> list[Tombstone]:
    """Raises ValueError or msgspec.DecodeError if they are damaged."""
    numbers = _NUMBERS.decode(call.marks) if call.marks else []
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def pack_tombstones(marks: Iterable[Tombstone]) -> bytes:
    return msgspec.msgpack.encode(list(chain.from_iterable(sorted(set(marks)))))
