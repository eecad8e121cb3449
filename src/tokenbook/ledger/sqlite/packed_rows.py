"""Selects most of a row as one JSON array. Python takes twice as long to fetch it by column."""

from typing import Any

import msgspec

from tokenbook.ledger.rows import COLUMN_NAMES

# JSON cannot hold bytes, and would have to escape the texts that are JSON themselves.
_APART = sorted(("tags", "charges", "raw_usage_json", "prefixes", "marks"), key=COLUMN_NAMES.index)
_PACKED = tuple(name for name in COLUMN_NAMES if name not in _APART)
PACKED_COLUMNS = f"json_array({', '.join(_PACKED)}), {', '.join(_APART)}"
_PLACES = tuple(COLUMN_NAMES.index(name) for name in _APART)
_decode = msgspec.json.Decoder().decode


def unpack(packed: tuple[Any, ...]) -> list[Any]:
    """Turn the values of PACKED_COLUMNS into those of COLUMN_NAMES."""
    values: list[Any] = _decode(packed[0])
    for number, place in enumerate(_PLACES, 1):
        values.insert(place, packed[number])
    return values
