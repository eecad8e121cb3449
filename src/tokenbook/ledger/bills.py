"""Providers' bills in SQLite. A new one takes its period away from the others of its sort.

There are three sorts: costs by day, counts, and totals for many days. A total has an invoice's tax
and currency, and the days have the detail, so neither replaces the other.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.core.bills import Bill, BillLine, days_text
from tokenbook.core.errors import InputError
from tokenbook.ledger.store import Store

_TOTALS = "totals"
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


class WouldSplitLine(InputError):
    """A total for several days cannot be shared out between the old bill and the new."""

    def __init__(self, new: Bill, old: Bill, line: BillLine) -> None:
        super().__init__(
            f"Nothing was stored. The ledger has one figure for all of "
            f"{days_text(old.provider, line.start_ms, line.end_ms)} (from {old.source}), and the "
            f"new bill, for {days_text(new.provider, new.start_ms, new.end_ms)}, covers only "
            "part of that. Give a bill that covers all of those days, or none of them."
        )


def store_bills(store: Store, bills: Sequence[Bill]) -> list[Bill]:
    """Each replaces what was stored of its provider, account, sort and period. All or none.

    Returns what was replaced.
    """
    replaced: list[Bill] = []
    try:
        with store.writing():
            for bill in bills:
                _check(bill)
                replaced += _make_room(store, bill)
                _insert(store, bill)
    except OverflowError:
        raise InputError(
            "Nothing was stored: the bill has a figure too large to be true."
        ) from None
    return replaced


def totals_and_days(
    store: Store, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> tuple[list[Bill], list[Bill]]:
    """The totals that overlap the period, and the other pieces. Both may be for the same time."""
    pieces = _pieces(store, provider, account, start_ms, end_ms).values()
    return [bill for bill in pieces if bill.is_total], [b for b in pieces if not b.is_total]


def stored_bills(
    store: Store, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> list[Bill]:
    """The pieces that overlap the period, whole: they and their lines may reach outside it.

    Time that no piece covers is unknown. A covered day with no line cost nothing. A total stands in
    place of its days, unless it reaches outside the period or was unfinished when they were taken.
    """
    totals, days = totals_and_days(store, provider, account, start_ms, end_ms)

    def stands(total: Bill) -> bool:
        rivals = rivals_of(total, days)
        if total.open_from_ms and any(bill.obtained_ms > total.obtained_ms for bill in rivals):
            return False
        return not rivals or (start_ms <= total.start_ms and total.end_ms <= end_ms)

    return with_totals(days, filter(stands, totals))


def rivals_of(total: Bill, days: Iterable[Bill]) -> list[Bill]:
    """The costs by day that are for some of a total's time."""
    own = total.provider, total.account, "costs"
    return [b for b in days if (b.provider, b.account, b.holds) == own and b.overlaps(total)]


def with_totals(days: Iterable[Bill], totals: Iterable[Bill]) -> list[Bill]:
    """Each total in place of the costs of its days, so that no time has two amounts."""
    bills = list(days)
    for total in totals:
        for rival in rivals_of(total, bills):
            bills.remove(rival)
            bills += _outside(rival, total)
        bills.append(total)
    return sorted(bills, key=lambda bill: (bill.provider, bill.account, bill.holds, bill.start_ms))


def _pieces(
    store: Store, provider: str | None, account: str | None, start_ms: int, end_ms: int
) -> dict[int, Bill]:
    found = store.db.execute(_OVERLAPPING, (provider, account, start_ms, end_ms)).fetchall()
    width = 1 + len(_PIECE)
    pieces = {}
    for (piece, *columns), rows in groupby(found, lambda row: row[:width]):
        fields = dict(zip(_PIECE, columns, strict=True))
        fields["notes"] = tuple(msgspec.json.decode(fields["notes"]))
        if fields["holds"] == _TOTALS:
            fields["holds"] = "costs"
        lines = tuple(_line(row[width:]) for row in rows if row[width] is not None)
        pieces[piece] = Bill(**fields, lines=lines)
    return pieces


def _line(columns: tuple[Any, ...]) -> BillLine:
    fields = dict(zip(_LINE, columns, strict=True))
    if fields["amount"] is not None:
        fields["amount"] = Decimal(fields["amount"])
    return BillLine(**fields)


def _check(bill: Bill) -> None:
    """A line outside its bill's period would not be replaced with it, and so would be doubled."""
    inside = (bill.start_ms <= line.start_ms < line.end_ms <= bill.end_ms for line in bill.lines)
    if bill.start_ms >= bill.end_ms or not all(inside):
        raise InputError(f"Nothing was stored: {bill.source} has lines outside its own period.")


def _sort(bill: Bill) -> str:
    return _TOTALS if bill.is_total else bill.holds


def _make_room(store: Store, new: Bill) -> list[Bill]:
    replaced = []
    for piece, old in _pieces(store, new.provider, new.account, new.start_ms, new.end_ms).items():
        if _sort(old) != _sort(new):
            continue
        for line in old.lines:
            if any(line.start_ms < edge < line.end_ms for edge in (new.start_ms, new.end_ms)):
                raise WouldSplitLine(new, old, line)
        store.db.execute("DELETE FROM bill_rows WHERE piece = ?", (piece,))
        store.db.execute("DELETE FROM bill_pieces WHERE id = ?", (piece,))
        for part in _outside(old, new):
            _insert(store, part)
        replaced.append(_part(old, max(old.start_ms, new.start_ms), min(old.end_ms, new.end_ms)))
    return replaced


def _outside(bill: Bill, other: Bill) -> list[Bill]:
    spans = (bill.start_ms, other.start_ms), (other.end_ms, bill.end_ms)
    return [_part(bill, start_ms, end_ms) for start_ms, end_ms in spans if start_ms < end_ms]


def _part(bill: Bill, start_ms: int, end_ms: int) -> Bill:
    opens = bill.open_from_ms
    return replace(
        bill,
        start_ms=start_ms,
        end_ms=end_ms,
        lines=tuple(line for line in bill.lines if start_ms <= line.start_ms < end_ms),
        open_from_ms=None if opens is None or opens >= end_ms else max(opens, start_ms),
    )


def _insert_sql(table: str, names: Sequence[str]) -> str:
    return f"INSERT INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"


def _insert(store: Store, bill: Bill) -> None:
    fields = asdict(bill) | {"holds": _sort(bill)}
    fields["notes"] = msgspec.json.encode(bill.notes).decode()
    piece = store.db.execute(_insert_sql("bill_pieces", _PIECE), fields).lastrowid
    store.db.executemany(
        _insert_sql("bill_rows", ("piece", *_LINE)),
        (
            asdict(line)
            | {"piece": piece, "amount": None if line.amount is None else f"{line.amount:f}"}
            for line in bill.lines
        ),
    )
