"""Bills as they were given, in order. What is left of each is worked out when they are read."""

import secrets
from collections.abc import Sequence

import msgspec

from tokenbook.ledger.bills import apply_bills, bill_type
from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.sql import literal
from tokenbook.ledger.rows import encode
from tokenbook.providers.bills import Bill

_COLUMNS = ("number", "lot", "provider", "account", "start_ms", "end_ms", "bill", "is_deleted")
_BILL = msgspec.json.Decoder(Bill)


def _given(
    server: ClickHouseClient, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> dict[tuple[int, int], Bill]:
    """Those that overlap the period, and all that could have taken a part of them."""
    own = "bills FINAL WHERE NOT is_deleted"
    for name, value in (("provider", provider), ("account", account)):
        own += "" if value is None else f" AND {name} = {literal(value)}"
    overlapping = f"{own} AND end_ms > {start_ms:d} AND start_ms < {end_ms:d}"
    found = server.fetch(
        f"WITH (SELECT (min(start_ms), max(end_ms)) FROM {overlapping}) AS reach "
        f"SELECT number, lot, bill FROM {own} AND end_ms > least(reach.1, {start_ms:d}) "
        f"AND start_ms < greatest(reach.2, {end_ms:d}) ORDER BY number, lot"
    )
    return {(number, lot): _BILL.decode(bill) for number, lot, bill in found}


def stored_pieces(
    server: ClickHouseClient, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> list[Bill]:
    left = apply_bills([], _given(server, provider, account, start_ms, end_ms).values())
    pieces = (piece for piece in left if piece.end_ms > start_ms and piece.start_ms < end_ms)
    return sorted(pieces, key=lambda b: (b.provider, b.account, bill_type(b), b.start_ms))


def lay_bills(server: ClickHouseClient, bills: Sequence[Bill]) -> None:
    if not bills:
        return
    span = min(bill.start_ms for bill in bills), max(bill.end_ms for bill in bills)
    given = _given(server, None, None, *span)
    ((last,),) = server.fetch("SELECT max(number) FROM bills")
    lot = secrets.randbits(64)
    rows = [
        (number, lot, b.provider, b.account, b.start_ms, b.end_ms, encode(b).decode(), 0)
        for number, b in enumerate(bills, last + 1)
    ]
    in_order = [*given.values(), *bills]
    for place, (key, old) in enumerate(given.items(), 1):
        left = [old]
        for later in in_order[place:]:
            *left, _ = apply_bills(left, [later])
        if not left:
            rows.append((*key, "", "", 0, 0, "", 1))
    server.insert("bills", _COLUMNS, rows)
