"""The role of a store that keeps what closed months looked like.

A frozen object has a random id and named parts, each of them compressed JSON. A day of billed calls
is one object, with an array for each column, so a query reads only the columns that it needs. Only
an erasure or `prune --forget` changes an object, and neither changes an amount.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import msgspec

from tokenbook.ledger.database import LocalDatabase
from tokenbook.ledger.query import BILLED_ONLY, Query
from tokenbook.model.call import BILLED, FIELD_DIMENSIONS
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import DAY_MS
from tokenbook.wire.compression import load_zstd

MINUTE, TAGS = "utc_minute", "tags"
# The fields that have one value for all billed calls, and so are not kept.
CONSTANT_FIELDS = {"billing": BILLED, "list_status": None}
KEY_COLUMNS = (MINUTE, *(name for name in FIELD_DIMENSIONS if name not in CONSTANT_FIELDS), TAGS)
SUM_COLUMNS = ("calls", "cost_nanos")
_DAY_PREFIX = "day-"


class FrozenStore(ABC, LocalDatabase):
    """Use it through the functions of this module."""

    @abstractmethod
    def frozen_ids(self) -> list[str]: ...

    @abstractmethod
    def read_frozen(self, id_: str, names: Collection[str] = ()) -> dict[str, bytes]:
        """Return the named parts of an object, or all of them."""

    @abstractmethod
    def write_frozen(self, id_: str, parts: Mapping[str, bytes]) -> None:
        """Add or replace parts, all or none. Call it inside `writing`."""

    @abstractmethod
    def delete_frozen(self, id_: str) -> None:
        """Call it inside `writing`."""

    @abstractmethod
    def compressed_columns(self, queries: list[Query]) -> Iterable[dict[str, bytes]]:
        """Yield `KEY_COLUMNS` and `SUM_COLUMNS` for each query's calls. Equal keys may merge."""


def compress(json: bytes) -> bytes:
    return bytes(load_zstd().compress(json, level=1))


def pack(value: object) -> bytes:
    return compress(msgspec.json.encode(value))


def read_parts(
    store: FrozenStore, id_: str, names: Collection[str], shape: Any = Any
) -> dict[str, Any]:
    zstd, parts = load_zstd(), store.read_frozen(id_, names)
    try:
        return {n: msgspec.json.decode(zstd.decompress(parts[n]), type=shape) for n in names}
    except (KeyError, zstd.ZstdError, msgspec.DecodeError):
        raise LedgerError(
            f"A closed month cannot be read: {id_} in the table frozen_parts is missing or "
            "damaged. Restore a backup that was made after the month was closed."
        ) from None


def new_id(prefix: str) -> str:
    return prefix + os.urandom(8).hex()


def freeze_days(store: FrozenStore, days: list[int]) -> dict[int, str]:
    """Store the billed calls of these UTC days, numbered from the epoch. Return each day's id."""
    ids = {day: new_id(f"{_DAY_PREFIX}{day}-") for day in days}
    queries = [Query((), (BILLED_ONLY,), start_ms=d * DAY_MS, end_ms=(d + 1) * DAY_MS) for d in ids]
    for id_, columns in zip(ids.values(), store.compressed_columns(queries), strict=True):
        with store.writing():
            store.write_frozen(id_, columns)
    return ids


def frozen_day_ids(store: FrozenStore) -> list[str]:
    return [id_ for id_ in store.frozen_ids() if id_.startswith(_DAY_PREFIX)]


def rewrite_days(
    store: FrozenStore,
    names: Collection[str],
    change: Callable[[dict[str, list[Any]]], bool],
    apply: bool,
) -> set[str]:
    """Let `change` edit these columns of every frozen day. Return the ids of those it changed."""
    changed = set()
    for id_ in frozen_day_ids(store):
        if change(columns := read_parts(store, id_, names)):
            changed.add(id_)
            if apply:
                with store.writing():
                    store.write_frozen(id_, {name: pack(columns[name]) for name in names})
    return changed


def copy_frozen(source: FrozenStore, target: FrozenStore, skip: Collection[str] = ()) -> None:
    for id_ in set(source.frozen_ids()).difference(skip):
        with target.writing():
            target.write_frozen(id_, source.read_frozen(id_))
