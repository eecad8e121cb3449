"""How spend has changed since limits last caught up with it, so that they need not count again."""

import os
import sqlite3
from datetime import tzinfo

from tokenbook.core.call import BILLED
from tokenbook.ledger.query import Group
from tokenbook.ledger.sql import Statement

_NANOS = "ifnull(cost_nanos, 0) + ifnull(assumed_nanos, 0)"
_COLUMNS = (
    "time_ms, provider, account, api, model, asked_model, tier, source, key, "
    "feature, user, session, tags"
)


def mark(connection: sqlite3.Connection) -> str | None:
    """Names the moment that the changes are since. None while none are kept."""
    found = connection.execute("SELECT mark FROM spend_follower").fetchone()
    return str(found[0]) if found else None


def note(connection: sqlite3.Connection, sign: int, condition: str, value: str | int) -> None:
    """Keep the coming or going of the rows where `condition` holds of :value."""
    if mark(connection):
        connection.execute(
            f"INSERT INTO spend_changes SELECT {_COLUMNS}, {sign} * ({_NANOS}) FROM call_rows "
            f"WHERE {condition} AND billing = '{BILLED}' AND {_NANOS} != 0",
            {"value": value},
        )


def are_waiting(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT 1 FROM spend_changes LIMIT 1").fetchone())


def totals(connection: sqlite3.Connection, by: tuple[str, ...], zone: tzinfo) -> dict[Group, int]:
    statement = Statement(zone)
    groups = [statement.column(dimension) for dimension in by]
    sql = f"SELECT {', '.join([*groups, 'ifnull(sum(nanos), 0)'])} FROM spend_changes"
    if groups:
        sql += f" GROUP BY {', '.join(groups)}"
    return {row[:-1]: row[-1] for row in connection.execute(sql, statement.parameters)}


def start_afresh(connection: sqlite3.Connection) -> str:
    """Forget the changes so far, and return the mark of this moment."""
    stop(connection)
    new_mark = os.urandom(8).hex()
    connection.execute("INSERT INTO spend_follower VALUES (?)", (new_mark,))
    return new_mark


def stop(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM spend_changes")
    connection.execute("DELETE FROM spend_follower")
