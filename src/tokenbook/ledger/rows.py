"""Converts between the ledger's rows and the columns of the table `call_rows`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from tokenbook.model.call import Call, Charge
from tokenbook.model.estimate import EstimateBasis
from tokenbook.model.merge import Row
from tokenbook.model.usage import CostStatus

# Values of the column `lineage`, which says where a row's records are. See 0001_calls.sql.
OWN_RECORD, OWN_RECORD_WITHOUT_ACCOUNT, MERGED = range(3)
_LINEAGE_BY_RECORDS = {0: OWN_RECORD, 1: OWN_RECORD_WITHOUT_ACCOUNT}

_FIELDS = Call.__struct_fields__
_TAGS, _CHARGES, _BASIS = map(_FIELDS.index, ("tags", "charges", "likely_basis"))
_FLAGS = [_FIELDS.index(name) for name, kind in Call.__annotations__.items() if kind is bool]
DERIVED_COLUMNS = ("assumed_nanos", "assumed_tokens", "lineage")
COLUMN_NAMES = (*_FIELDS, *DERIVED_COLUMNS)
COLUMNS = ", ".join(COLUMN_NAMES)
CALL_COLUMNS = ", ".join(_FIELDS)

# Besides the user and the tags, the fields whose text can come from the caller.
FREE_TEXT = ("session", "feature", "key", "client", "endpoint", "usage_note", "rejected_by")
# A 64-bit hash and a detail. `retention/tombstones.py` explains them.
Tombstone = tuple[int, int]

_ENCODER = msgspec.json.Encoder()
encode = _ENCODER.encode
CHARGE_LINES = msgspec.json.Decoder(tuple[Charge, ...])
_decode = msgspec.json.Decoder().decode
_decode_basis = msgspec.json.Decoder(EstimateBasis).decode


class RawCharge(msgspec.Struct, array_like=True, gc=False):
    """A stored Charge whose rate and source are not parsed, which makes bulk reads faster."""

    model: str | None
    kind: str
    quantity: int
    context_tokens: int
    rate: msgspec.Raw
    source: msgspec.Raw
    cost_nanos: int | None
    no_charge_reason: str | None = None


decode_raw_charges = msgspec.json.Decoder(list[RawCharge]).decode


def json_list(values: Iterable[str | None]) -> str:
    return encode(list(filter(None, values))).decode()


def _json_texts(values: Iterable[object]) -> list[str]:
    return _ENCODER.encode_lines(values).decode().split("\n")[:-1]


def columns_of(rows: Sequence[Row]) -> list[Sequence[Any]]:
    """Return the values of each column in COLUMN_NAMES, or nothing if there are no rows."""
    if not rows:
        return []
    calls = [row.call for row in rows]
    columns: list[Sequence[Any]] = list(zip(*map(msgspec.structs.astuple, calls), strict=True))
    columns[_TAGS], columns[_CHARGES] = _json_texts(columns[_TAGS]), _json_texts(columns[_CHARGES])
    columns[_BASIS] = [basis and encode(basis).decode() for basis in columns[_BASIS]]
    for flag in _FLAGS:
        columns[flag] = list(bytes(columns[flag]))  # As 0 and 1.
    return [
        *columns,
        [call.assumed_nanos or None for call in calls],
        [call.assumed_tokens or None for call in calls],
        [_LINEAGE_BY_RECORDS.get(len(row.records), MERGED) for row in rows],
    ]


def to_columns(row: Row) -> list[Any]:
    return [values[0] for values in columns_of([row])]


def from_columns(columns: Sequence[Any]) -> Call:
    return call_from(list(columns[: len(_FIELDS)]))


def call_from(values: list[Any]) -> Call:
    """Take the values of CALL_COLUMNS. The list is changed."""
    values[_TAGS] = _decode(values[_TAGS])
    values[_CHARGES] = CHARGE_LINES.decode(values[_CHARGES])
    if values[_BASIS]:
        values[_BASIS] = _decode_basis(values[_BASIS])
    for flag in _FLAGS:
        values[flag] = values[flag] != 0
    return Call(*values)


def row_from(call: Call, lineage: int, merged: Callable[[str], tuple[Call, ...]]) -> Row:
    """Rebuild a row. `merged` looks up the records of a row that has several, by its id."""
    if lineage == OWN_RECORD_WITHOUT_ACCOUNT:
        return Row(call, (msgspec.structs.replace(call, account=None),))
    return Row(call, merged(call.id) if lineage == MERGED else ())


def records_of(rows: Iterable[Row]) -> list[Call]:
    """List the records that the rows were merged from."""
    return [record for row in rows for record in row.records or (row.call,)]


class RepriceEntry(msgspec.Struct, frozen=True, gc=False):
    """What one run of `reprice` did to one call. The fields are the table's columns, in order."""

    changed_ms: int
    call_id: str
    old_cost_nanos: int | None
    new_cost_nanos: int | None
    old_cost_status: CostStatus
    new_cost_status: CostStatus
    old_charges: tuple[Charge, ...]

    def to_columns(self) -> tuple[Any, ...]:
        return *msgspec.structs.astuple(self)[:-1], encode(self.old_charges).decode()

    @classmethod
    def from_columns(cls, columns: tuple[Any, ...]) -> "RepriceEntry":
        return msgspec.structs.replace(cls(*columns), old_charges=CHARGE_LINES.decode(columns[-1]))
