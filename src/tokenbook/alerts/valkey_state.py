"""What has been told, and to which channels, for any number of machines: in Valkey or Redis."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tokenbook.alerts.alert import Alert, Delivery, PendingAlert
from tokenbook.alerts.state import CLAIM_MS, Channels, cleared, must_wait
from tokenbook.budgets.valkey.connection import make_client, take_lease
from tokenbook.config.service_url import ServiceUrl
from tokenbook.model.periods import DAY_MS

Result = TypeVar("Result")

# The history is in the server's memory, so it has an end.
KEPT_ALERTS = 10_000
# A hash of entries by id; their ids by time; those that are still owed to a channel; facts by
# the end of their quiet; and two plain values.
_ENTRIES, _TIMES, _OWED, _TOLD, _LAST_ID, _LAST_CHECK = (
    f"tokenbook:alerts:{name}" for name in ("entries", "times", "owed", "told", "id", "checked")
)


class _Owing(msgspec.Struct):
    label: str
    attempts: int = 0
    claimed_until_ms: int = 0
    delivered_ms: int | None = None
    failure: str | None = None


class _Entry(msgspec.Struct):
    alert: Alert
    subject: str | None
    # By the channel's fingerprint.
    deliveries: dict[str, _Owing] = {}

    @property
    def owed(self) -> set[str]:
        return {channel for channel, d in self.deliveries.items() if d.delivered_ms is None}

    def owe(self, channels: Channels) -> None:
        self.deliveries = {c: _Owing(label) for c, label in channels.items()} | self.deliveries


def _read(client: Any, ids: Iterable[str | int]) -> list[_Entry]:
    found = client.hmget(_ENTRIES, listed) if (listed := list(ids)) else ()
    return [msgspec.json.decode(json, type=_Entry) for json in found if json]


def _of_last_day(client: Any, now_ms: int) -> list[_Entry]:
    return _read(client, client.zrangebyscore(_TIMES, f"({now_ms - DAY_MS}", "+inf"))


def _untold(client: Any, facts: Iterable[str], now_ms: int) -> set[str]:
    ends = client.zmscore(_TOLD, listed) if (listed := list(facts)) else ()
    return {fact for fact, ms in zip(listed, ends, strict=True) if ms is None or ms <= now_ms}


def _write(step: Any, *entries: _Entry) -> None:
    """Ends the reading of a step. What follows is done all at once."""
    step.multi()
    for entry in entries:
        step.hset(_ENTRIES, entry.alert.id, msgspec.json.encode(entry))
        (step.sadd if entry.owed else step.srem)(_OWED, entry.alert.id)


class ValkeyAlertState:
    """`alerts.state.AlertState` describes each method."""

    def __init__(self, service: ServiceUrl) -> None:
        self._client = make_client(service)

    def close(self) -> None:
        self._client.close()

    def _atomically(self, change: Callable[[Any], Result]) -> Result:
        """It is run again if another process changes an entry meanwhile."""
        result: Result = self._client.transaction(change, _ENTRIES, value_from_callable=True)
        return result

    def take_turn(self, holder: object, length_ms: int) -> bool:
        return take_lease(self._client, "alerts", holder, length_ms)

    def last_check_ms(self) -> int | None:
        found = self._client.get(_LAST_CHECK)
        return None if found is None else int(found)

    def note_check(self, now_ms: int) -> None:
        self._client.set(_LAST_CHECK, now_ms)
        self._client.zremrangebyscore(_TOLD, "-inf", now_ms)
        if old := set(self._client.zrange(_TIMES, 0, -KEPT_ALERTS - 1)):
            old -= set(self._client.smembers(_OWED))
        if old:
            self._client.pipeline().zrem(_TIMES, *old).hdel(_ENTRIES, *old).execute()

    def untold(self, facts: Iterable[str], now_ms: int) -> set[str]:
        return _untold(self._client, facts, now_ms)

    def record(
        self, finding: PendingAlert, channels: Channels, now_ms: int, burst: int
    ) -> Alert | None:
        def change(step: Any) -> Alert | None:
            if _untold(step, finding.facts, now_ms) != set(finding.facts):
                return None
            recent = _of_last_day(step, now_ms) if finding.subject else []
            times = [entry.alert.time_ms for entry in recent if entry.subject == finding.subject]
            if must_wait(times, now_ms, burst):
                return None
            number, body = int(step.get(_LAST_ID) or 0) + 1, "\n".join(finding.lines)
            alert = Alert(number, now_ms, finding.rule, finding.level, finding.title, body)
            entry = _Entry(alert, finding.subject)
            entry.owe(channels)
            _write(step, entry)
            step.set(_LAST_ID, number).zadd(_TIMES, {f"{number}": now_ms})
            if finding.facts:
                step.zadd(_TOLD, dict.fromkeys(finding.facts, now_ms + finding.quiet_ms))
            return alert

        return self._atomically(change)

    def route(self, channels: Channels, now_ms: int) -> set[str]:
        def change(step: Any) -> set[str]:
            owing = _read(step, step.smembers(_OWED))
            moved = [entry for entry in owing if entry.owed - channels.keys()]
            moved += [entry for entry in _of_last_day(step, now_ms) if not entry.deliveries]
            for entry in moved:
                for gone in entry.owed - channels.keys():
                    del entry.deliveries[gone]
                entry.owe(channels)
            _write(step, *moved)
            return {channel for entry in owing + moved for channel in entry.owed}

        return self._atomically(change) if channels else set()

    def claim(self, channel: str, now_ms: int) -> Alert | None:
        def change(step: Any) -> Alert | None:
            owing = [entry for entry in _read(step, step.smembers(_OWED)) if channel in entry.owed]
            if not owing or any(e.deliveries[channel].claimed_until_ms > now_ms for e in owing):
                return None
            # Oldest first, but one that is turned down again and again lets others by.
            entry = min(owing, key=lambda e: (e.deliveries[channel].attempts // 10, e.alert.id))
            entry.deliveries[channel].claimed_until_ms = now_ms + CLAIM_MS
            entry.deliveries[channel].attempts += 1
            _write(step, entry)
            return entry.alert

        return self._atomically(change)

    def settle(self, alert: Alert, channel: str, now_ms: int, failure: str | None) -> None:
        def change(step: Any) -> None:
            for entry in _read(step, [alert.id]):
                if channel in entry.owed:
                    owing = entry.deliveries[channel]
                    owing.claimed_until_ms, owing.failure = 0, failure
                    owing.delivered_ms = None if failure else now_ms
                    _write(step, entry)

        self._atomically(change)

    def history(self, newest: int) -> list[Alert]:
        alerts = []
        for entry in _read(self._client, self._client.zrange(_TIMES, 0, -1)):
            owings = sorted(entry.deliveries.values(), key=lambda owing: owing.label)
            deliveries = (Delivery(d.label, d.attempts, d.delivered_ms, d.failure) for d in owings)
            alerts.append(replace(entry.alert, deliveries=tuple(deliveries)))
        return sorted(alerts, key=lambda alert: (alert.time_ms, alert.id), reverse=True)[:newest]

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        def change(step: Any) -> None:
            entries = _read(step, step.hkeys(_ENTRIES))
            for entry in entries:
                title, body = (
                    cleared(t, is_unwanted) for t in (entry.alert.title, entry.alert.body)
                )
                entry.alert = replace(entry.alert, title=title, body=body)
                entry.subject = entry.subject and cleared(entry.subject, is_unwanted)
            _write(step, *entries)

        self._atomically(change)
        if facts := [fact for fact, _ in self._client.zscan_iter(_TOLD) if is_unwanted(fact)]:
            self._client.zrem(_TOLD, *facts)
