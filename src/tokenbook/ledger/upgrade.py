"""Decodes stored records, and upgrades those that were written in record format 1.

Format 1 hid some facts inside other values: a letter in the id, a cost in the revision, a budget's
name in an error message. This is the only module that knows those conventions, and the text that
it matches is the text of that release. Journals, exports, clients' reports and the records that a
store keeps are upgraded as they are decoded. A store's rows are upgraded once, with its schema.
"""

import ast
import re
import sqlite3
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenbook.ledger.rows import CALL_COLUMNS, COLUMN_NAMES, from_columns, to_columns
from tokenbook.model.call import FIRST_RESULT, Call, Charge, NoChargeReason
from tokenbook.model.merge import Row
from tokenbook.model.money import to_nanos

_LAST_SQLITE_SCHEMA = 9
# A client's result had the revision FIRST_RESULT + cost * 1024 + the client's own revision.
_REVISIONS_PER_NANO = 1024
# `reprice` added this to the `repriced` count of a client's record.
_CORRECTION_STEP = 1000
_NO_CHARGE_SOURCES: dict[str | None, NoChargeReason] = {
    "free": "free",
    "in the stated price": "stated",
}
# A budget's name was written with repr().
_BUDGET = r"""the budget ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_OVER_LIMIT = re.compile(rf"{_BUDGET}.* of \$(\d{{1,10}}(?:\.\d{{1,9}})?) is spent")
_HELD_UNDER = re.compile(rf".*, so it cannot be held under {_BUDGET}")
# An export cannot hold a larger number.
_MAX_LIMIT_NANOS = 2**53 - 1


class RecordV1(Call, frozen=True, gc=False, tag=1):
    """A record in format 1, whose newer fields have not been filled in yet."""


# The type to decode a record of either format as. Pass the result to `upgrade_record`.
AnyRecord = Call | RecordV1
_RECORD = msgspec.json.Decoder(AnyRecord)
_RECORDS = msgspec.json.Decoder(tuple[AnyRecord, ...])


def decode_record(json: bytes | str) -> Call:
    return upgrade_record(_RECORD.decode(json))


def decode_records(json: bytes | str) -> tuple[Call, ...]:
    """Decode a JSON array of records."""
    return tuple(map(upgrade_record, _RECORDS.decode(json)))


def upgrade_record(record: Call) -> Call:
    return Call(**asdict(record) | _new_fields(record)) if type(record) is RecordV1 else record


def _new_fields(old: Call) -> dict[str, Any]:
    fields = {"client_reported": _is_client_reported(old), "charges": _upgrade_charges(old.charges)}
    return fields | _ordering_fields(old) | _rejection_fields(old)


def _is_client_reported(old: Call) -> bool:
    return old.id[11:12] == "k"


def _ordering_fields(old: Call) -> dict[str, Any]:
    nanos, revision, corrections, repriced = None, old.revision, 0, old.repriced
    if _is_client_reported(old):
        corrections, repriced = divmod(repriced, _CORRECTION_STEP)
        # Spans, and the server's own records of rejected and lost calls, were never packed.
        if old.source in ("track", "record") and revision > FIRST_RESULT:
            nanos, revision = divmod(revision - FIRST_RESULT, _REVISIONS_PER_NANO)
    return {
        "reported_nanos": nanos,
        "revision": revision,
        "corrections": corrections,
        "repriced": repriced,
    }


def _rejection_fields(old: Call) -> dict[str, Any]:
    """Parse a rejection's note. A client may have written it, and no text may stop an upgrade."""
    fields: dict[str, Any] = {}
    note, match = old.usage_note or "", None
    if old.error in ("budget_exceeded", "budget_busy") and (match := _OVER_LIMIT.match(note)):
        if (limit := to_nanos(Decimal(match[2]))) > _MAX_LIMIT_NANOS:
            return {}
        fields["rejected_limit_nanos"] = limit
    elif old.error == "budget_unpriced":
        match = _HELD_UNDER.match(note)
        fields["unpriced_model"] = old.model if " has no price" in note else None
    try:
        # Encoding fails for a lone surrogate, which no store can hold.
        return fields | {"rejected_by": match and ast.literal_eval(match[1]).encode().decode()}
    except (SyntaxError, ValueError):
        return {}


def _upgrade_charges(charges: tuple[Charge, ...]) -> tuple[Charge, ...]:
    # The rate tells these lines from those of a configured price whose `source` says "free".
    return tuple(
        replace(line, no_charge_reason=_NO_CHARGE_SOURCES[line.source])
        if line.source in _NO_CHARGE_SOURCES and line.rate == 0
        else line
        for line in charges
    )


def may_need_upgrade(record_id: str, text: str) -> str:
    """An SQL condition, for either store. `text` must include the record's charges and error."""
    phrases = ("budget_", *(f'"{source}"' for source in _NO_CHARGE_SOURCES))
    tests = (f"instr({text}, '{phrase}') > 0" for phrase in phrases)
    return f"(substr({record_id}, 12, 1) = 'k' OR {' OR '.join(tests)})"


def upgrade_sqlite_rows(db: sqlite3.Connection, schema_version: int) -> None:
    """Fill in the new columns of `call_rows`. No total changes, so the rollups stay valid."""
    if schema_version > _LAST_SQLITE_SCHEMA:
        return
    in_row = may_need_upgrade("id", "charges || ifnull(error, '')")
    in_records = "SELECT call_id FROM merged_records WHERE " + may_need_upgrade("id", "''")
    sql = f"SELECT rowid FROM call_rows WHERE {in_row} OR id IN ({in_records})"
    for (rowid,) in db.execute(sql).fetchall():
        stored = db.execute(f"SELECT {CALL_COLUMNS} FROM call_rows WHERE rowid = ?", (rowid,))
        call = from_columns(stored.fetchone())
        # A merged row has the id of one record, and the revision and the cost of another.
        records = db.execute("SELECT record FROM merged_records WHERE call_id = ?", (call.id,))
        figures = call
        for record in (_RECORD.decode(json) for (json,) in records):
            if (record.revision, record.repriced) == (call.revision, call.repriced):
                figures = record
        fields = _new_fields(call) | _ordering_fields(figures)
        columns = dict(zip(COLUMN_NAMES, to_columns(Row(replace(call, **fields))), strict=True))
        assignments = ", ".join(f"{name} = :{name}" for name in fields)
        db.execute(f"UPDATE call_rows SET {assignments} WHERE id = :id", columns)
