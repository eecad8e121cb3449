"""Logs each change of spend, so that budget counters can be synced without recounting."""

import os
import sqlite3
from datetime import tzinfo

from tokenbook.ledger.query import Group
from tokenbook.ledger.sqlite.sql import SqliteBuilder
from tokenbook.model.call import BILLED

_NANOS = "ifnull(cost_nanos, 0) + ifnull(assumed_nanos, 0)"
_COLUMNS = (
    "time_ms, provider, account, api, model, asked_model, tier, source, key, "
    "feature, user, session, tags"
)


class SpendLog:
    """Implements `SpendChanges`. Changes are logged only while there is a cursor."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection

    def cursor(self) -> str | None:
        row = self._db.execute("SELECT mark FROM spend_follower").fetchone()
        return str(row[0]) if row else None

    def record(self, sign: int, condition: str, value: str | int) -> None:
        """Log the rows that match `condition` as added, or with a `sign` of -1, as removed."""
        if self.cursor():
            self._db.execute(
                f"INSERT INTO spend_changes SELECT {_COLUMNS}, {sign} * ({_NANOS}) FROM call_rows "
                f"WHERE {condition} AND billing = '{BILLED}' AND {_NANOS} != 0",
                {"value": value},
            )

    def are_waiting(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM spend_changes LIMIT 1").fetchone())

    def totals(self, by: tuple[str, ...], zone: tzinfo) -> dict[Group, int]:
        builder = SqliteBuilder(zone)
        groups = [builder.column(dimension) for dimension in by]
        sql = f"SELECT {', '.join([*groups, 'ifnull(sum(nanos), 0)'])} FROM spend_changes"
        if groups:
            sql += f" GROUP BY {', '.join(groups)}"
        return {row[:-1]: row[-1] for row in self._db.execute(sql, builder.parameters)}

    def restart(self) -> str:
        self.stop()
        cursor = os.urandom(8).hex()
        self._db.execute("INSERT INTO spend_follower VALUES (?)", (cursor,))
        return cursor

    def stop(self) -> None:
        self._db.execute("DELETE FROM spend_changes")
        self._db.execute("DELETE FROM spend_follower")
