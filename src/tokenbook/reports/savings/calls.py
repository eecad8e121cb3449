"""Reads calls for the saving rules, and gives the rules a short memory of earlier calls."""

from collections.abc import Iterator
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import msgspec

from tokenbook.ledger.query import BILLED_ONLY, NOT_SUMMARIES, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.model.periods import HOUR_MS
from tokenbook.wire.routes import APIS

MINUTE_MS = HOUR_MS // 60
# Calls further apart than this cannot affect each other: an hour in a cache, plus latency.
WINDOW_MS = 70 * MINUTE_MS
_MAX_ENTRIES = 100_000

Key = TypeVar("Key")
Value = TypeVar("Value")


class ExpiringMap(Generic[Key, Value]):
    """A mapping whose entries expire, so that its size does not grow with the ledger."""

    def __init__(self) -> None:
        self._entries: dict[Key, tuple[int, Value]] = {}
        self._sweep_at = 1024

    def get(self, key: Key, now_ms: int) -> Value | None:
        entry = self._entries.get(key)
        return entry[1] if entry and now_ms <= entry[0] else None

    def put(self, key: Key, value: Value, now_ms: int, lifetime_ms: int) -> None:
        self._entries[key] = now_ms + lifetime_ms, value
        if len(self._entries) > self._sweep_at:
            alive = [item for item in self._entries.items() if now_ms <= item[1][0]]
            self._entries = dict(islice(alive, max(len(alive) - _MAX_ENTRIES // 2, 0), None))
            self._sweep_at = max(2 * len(self._entries), 1024)


# The APIs that answer a prompt with text, one request at a time.
TEXT_APIS = frozenset(spec.name for spec in APIS if spec.generates_text)


class History(NamedTuple):
    """What trimming its conversation would do to one call's prompt, in tokens."""

    opening: int
    # Whether the conversation has had more than its opening in the cache.
    is_cached: bool
    # What is dropped if the history is cut on every turn, and if it is cut only now and then.
    dropped: int
    dropped_in_steps: int
    # The kept turns that a cut takes out of the cache, because the text before them has changed.
    uncached_by_step: int


class AnalyzedCall(msgspec.Struct, gc=False):
    """Some fields of a Call, followed by what the detectors learn from the calls around it."""

    id: str
    time_ms: int
    price_time_ms: int | None
    provider: str
    account: str
    api: str
    key: str | None
    model: str | None
    feature: str | None
    user: str | None
    session: str | None
    tier: str | None
    region: str | None
    completion_window: str | None
    mode: str | None
    attempt: int | None
    error: str | None
    finish_reason: str | None
    latency_ms: int | None
    first_token_ms: int | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    reasoning_tokens: int | None
    usage_status: str
    cost_status: str
    cost_note: str | None
    cost_nanos: int | None
    charges: str
    prefixes: bytes | None

    # How many of its span's calls came before it.
    place: int = 0
    # An earlier attempt at the same request was answered and billed.
    is_paid_twice: bool = False
    # When its cache write expires. None once some call is known to have read it.
    unread_at_ms: int | None = None
    # The length of the prefix that a cache would have held, and of the prefix worth caching.
    readable_tokens: int = 0
    cacheable_tokens: int = 0
    # Set if its conversation has turns that could be dropped.
    history: History | None = None

    @property
    def is_awaited(self) -> bool:
        """Whether it has a sign that someone waited for it."""
        return bool(self.user or self.session) or self.first_token_ms is not None

    @property
    def visible_tokens(self) -> int:
        return (self.output_tokens or 0) - (self.reasoning_tokens or 0)


_STORED = AnalyzedCall.__struct_fields__[: -len(AnalyzedCall.__struct_defaults__)]
_BILLED = BILLED_ONLY, NOT_SUMMARIES


def find_matches(store: CallReader, query: Query, start_ms: int, end_ms: int) -> bytes:
    """Return, for each call that `read_calls` would yield, whether it matches."""
    calls = Query(where=_BILLED, zone=query.zone, start_ms=start_ms, end_ms=end_ms)
    return store.matches(calls, query.where)


def read_calls(
    store: CallReader, query: Query, start_ms: int, end_ms: int
) -> Iterator[tuple[AnalyzedCall, bool]]:
    """Yield every billed call in order of time, and whether it matches the query's filters.

    The other calls are needed too, because one feature may read a cache entry that another wrote.
    """
    rows = store.stream(_STORED, Query(where=_BILLED), start_ms, end_ms)
    if not query.where:
        yield from ((AnalyzedCall(*row), True) for row in rows)
        return
    filtered = Query(where=(*_BILLED, *query.where), zone=query.zone)
    matching = store.stream(("id",), filtered, start_ms, end_ms)
    next_match = next(matching, None)
    for row in rows:
        if matches := row[:1] == next_match:
            next_match = next(matching, None)
        yield AnalyzedCall(*row), matches
