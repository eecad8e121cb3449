"""Groups, sums and ranks arrays."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tokenbook.ledger.reader import TOTAL_TOO_LARGE
from tokenbook.ledger.sqlite.column_cache import Table
from tokenbook.ledger.sqlite.column_reading import Numbers
from tokenbook.model.errors import LedgerError

# Returns a column of some rows, by its name.
ColumnOf = Callable[[str], Numbers]
# The times of a group's first and last call. For a call, both are its own.
FIRST, LAST = "time.first", "time.last"
# A column of zeros, which every grouped table has so that its length is known.
ROWS = "rows"
# Up to this many possible keys, a lookup table is faster than a sort.
_DENSE_KEYS = 2**22


def _number_keys(keys: Numbers) -> tuple[Numbers, Numbers]:
    """Return the distinct keys in order, and the index of each key among them."""
    size = int(keys.max(initial=0)) + 1
    if size > _DENSE_KEYS:
        return np.unique(keys, return_inverse=True)
    seen = np.zeros(size, bool)
    seen[keys] = True
    distinct = np.flatnonzero(seen)
    if len(distinct) == size:
        return distinct, keys
    indexes = np.empty(size, np.intp)
    indexes[distinct] = np.arange(len(distinct))
    return distinct, indexes.take(keys)


def group_by(columns: Sequence[Numbers]) -> tuple[Numbers, list[Numbers]]:
    """Return each row's group number, and for each column, its value in each group."""
    distinct, groups = _number_keys(columns[0].astype(np.intp))
    values = [distinct]
    for column in columns[1:]:
        size = int(column.max(initial=0)) + 1
        groups *= size
        groups += column
        distinct, groups = _number_keys(groups)
        values = [*(earlier[distinct // size] for earlier in values), distinct % size]
    return groups, values


def sum_by_group(values: Numbers, groups: Numbers, size: int) -> Numbers:
    if values.dtype == np.int64 and np.abs(values).sum(dtype=float) >= 2**63 * 0.99:
        raise LedgerError(TOTAL_TOO_LARGE)
    sums = np.zeros(size, np.int64)
    filled = np.count_nonzero(values)
    if filled and size == 1:
        sums[0] = values.sum(dtype=np.int64)
    elif filled:
        if filled < len(values) // 8:
            indexes = np.flatnonzero(values != 0)
            values, groups = values[indexes], groups[indexes]
        # Work in chunks, so that the widened copy stays in the processor's cache.
        for start in range(0, len(values), 2**15):
            chunk = slice(start, start + 2**15)
            np.add.at(sums, groups[chunk], values[chunk].astype(np.int64))
    return sums


def number_groups(column: ColumnOf, by: Sequence[str]) -> tuple[Numbers, Table]:
    """Return each row's group number, and the groups in the order of their codes."""
    groups, codes = group_by([column(name) for name in by or [ROWS]])
    return groups, dict(zip(by, codes, strict=False)) | {ROWS: np.zeros(len(codes[0]), np.uint8)}


def grouped(column: ColumnOf, by: Sequence[str], measures: Iterable[str]) -> Table:
    """Sum rows by group. The result can be grouped again, with others."""
    groups, table = number_groups(column, by)
    size = len(table[ROWS])
    for name in measures:
        if name in (FIRST, LAST):
            table[name] = np.full(size, np.iinfo(np.int64).max if name == FIRST else 0)
            extreme = np.minimum if name == FIRST else np.maximum
            extreme.at(table[name], groups, column(name).astype(np.int64, copy=False))
        else:
            table[name] = sum_by_group(column(name), groups, size)
    return table


def joined(tables: Sequence[Table]) -> ColumnOf:
    return lambda name: np.concatenate([table[name] for table in tables])


def leaders(keys: Sequence[Numbers], count: int) -> Numbers:
    """Return the indexes of the `count` largest by one key after the other, and of any ties."""
    ahead, tied = [], np.arange(len(keys[0]))
    for key in keys:
        if not 0 < count < len(tied):
            break
        values = key if len(tied) == len(key) else key[tied]
        cut = values.max()
        # Partitioning is slow if most values are equal.
        if np.count_nonzero(values == cut) < count:
            cut = np.partition(values, -count)[-count]
        ahead.append(tied[values > cut])
        count, tied = count - len(ahead[-1]), tied[values == cut]
    return np.concatenate([*ahead, tied])


def ranked(
    keys: Sequence[Numbers], count: int, names: Callable[[Numbers], Iterable[str]]
) -> Numbers:
    """Return the indexes of the largest, in order. Ties go by name, since codes can vary."""
    chosen = leaders(keys, count)
    negated = ((-key[chosen].astype(np.int64)).tolist() for key in keys)
    ranks = list(zip(*negated, names(chosen), strict=True))
    return chosen[sorted(range(len(chosen)), key=ranks.__getitem__)[:count]]
