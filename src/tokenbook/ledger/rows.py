"""A row of the ledger as the columns of `call_rows`, and back."""

from collections.abc import Iterable
from typing import Any

import msgspec

from tokenbook.core.call import Call, Charge
from tokenbook.core.merge import Row

# How a row's records are found again; the migration describes the `lineage` column.
OWN_RECORD, OWN_RECORD_WITHOUT_ACCOUNT, MERGED = range(3)

_FIELDS = Call.__struct_fields__
_TAGS, _CHARGES, _CREATES, _RETOLD = map(_FIELDS.index, ("tags", "charges", "creates", "retold"))
NAMES = (*_FIELDS, "assumed_nanos", "lineage")
COLUMNS = ", ".join(NAMES)
IN_LIST = "IN (SELECT value FROM json_each(:value))"

encode = msgspec.json.Encoder().encode
CHARGE_LINES = msgspec.json.Decoder(tuple[Charge, ...])


def json_list(values: Iterable[str | None]) -> str:
    return encode(list(filter(None, values))).decode()


def to_columns(row: Row) -> list[Any]:
    call = row.call
    columns = list(msgspec.structs.astuple(call))
    columns[_TAGS] = encode(call.tags).decode() if call.tags else "{}"
    columns[_CHARGES] = encode(call.charges).decode()
    columns[_CREATES], columns[_RETOLD] = int(call.creates), int(call.retold)
    lineage = OWN_RECORD if not row.records else OWN_RECORD_WITHOUT_ACCOUNT
    columns.append(call.assumed_nanos or None)
    columns.append(MERGED if len(row.records) > 1 else lineage)
    return columns


def from_columns(columns: tuple[Any, ...]) -> Call:
    fields = dict(zip(_FIELDS, columns, strict=False))
    fields["tags"] = msgspec.json.decode(columns[_TAGS])
    fields["charges"] = CHARGE_LINES.decode(columns[_CHARGES])
    fields["creates"], fields["retold"] = bool(columns[_CREATES]), bool(columns[_RETOLD])
    return Call(**fields)
