"""Reads columns from the call rows. Each pass over the rows costs as much as five columns."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenbook.ledger.rows import RawCharge, encode
from tokenbook.ledger.sql import COUNTED, PER_CALL, TAG_NAMES, at_times
from tokenbook.ledger.sqlite.hourly_rollups import TimeBlock
from tokenbook.ledger.sqlite.sql import SqliteBuilder
from tokenbook.ledger.sqlite.threads import Select, select_in_threads
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.periods import SLOT_MS

# The column of times, in milliseconds since the start of the block.
TIME = "time"
# Calls of one millisecond are in no order here. Entry n is how far from n the nth call by id is.
ID_ORDER = "id.order"
# The number of charge lines of each call. The other line columns have an entry for each line.
LINE_COUNT = "line.count"
# The line's model, kind and basis, as JSON.
LINE_NAME = "line.name"
LINE_NUMBERS = (LINE_COUNT, "line.quantity", "line.context", "line.cost")
# Like LINE_NAME, with the line's rate and source too. Few queries need it, so it is built apart.
LINE_PRICE = "line.price"

Numbers = NDArray[Any]


class Coded(NamedTuple):
    """A column of text: the index of each value among `words`, which may have repeats."""

    indexes: Numbers
    words: list[Any]


Columns = dict[str, Numbers | Coded]

_NUMBERS = {TIME: "time_ms - :start", **PER_CALL}
_NAMING = "model", "kind", "no_charge_reason"
_LINE_KEYS = {LINE_NAME: attrgetter(*_NAMING), LINE_PRICE: attrgetter(*_NAMING, "rate", "source")}
_CHARGES, _TAGS = "charges", "tags"
_CALLS_FOR_THREADS = 20_000


class _Line(RawCharge):
    """Its rate and source are text, so that they can be part of a key."""

    rate: str | int | None  # type: ignore[assignment]
    source: str | None  # type: ignore[assignment]


_LINES = msgspec.json.Decoder(list[tuple[_Line, ...]])


class _Indexes(dict[Any, int]):
    def __missing__(self, value: Any) -> int:
        self[value] = index = len(self)
        return index


def index_distinct(values: Iterable[Any]) -> Coded:
    indexes = _Indexes()
    return Coded(np.fromiter(map(indexes.__getitem__, values), np.int32), list(indexes))


def read_blocks(
    ledger: sqlite3.Connection, wanted: Mapping[TimeBlock, Collection[str]]
) -> Iterator[tuple[TimeBlock, Columns]]:
    """Yield the named columns of each block, as this connection's snapshot has them.

    Other columns that come at no cost are yielded with them.
    """
    in_block = "time_ms >= :start AND time_ms < :end"
    selects = [_select(*block[:2], in_block, names) for block, names in wanted.items()]
    is_large = len(wanted) > 1 and sum(block.calls for block in wanted) > _CALLS_FOR_THREADS
    rows = select_in_threads(ledger, selects, bytes.decode) if is_large else [None] * len(wanted)
    for (block, names), select, early in zip(wanted.items(), selects, rows, strict=True):
        is_current = early and early[0] == block.version
        _, *texts = early if early and is_current else ledger.execute(*select).fetchone()
        yield block, _columns(names, texts)


def read_calls_at(
    ledger: sqlite3.Connection, times_ms: Iterable[int], names: Collection[str]
) -> Columns:
    """Return the columns of the calls that began at these moments. TIME is since the epoch."""
    _, *texts = ledger.execute(*_select(0, 0, at_times(times_ms), names)).fetchone()
    return _columns(names, texts)


def _sources(names: Collection[str]) -> list[str]:
    """List what must be selected for these columns."""
    sources = []
    for name in names:
        if name == TAG_NAMES or name.startswith(TAG_PREFIX):
            sources.append(_TAGS)
        elif name in LINE_NUMBERS or name in _LINE_KEYS:
            sources.append(_CHARGES)
        else:
            sources += [name, TIME] if name == ID_ORDER else [name]
    return sorted(set(sources))


def _select(start_ms: int, end_ms: int, condition: str, names: Collection[str]) -> Select:
    """Select the span's version, and then each source as one text, in order of time."""
    builder = SqliteBuilder("")

    def joined(source: str) -> str:
        if source == _CHARGES:
            return "'[' || ifnull(group_concat(charges), '') || ']'"
        value = "id" if source == ID_ORDER else _NUMBERS.get(source) or builder.column(source)
        return f"json_group_array({value})"

    slots = f"slot >= :start / {SLOT_MS} AND slot < :end / {SLOT_MS} AND calls > 0"
    values = ", ".join(map(joined, _sources(names)))
    return (
        f"SELECT (SELECT sum(stamp) FROM call_slots WHERE {slots}), {values} "
        f"FROM call_rows INDEXED BY call_rows_by_time WHERE {condition} AND {COUNTED}",
        builder.parameters | {"start": start_ms, "end": end_ms},
    )


def _columns(names: Collection[str], texts: list[str]) -> Columns:
    columns: Columns = {}
    by_source = dict(zip(_sources(names), texts, strict=True))
    for source, text in by_source.items():
        if source == _CHARGES:
            columns |= _line_columns(text, names)
        elif source == _TAGS:
            columns |= _tag_columns(_coded(text), names)
        elif source == ID_ORDER:
            columns[source] = _id_order(by_source[TIME], text)
        else:
            columns[source] = _numbers(text) if source in _NUMBERS else _coded(text)
    return columns


def _repeats(array: str) -> tuple[Any, int] | None:
    """Return the value and its count, if a JSON array has one value throughout, as many do."""
    first = array[1 : array.find(",") + 1]
    count = (len(array) - 1) // (len(first) or len(array))
    if count > 1 and array.startswith(first * 2, 1) and array[1:-1] == (first * count)[:-1]:
        with suppress(msgspec.DecodeError):  # The comma was inside a text.
            return msgspec.json.decode(first[:-1]), count
    return None


def _numbers(array: str) -> Numbers:
    if same := _repeats(array):
        return np.full(same[1], same[0], np.int64)
    return np.fromstring(array[1:-1], np.int64, sep=",")


def _coded(array: str) -> Coded:
    if same := _repeats(array):
        return Coded(np.zeros(same[1], np.int32), [same[0]])
    return index_distinct(msgspec.json.decode(array))


def _id_order(times: str, ids: str) -> Numbers:
    keys = list(zip(msgspec.json.decode(times), msgspec.json.decode(ids), strict=True))
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.int64) - np.arange(len(keys))


def _tag_columns(tags: Coded, names: Collection[str]) -> Columns:
    """Many calls have the same tags, which are then decoded once."""
    decoded = msgspec.json.decode(f"[{','.join(text or '{}' for text in tags.words)}]")
    indexes, lists = index_distinct(map(tuple, decoded))
    words = [encode(each).decode() for each in lists]
    columns: Columns = {TAG_NAMES: Coded(indexes.take(tags.indexes), words)}
    for name in names:
        if (tag := name.removeprefix(TAG_PREFIX)) != name:
            columns[name] = Coded(tags.indexes, [own.get(tag) for own in decoded])
    return columns


def _line_columns(charges: str, names: Collection[str]) -> Columns:
    """This keeps no tuple or list for each line, which would make the garbage collector run."""
    calls = _LINES.decode(charges)
    lines = list(chain.from_iterable(calls))
    numbers = (
        map(len, calls),
        [line.quantity for line in lines],
        [line.context_tokens for line in lines],
        [line.cost_nanos or 0 for line in lines],
    )
    arrays = (np.fromiter(each, np.int64) for each in numbers)
    columns: Columns = dict(zip(LINE_NUMBERS, arrays, strict=True))
    unpriced = [place for place, line in enumerate(lines) if line.cost_nanos is None]
    for name in _LINE_KEYS.keys() & names:
        indexes, keys = index_distinct(map(_LINE_KEYS[name], lines))
        indexes[unpriced] += len(keys)
        words = [_line_word(key, basis) for basis in (None, "unpriced") for key in keys]
        columns[name] = Coded(indexes, words)
    return columns


def _line_word(key: tuple[Any, ...], basis: str | None) -> str:
    model, kind, no_charge_reason, *price = key
    return encode((model, kind, basis or no_charge_reason or "rate", *price)).decode()
