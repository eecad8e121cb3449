"""Cache writes that expired before anything read them.

A reply says how many tokens it read, and not from which write. The size tells: a read as long as
an entry that is alive is a read of that entry, and any other read may be of any write.
"""

from collections import deque

from msgspec.structs import replace

from tokenbook.model.periods import HOUR_MS
from tokenbook.providers.registry import OPENAI_HOSTS
from tokenbook.reports.savings.cache_rules import SHORTEST_LIFETIME_MS, cache_rule
from tokenbook.reports.savings.plan import WRITE_KINDS, Change, Plan, as_plain_input
from tokenbook.reports.savings.recent import REACH_MS, Recent
from tokenbook.reports.savings.spend import Spend

_Cache = tuple[str, str, str | None]
# A cache, and the tokens in one of its entries.
_Entry = tuple[_Cache, int]


class WriteWatch:
    def __init__(self) -> None:
        self._alive: Recent[_Entry, int] = Recent()
        self._read: Recent[_Entry, bool] = Recent()
        # The writes that nothing has read so far, oldest first.
        self._unread: dict[_Cache, deque[Spend]] = {}
        self._unread_by_entry: Recent[_Entry, deque[Spend]] = Recent()

    def see(self, call: Spend) -> None:
        read, written = call.cache_read_tokens or 0, call.cache_write_tokens or 0
        if not (read or written):
            return
        cache, now_ms = (call.provider, call.account, call.model), call.time_ms
        # The last turn of a conversation cannot know that it is the last.
        is_next_turn = bool(read) and not self._read.get((cache, read), now_ms)
        if read:
            self._note_read((cache, read), now_ms)
        if written:
            entry, lifetime_ms = (cache, read + written), _lifetime_ms(call)
            self._keep_alive(entry, now_ms, lifetime_ms)
            if not is_next_turn:
                call.unread_at_ms = now_ms + (call.latency_ms or 0) + lifetime_ms
                same = self._unread_by_entry.get(entry, now_ms) or deque()
                self._unread_by_entry.put(entry, same, now_ms, REACH_MS)
                for waiting in (same, self._unread.setdefault(cache, deque())):
                    waiting.append(call)
                    while waiting[0].time_ms < now_ms - REACH_MS:
                        waiting.popleft()

    def _note_read(self, entry: _Entry, now_ms: int) -> None:
        is_known = self._alive.get(entry, now_ms)
        waiting = (
            self._unread_by_entry.get(entry, now_ms) if is_known else self._unread.get(entry[0])
        )
        while waiting:
            writer = waiting.pop()
            # A provider may keep an entry for longer than it promises.
            until_ms = writer.unread_at_ms if is_known else writer.time_ms + REACH_MS
            if until_ms and now_ms <= until_ms:
                writer.unread_at_ms = None
        self._keep_alive(entry, now_ms, SHORTEST_LIFETIME_MS)
        self._read.put(entry, True, now_ms, REACH_MS)

    def _keep_alive(self, entry: _Entry, now_ms: int, lifetime_ms: int) -> None:
        until_ms = max(self._alive.get(entry, now_ms) or 0, now_ms + min(lifetime_ms, REACH_MS))
        self._alive.put(entry, until_ms, now_ms, until_ms - now_ms)


def _lifetime_ms(call: Spend) -> int:
    if '"cache_write_12h"' in call.charges:
        return 12 * HOUR_MS
    rule = cache_rule(call.provider, call.model)
    return rule.lifetime_ms if rule and '"cache_write_1h"' not in call.charges else HOUR_MS


def _without_writes(call: Spend, plan: Plan) -> Plan | None:
    return plan.changed(as_plain_input(plan.counts, WRITE_KINDS)) if call.unread_at_ms else None


def _step(provider: str, model: str, detail: str | None) -> str:
    if provider in OPENAI_HOSTS and "claude" not in model:
        return (
            'Set prompt_cache_options.mode to "explicit", and put a breakpoint only after '
            "text that is sent again."
        )
    return "Remove cache_control, or move it to the end of the text that is sent again."


UNREAD_WRITES = Change(
    name="unread_writes",
    title="Stop writing to a cache that nothing reads",
    certainty="sure",
    apply=_without_writes,
    next_step=_step,
    assumptions=(
        "The tokens are sent as plain input, so only the write fee is saved.",
        "Every call that could read these writes is in this ledger.",
    ),
)
# Where a feature's other writes are read, turning them all off would lose more than it saves.
SURE_FROM_PERCENT = 80
SOME_UNREAD_WRITES = replace(
    UNREAD_WRITES,
    name="some_unread_writes",
    title="Write to the cache only when a read is likely",
    certainty="guess",
    next_step=lambda *source: (
        "Keep caching, since other writes are read, but leave it off for one-off requests."
    ),
    assumptions=(*UNREAD_WRITES.assumptions, "You can tell beforehand which prompts will recur."),
)
