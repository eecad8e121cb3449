"""A short memory of the calls that went before."""

from itertools import islice
from typing import Generic, TypeVar

from tokenbook.model.periods import HOUR_MS

MINUTE_MS = HOUR_MS // 60
# Nothing further than this from a call bears on it: an hour's cache, and time to answer.
REACH_MS = 70 * MINUTE_MS
_MOST_ENTRIES = 100_000

Key = TypeVar("Key")
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """A mapping whose entries expire, and whose size does not grow with the ledger."""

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
            self._entries = dict(islice(alive, max(len(alive) - _MOST_ENTRIES // 2, 0), None))
            self._sweep_at = max(2 * len(self._entries), 1024)
