"""Writes and reads the lines of tokenbook's JSONL export.

Each line is one call: its public fields, and under `ledger` the records that restore it. Restored
calls are not priced again, and restoring a line twice changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenbook.ledger.retention.tombstones import read_tombstones
from tokenbook.ledger.rows import RepriceEntry
from tokenbook.ledger.upgrade import AnyRecord, upgrade_record
from tokenbook.model.call import DEFAULT_ACCOUNT, JSON_FIELDS, PUBLIC_FIELDS, Call
from tokenbook.model.errors import InputError
from tokenbook.model.merge import Row, lost_record
from tokenbook.model.periods import parse_call_time_ms
from tokenbook.wire.decoding import ABSENT, BAD_JSON

FORMAT_VERSION = 1
# Far above any real number, and low enough that the store's sums cannot overflow.
_MAX_NUMBER = 2**53
_PUBLIC = (*PUBLIC_FIELDS, "charges", "raw_usage")


class ExportedCall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The `ledger` part of an exported line."""

    # The records that merge into the call.
    records: Sequence[AnyRecord]
    reprices: Sequence[RepriceEntry] = ()
    # Records of finished batch jobs. They are not calls, so they are attached to one.
    settled: Sequence[AnyRecord] = ()


class _Version(msgspec.Struct, gc=False):
    tokenbook: msgspec.Raw = ABSENT


class _Line(msgspec.Struct, gc=False):
    ledger: ExportedCall


_IN_FLIGHT = "the call was in flight when it was exported"
_VERSION = msgspec.json.Decoder(_Version)
_LINE = msgspec.json.Decoder(_Line)
_FIELDS = msgspec.json.Decoder(dict[str, Any])
_encode = msgspec.json.Encoder().encode


_ExportLine = msgspec.defstruct("_ExportLine", ("tokenbook", *JSON_FIELDS, "ledger"), gc=False)


def export_line(
    row: Row, reprices: Sequence[RepriceEntry], settled: Sequence[Call]
) -> msgspec.Struct:
    kept = ExportedCall(row.records or (row.call,), reprices or (), settled or ())
    return _ExportLine(FORMAT_VERSION, *row.call.json_values(), kept)


def is_exported(line: bytes) -> bool:
    """Return whether this line claims to be from an export. Never raises."""
    try:
        return b'"tokenbook"' in line and _VERSION.decode(line).tokenbook != ABSENT
    except BAD_JSON:
        return line.startswith(b'{"tokenbook":')


def restore(line: bytes) -> ExportedCall:
    """Parse a line. Raises InputError if it is damaged, edited, or from a newer tokenbook."""
    try:
        public = _FIELDS.decode(line)
        _check_version(public.get("tokenbook"))
        stored = _LINE.decode(line).ledger
        records = list(map(upgrade_record, stored.records))
        settled = tuple(map(upgrade_record, stored.settled))
        for record in (*records, *settled):
            _check_record(record)
        for change in stored.reprices:
            _check_numbers(change)
        _check_agreement(public, records)
    except BAD_JSON as error:
        raise InputError(f"this line of an export is damaged: {error}") from None
    # The journal was not exported, so a call that was in flight would never finish here.
    records = [lost_record(r, _IN_FLIGHT) if r.writer else r for r in records]
    return ExportedCall(records, stored.reprices, settled)


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise InputError("`tokenbook` is not the number of an export format")
    if version > FORMAT_VERSION:
        problem = f"a newer tokenbook exported this, in format {version}"
        raise InputError(f"{problem}; upgrade tokenbook to import it")


def _check_record(record: Call) -> None:
    if not (record.id and record.id.isprintable()):
        raise _edited_error("a record has no usable id")
    _check_numbers(record)
    times = record.time_ms, record.recorded_ms, record.price_time_ms or record.time_ms
    if any(parse_call_time_ms(time_ms) != time_ms for time_ms in times):
        raise _edited_error("a record's time cannot be a call's time")
    _check_tombstones(record)
    for line in (*record.charges, *(record.likely_basis.items if record.likely_basis else ())):
        _check_numbers(line)
    if record.likely_nanos is not None and record.likely_nanos < (record.cost_nanos or 0):
        raise _edited_error("a record's likely cost is less than its cost")
    if (record.cost_nanos or 0) != sum(charge.cost_nanos or 0 for charge in record.charges):
        raise _edited_error("a record's cost is not the sum of its charges")
    if (record.cost_nanos is None) != (record.cost_status == "unknown"):
        raise _edited_error("a record's cost does not match its status")


def _check_tombstones(record: Call) -> None:
    try:
        tombstones = read_tombstones(record)
    except (ValueError, msgspec.DecodeError):
        raise _edited_error("a record's tombstones cannot be read") from None
    if not all(-(2**63) <= digest < 2**63 and 0 <= detail < 2**63 for digest, detail in tombstones):
        raise _edited_error("a record's tombstones are out of range")
    if record.summarizes is not None and not 0 < record.summarizes <= len(tombstones):
        raise _edited_error("a summary lacks a tombstone for some of its calls")


def _check_numbers(fields: msgspec.Struct) -> None:
    for value in msgspec.structs.astuple(fields):
        if type(value) is int and not 0 <= value < _MAX_NUMBER:
            raise _edited_error(f"{str(value)[:30]} is out of range")


def _check_agreement(public: dict[str, Any], records: Sequence[Call]) -> None:
    """Reject a line whose public fields were edited, since only its records are restored.

    A field may match any record. The merge is not run, because its rules may have changed since.
    """
    if not records:
        raise _edited_error("it has no records")
    unexplained = [name for name in _PUBLIC if name in public]
    for record in records:
        fields = record.to_json() | {"account": record.account or DEFAULT_ACCOUNT}
        own = _FIELDS.decode(_encode(fields))
        unexplained = [name for name in unexplained if _differ(name, public[name], own[name])]
    if unexplained:
        raise _edited_error(f"`{unexplained[0]}` differs from the records under `ledger`")


def _differ(name: str, public: object, own: object) -> bool:
    if public != own and name in ("time", "recorded_at"):  # Other tools may reformat a time.
        return parse_call_time_ms(public) != parse_call_time_ms(own)
    return public != own


def _edited_error(problem: str) -> InputError:
    return InputError(f"this line of an export has been changed: {problem}; export it again")
