"""What is left of each bill, as rows that people can query."""

import sqlite3
from collections.abc import Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import asdict

from tokenbook.ledger.bills import TOTALS_TYPE, bill_type, parts_outside
from tokenbook.providers.bills import Bill, BillLine

_PIECE = tuple(name for name in Bill.__struct_fields__ if name != "lines")
_LINE = BillLine.__struct_fields__
# One statement, so that a refresh in another process is seen whole or not at all.
_OVERLAPPING = f"""
    SELECT bill.id, {", ".join(f"bill.{name}" for name in _PIECE)},
        {", ".join(f"line.{name}" for name in _LINE)}
    FROM bill_pieces AS bill LEFT JOIN bill_rows AS line ON line.piece = bill.id
    WHERE provider = ifnull(?, provider) AND account = ifnull(?, account)
        AND bill.end_ms > ? AND bill.start_ms < ?
    ORDER BY provider, account, holds, bill.start_ms, bill.id, line.rowid"""


def stored_pieces(
    db: sqlite3.Connection, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> dict[int, Bill]:
    found = db.execute(_OVERLAPPING, (provider, account, start_ms, end_ms)).fetchall()
    width = 1 + len(_PIECE)
    pieces = {}
    for (piece, *columns), rows in groupby(found, lambda row: row[:width]):
        fields = dict(zip(_PIECE, columns, strict=True))
        fields["notes"] = tuple(msgspec.json.decode(fields["notes"]))
        if fields["holds"] == TOTALS_TYPE:
            fields["holds"] = "costs"
        lines = tuple(_line(row[width:]) for row in rows if row[width] is not None)
        pieces[piece] = Bill(**fields, lines=lines)
    return pieces


def _line(columns: tuple[Any, ...]) -> BillLine:
    fields = dict(zip(_LINE, columns, strict=True))
    if fields["amount"] is not None:
        fields["amount"] = Decimal(fields["amount"])
    return BillLine(**fields)


def lay_bill(db: sqlite3.Connection, new: Bill) -> None:
    for piece, old in stored_pieces(
        db, new.provider, new.account, new.start_ms, new.end_ms
    ).items():
        if bill_type(old) == bill_type(new):
            db.execute("DELETE FROM bill_rows WHERE piece = ?", (piece,))
            db.execute("DELETE FROM bill_pieces WHERE id = ?", (piece,))
            for part in parts_outside(old, new):
                _insert(db, part)
    _insert(db, new)


def _insert_sql(table: str, names: Sequence[str]) -> str:
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"


def _insert(db: sqlite3.Connection, bill: Bill) -> None:
    fields = asdict(bill) | {"holds": bill_type(bill)}
    fields["notes"] = msgspec.json.encode(bill.notes).decode()
    piece = db.execute(_insert_sql("bill_pieces", _PIECE), fields).lastrowid
    db.executemany(
        _insert_sql("bill_rows", ("piece", *_LINE)),
        (
            asdict(line)
            | {"piece": piece, "amount": None if line.amount is None else f"{line.amount:f}"}
            for line in bill.lines
        ),
    )
