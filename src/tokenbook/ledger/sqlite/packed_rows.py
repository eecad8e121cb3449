"""Selects most of a row as one JSON array. Python takes twice as long to fetch it by column."""

from typing import Any

import msgspec

from tokenbook.ledger.rows import call_from
from tokenbook.model.call import Call

_FIELDS = Call.__struct_fields__
# JSON cannot hold bytes, and would have to escape the texts that are JSON themselves.
_APART = ("tags", "charges", "raw_usage_json", "prefixes", "marks")
_PACKED = ", ".join("0" if name in _APART else name for name in _FIELDS)
PACKED_COLUMNS = f"json_array({_PACKED}), {', '.join(_APART)}, lineage"
_TAGS, _CHARGES, _USAGE, _PREFIXES, _MARKS = map(_FIELDS.index, _APART)
_decode = msgspec.json.Decoder().decode


def unpack(packed: tuple[Any, ...]) -> Call:
    """Take the values of PACKED_COLUMNS."""
    row = _decode(packed[0])
    _, row[_TAGS], row[_CHARGES], row[_USAGE], row[_PREFIXES], row[_MARKS], _ = packed
    return call_from(row)
