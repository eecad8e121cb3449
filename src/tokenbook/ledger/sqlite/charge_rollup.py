"""Charge lines summed by the UTC hour, which adds up to any provider's day."""

import sqlite3
from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from tokenbook.ledger.sqlite.rollups import accumulate
from tokenbook.model.call import Call
from tokenbook.model.periods import HOUR_MS

_CHARGE_MEASURES = ("lines", "unpriced_lines", "quantity", "cost_nanos")


class _Line(msgspec.Struct, array_like=True, gc=False):
    """A Charge, with its rate left unread."""

    model: str | None
    kind: str
    quantity: int
    context_tokens: int
    rate: msgspec.Raw
    source: msgspec.Raw
    cost_nanos: int | None


class Charged(msgspec.Struct, gc=False):
    """The fields of a Call that the rollup needs, and its cost."""

    charges: list[_Line]
    time_ms: int
    provider: str
    account: str
    billing: str
    tier: str | None
    summarizes: int | None
    cost_nanos: int | None


_decode_lines = msgspec.json.Decoder(list[_Line]).decode


def charge_sums(sign: int, calls: Iterable[Call | Charged]) -> list[tuple[object, ...]]:
    """What the calls add to hourly_charge_totals, as its lines."""
    sums: dict[tuple[object, ...], dict[tuple[str | None, str], list[int]]] = {}
    for call in calls:
        if not call.charges:
            continue
        scope = call.time_ms // HOUR_MS, call.provider, call.account, call.billing, call.tier or ""
        kinds, weight = sums.get(scope) or sums.setdefault(scope, {}), call.summarizes or 1
        for charge in call.charges:
            key = charge.model or "", charge.kind
            total = kinds.get(key) or kinds.setdefault(key, [0, 0, 0, 0])
            total[0] += weight
            total[2] += charge.quantity
            if charge.cost_nanos is None:
                total[1] += weight
            else:
                total[3] += charge.cost_nanos
    return [
        (*scope, *key, *(sign * figure for figure in total))
        for scope, kinds in sums.items()
        for key, total in kinds.items()
    ]


def count_charges(
    connection: sqlite3.Connection, sign: int, calls: Iterable[Call | Charged]
) -> None:
    connection.executemany(
        f"INSERT INTO hourly_charge_totals VALUES ({', '.join('?' * 11)}) "
        + accumulate(_CHARGE_MEASURES),
        charge_sums(sign, calls),
    )


def rebuild_charges(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM hourly_charge_totals")
    for _, calls in calls_by_hour(connection):
        count_charges(connection, 1, calls)


def calls_by_hour(connection: sqlite3.Connection) -> Iterator[tuple[int, Iterator[Charged]]]:
    sql = f"SELECT {', '.join(Charged.__struct_fields__)} FROM call_rows ORDER BY time_ms"
    calls = (Charged(_decode_lines(row[0]), *row[1:]) for row in connection.execute(sql))
    return groupby(calls, key=lambda call: call.time_ms // HOUR_MS)
