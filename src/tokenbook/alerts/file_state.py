"""What has been told, and to which channels, for the processes of one home folder: in a file."""

from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from tokenbook.alerts.alert import Alert, Delivery, PendingAlert
from tokenbook.alerts.state import CLAIM_MS, Channels, cleared, must_wait
from tokenbook.ledger.database import connect, migrations_beside, overwrite_deleted, transaction
from tokenbook.model.periods import DAY_MS

_MIGRATIONS = migrations_beside(__file__)
_ALERT = "id, time_ms, rule, level, title, body"
_LISTED = "IN (SELECT value FROM json_each(?))"


def _json(values: Iterable[str]) -> str:
    return msgspec.json.encode(list(values)).decode()


class FileAlertState:
    """`alerts.state.AlertState` describes each method."""

    def __init__(self, path: Path) -> None:
        self._db = connect(path, _MIGRATIONS)

    def close(self) -> None:
        self._db.close()

    def take_turn(self, holder: object, length_ms: int) -> bool:
        return True

    def last_check_ms(self) -> int | None:
        time_ms: int | None = self._db.execute("SELECT time_ms FROM last_check").fetchone()[0]
        return time_ms

    def note_check(self, now_ms: int) -> None:
        with transaction(self._db):
            self._db.execute("UPDATE last_check SET time_ms = ?", (now_ms,))
            self._db.execute("DELETE FROM told WHERE until_ms <= ?", (now_ms,))

    def untold(self, facts: Iterable[str], now_ms: int) -> set[str]:
        sql = (
            "SELECT value FROM json_each(?) WHERE NOT EXISTS "
            "(SELECT 1 FROM told WHERE fact = value AND until_ms > ?)"
        )
        return {fact for (fact,) in self._db.execute(sql, (_json(facts), now_ms))}

    def record(
        self, finding: PendingAlert, channels: Channels, now_ms: int, burst: int
    ) -> Alert | None:
        with transaction(self._db):
            is_new = self.untold(finding.facts, now_ms) == set(finding.facts)
            if not is_new or self._must_wait(finding.subject, now_ms, burst):
                return None
            self._db.execute(
                "REPLACE INTO told SELECT value, ? FROM json_each(?)",
                (now_ms + finding.quiet_ms, _json(finding.facts)),
            )
            fields = now_ms, finding.rule, finding.level, finding.title, "\n".join(finding.lines)
            (columns,) = self._db.execute(
                f"INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?, ?) RETURNING {_ALERT}",
                (*fields, finding.subject),
            )
            self._owe([columns[0]], channels)
        return Alert(*columns)

    def _must_wait(self, subject: str | None, now_ms: int, burst: int) -> bool:
        sql = "SELECT time_ms FROM alerts WHERE subject = ? AND time_ms > ?"
        times = [time_ms for (time_ms,) in self._db.execute(sql, (subject, now_ms - DAY_MS))]
        return must_wait(times, now_ms, burst)

    def _owe(self, alerts: Iterable[int], channels: Channels) -> None:
        self._db.executemany(
            "INSERT OR IGNORE INTO deliveries (alert, channel, label) VALUES (?, ?, ?)",
            [(alert, *channel) for alert in alerts for channel in channels.items()],
        )

    def route(self, channels: Channels, now_ms: int) -> set[str]:
        if not channels:
            return set()
        orphaned = f"deliveries WHERE delivered_ms IS NULL AND channel NOT {_LISTED}"
        with transaction(self._db):
            found = self._db.execute(
                f"SELECT alert FROM {orphaned} UNION SELECT id FROM alerts WHERE time_ms > ? "
                "AND NOT EXISTS (SELECT 1 FROM deliveries WHERE alert = id)",
                (_json(channels), now_ms - DAY_MS),
            )
            self._owe([alert for (alert,) in found], channels)
            self._db.execute(f"DELETE FROM {orphaned}", (_json(channels),))
            owed = self._db.execute("SELECT channel FROM deliveries WHERE delivered_ms IS NULL")
            return {channel for (channel,) in owed}

    def claim(self, channel: str, now_ms: int) -> Alert | None:
        with transaction(self._db):
            # Oldest first, but one that is turned down again and again lets others by.
            found = self._db.execute(
                f"SELECT claimed_until_ms, {_ALERT} FROM deliveries JOIN alerts ON id = alert "
                "WHERE channel = ? AND delivered_ms IS NULL "
                "ORDER BY claimed_until_ms > ? DESC, attempts / 10, id LIMIT 1",
                (channel, now_ms),
            ).fetchone()
            if not found or found[0] > now_ms:
                return None
            self._db.execute(
                "UPDATE deliveries SET claimed_until_ms = ?, attempts = attempts + 1 "
                "WHERE alert = ? AND channel = ?",
                (now_ms + CLAIM_MS, found[1], channel),
            )
        return Alert(*found[1:])

    def settle(self, alert: Alert, channel: str, now_ms: int, failure: str | None) -> None:
        self._db.execute(
            "UPDATE deliveries SET claimed_until_ms = 0, delivered_ms = ?, failure = ? "
            "WHERE alert = ? AND channel = ? AND delivered_ms IS NULL",
            (None if failure else now_ms, failure, alert.id, channel),
        )

    def history(self, newest: int) -> list[Alert]:
        alerts = f"SELECT {_ALERT} FROM alerts ORDER BY time_ms DESC, id DESC LIMIT ?"
        deliveries = (
            "SELECT label, attempts, delivered_ms, failure FROM deliveries "
            "WHERE alert = ? ORDER BY label"
        )
        return [
            msgspec.structs.replace(
                Alert(*columns),
                deliveries=tuple(Delivery(*d) for d in self._db.execute(deliveries, columns[:1])),
            )
            for columns in self._db.execute(alerts, (newest,)).fetchall()
        ]

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        self._db.create_function("is_unwanted", 1, is_unwanted)
        self._db.create_function("cleared", 1, lambda text: cleared(text, is_unwanted))
        with transaction(self._db):
            self._db.execute("DELETE FROM told WHERE is_unwanted(fact)")
            self._db.execute(
                "UPDATE alerts SET title = cleared(title), body = cleared(body), "
                "subject = iif(subject IS NULL, NULL, cleared(subject))"
            )
        overwrite_deleted(self._db)
