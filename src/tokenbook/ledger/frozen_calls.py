"""Sums the frozen calls of a closed month, as a store sums its own."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from tokenbook.ledger.frozen import CONSTANT_FIELDS, MINUTE, TAGS, FrozenStore, read_parts
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.reader import Sums
from tokenbook.ledger.sqlite.column_groups import group_by, sum_by_group
from tokenbook.ledger.sqlite.column_reading import Numbers, index_distinct
from tokenbook.ledger.sqlite.sql import period_label
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.periods import MINUTE_MS, SLOT_MS

# A column as the index of each row's value, and the distinct values.
_Coded = tuple[Numbers, list[Any]]


class FrozenCalls:
    """Each column is read once. The measures are `calls`, `cost_nanos` and the cost statuses."""

    def __init__(self, store: FrozenStore, day_ids: Iterable[str]) -> None:
        self._store, self._day_ids = store, list(day_ids)
        self._numbers: dict[str, Numbers] = {}
        self._coded: dict[tuple[str, str], _Coded] = {}

    def sums(self, query: Query, measures: Sequence[str]) -> Sums:
        start, end = (-(-time_ms // MINUTE_MS) for time_ms in query.span_ms)
        minutes, zone = self._number_column(MINUTE), str(query.zone)
        kept = (minutes >= start) & (minutes < end)
        for condition in query.where:
            kept &= self._matches(condition, zone)
        rows = np.flatnonzero(kept)
        columns = [self._column(name, zone) for name in query.by]
        keys = [np.zeros(len(rows), np.intp), *(codes.take(rows) for codes, _ in columns)]
        groups, (every, *codes) = group_by(keys)
        named = zip(columns, codes, strict=True)
        labels = [[words[code] for code in own.tolist()] for (_, words), own in named]
        sums = [sum_by_group(self._measure(m).take(rows), groups, len(every)) for m in measures]
        rows_of_sums = zip(*(column.tolist() for column in sums), strict=True)
        return {tuple(group): row for row, *group in zip(rows_of_sums, *labels, strict=True)}

    def _values(self, name: str) -> Iterable[Any]:
        days = (read_parts(self._store, id_, [name])[name] for id_ in self._day_ids)
        return chain.from_iterable(days)

    def _number_column(self, name: str) -> Numbers:
        if name not in self._numbers:
            self._numbers[name] = np.fromiter(self._values(name), np.int64)
        return self._numbers[name]

    def _measure(self, name: str) -> Numbers:
        if name not in self._numbers and name not in ("calls", "cost_nanos"):
            has_status = self._matches(Filter("cost_status", (name,)), "")
            self._numbers[name] = self._number_column("calls") * has_status
        return self._number_column(name)

    def _matches(self, condition: Filter, zone: str) -> Numbers:
        codes, words = self._column(condition.dimension, zone)
        wanted = set(condition.values)
        found = [("" if word is None else str(word)) in wanted for word in words]
        return np.take(np.array(found, bool) != condition.exclude, codes)

    def _column(self, name: str, zone: str) -> _Coded:
        key = name, zone if name in PERIOD_DIMENSIONS else ""
        if key not in self._coded:
            codes, words = self._read_column(name, zone)
            # Several stored values may have one label.
            merged, labels = index_distinct(None if word == "" else word for word in words)
            self._coded[key] = merged.take(codes), labels
        return self._coded[key]

    def _read_column(self, name: str, zone: str) -> _Coded:
        if name in CONSTANT_FIELDS:
            return np.zeros(len(self._number_column(MINUTE)), np.int32), [CONSTANT_FIELDS[name]]
        if name in PERIOD_DIMENSIONS:
            slots = self._number_column(MINUTE) * MINUTE_MS // SLOT_MS
            distinct, codes = np.unique(slots, return_inverse=True)
            return codes, [period_label(name, slot, zone) for slot in distinct.tolist()]
        if name.startswith(TAG_PREFIX):
            (codes, texts), tag = self._column(TAGS, zone), name.removeprefix(TAG_PREFIX)
            return codes, [msgspec.json.decode(text).get(tag) for text in texts]
        return index_distinct(self._values(name))
