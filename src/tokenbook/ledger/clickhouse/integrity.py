"""Checks that the rows agree with the records that they are derived from."""

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.reader import ROLLUP_MISMATCH

# A record that is younger than this may be one whose rows are being written.
GRACE_SECONDS = 60
LONG_SECONDS = 24 * 3600

_UNBALANCED_CALLS = """
    SELECT count() FROM call_rows FINAL
    WHERE ifnull(cost_nanos, 0) != arraySum(line -> ifnull(line.cost_nanos, 0), charge_lines)"""


def _disagreeing() -> str:
    """By request: its entries, and its rows' version, which must have counted them."""
    return f"""
        SELECT id, sum(size) AS entries, max(highest) AS version FROM (
            SELECT key AS id, 1 + is_void AS size, 0 AS highest, stored_at AS latest
            FROM entries FINAL WHERE kind = 'record'
            UNION ALL SELECT id, 0, version, toDateTime(0) FROM call_rows
        )
        GROUP BY id
        HAVING (version < entries OR entries = 0) AND max(latest) <= now() - {GRACE_SECONDS}"""


def find_faults(server: ClickHouseClient) -> list[str]:
    sql = f"SELECT countIf(entries > 0), countIf(entries = 0) FROM ({_disagreeing()})"
    ((behind, unfounded),) = server.fetch(sql, LONG_SECONDS)
    ((unbalanced,),) = server.fetch(_UNBALANCED_CALLS, LONG_SECONDS)
    faults = {
        f"The totals {ROLLUP_MISMATCH}: {behind:,} have records that their rows lack.": behind,
        f"{unfounded:,} calls have lost their records.": unfounded,
        f"The cost of {unbalanced:,} calls is not the sum of their charge lines.": unbalanced,
    }
    return [text for text, count in faults.items() if count]


def requests_behind(server: ClickHouseClient, after: str, limit: int) -> list[str]:
    """The next, in order of id, whose rows have yet to be written."""
    sql = f"SELECT id FROM ({_disagreeing()}) WHERE entries > 0 AND id > {literal(after)}"
    return [
        request for (request,) in server.fetch(f"{sql} ORDER BY id LIMIT {limit}", LONG_SECONDS)
    ]
