"""The table of rollups: the sums of a finished day or hour, grouped by a layout's dimensions.

Writers of calls know nothing of it. A block is summed from the rows, under the version that its
hours had just before, and is never changed. `rollup_reader.py` uses it only while that version is
still theirs, so a correction of any kind can leave a block unused, but not wrong.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from tokenbook.ledger.clickhouse.client import ClickHouseClient
from tokenbook.ledger.clickhouse.hours import ALL_TIME, Hours, Span, gaps, read_hours
from tokenbook.ledger.clickhouse.sql import LATEST_ROWS, ClickHouseBuilder, integers, literal
from tokenbook.ledger.query import Query
from tokenbook.ledger.sql import BUDGET_COUNTS, COUNTED, PER_CALL, TAG_NAMES
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.periods import DAY_MS, HOUR_MS

# The dimensions of a rollup, in alphabetical order.
Layout = tuple[str, ...]
# The dimensions with few values share one layout.
COMMON: Layout = (
    "account", "api", "billing", "cost_status", "error", "feature", "finish_reason", "list_status",
    "model", "provider", "source", "status", TAG_NAMES, "tier", "usage_status",
)  # fmt: skip
# These layouts' days are kept for good. All other blocks expire, and are built again if needed.
STANDARD: tuple[Layout, ...] = COMMON, ("billing", "user")
_COLUMNS = {*COMMON, "user", "key", "tags"}
_MEASURES = PER_CALL | BUDGET_COUNTS
_NEVER = "toDateTime('2100-01-01', 'UTC')"
_KEPT_DAYS = {HOUR_MS: 2, DAY_MS: 10}
# One statement sums about this many rows, unless a single day has more.
_ROWS_AT_ONCE = 1_000_000
# A block is worth building if it has few groups, or fewer than half as many as it has calls.
_FEW_GROUPS, _MAX_GROUPS = 1000, 1_000_000


class Block(NamedTuple):
    """One row of the table. No other row ever has its id."""

    span: Span
    version: int
    id: int


def layout_for(query: Query) -> Layout | None:
    """Return the layout that can answer the query, if there is one."""
    needed = query.dimensions.difference(PERIOD_DIMENSIONS)
    if needed.issubset(COMMON):
        return COMMON
    return tuple(sorted({"billing", *needed})) if _COLUMNS.issuperset(_columns(needed)) else None


def _columns(dimensions: Iterable[str]) -> list[str]:
    """Return the columns from which these dimensions are read."""
    names = ("tags" if n == TAG_NAMES or n.startswith(TAG_PREFIX) else n for n in dimensions)
    return sorted(set(names).difference(PERIOD_DIMENSIONS))


def _within(spans: Iterable[Span]) -> str:
    joined = gaps(ALL_TIME, gaps(ALL_TIME, spans))
    return f"({' OR '.join(ClickHouseBuilder(UTC).between(*span) for span in joined) or 0})"


def _with_ids(blocks: Iterable[Block]) -> str:
    return f"id IN ({', '.join(f'{block.id:d}' for block in blocks)})"


class Rollup:
    """The blocks of one layout."""

    def __init__(self, client: ClickHouseClient, layout: Layout) -> None:
        self._client, self.layout = client, layout
        self._name = literal(msgspec.json.encode(layout).decode())
        self._keys = ", ".join(map(ClickHouseBuilder(UTC).column, layout))

    def version(self, span: Span, hours: Hours) -> int:
        """Return the version that a block must have. A release that sums differently has others."""
        return span.state(hours).version ^ _digest(self._keys)

    def blocks(self) -> list[Block]:
        sql = f"SELECT start_ms, length_ms, version, id FROM rollups WHERE layout = {self._name}"
        rows = self._client.fetch(sql)
        return [Block(Span(start, start + length), *rest) for start, length, *rest in rows]

    def has_all(self, blocks: Collection[Block]) -> bool:
        """A block that is here now has been here ever since it was listed."""
        sql = f"SELECT count() FROM rollups WHERE layout = {self._name} AND {_with_ids(blocks)}"
        return self._client.fetch(sql) == [(len(blocks),)]

    def groups(self, blocks: Iterable[Block], columns: Iterable[str]) -> str:
        """Return a source for FROM with a row for each group of these blocks."""
        return (
            f"rollups ARRAY JOIN {', '.join(columns)} "
            f"PREWHERE layout = {self._name} AND {_with_ids(blocks)}"
        )

    def is_worth_building(self, span: Span) -> bool:
        sql = f"SELECT count(), uniq(({self._keys})) FROM call_rows WHERE {_within([span])}"
        ((rows, groups),) = self._client.fetch(sql)
        return bool(groups <= max(_FEW_GROUPS, min(rows // 2, _MAX_GROUPS)))

    def build(self, spans: Sequence[Span], hours: Hours) -> None:
        """Sum these spans, which are in order. `hours` must have been read before."""
        columns, builder = _columns(self.layout), ClickHouseBuilder(UTC)
        values = ["any(tags)" if name == "tags" else name for name in columns]
        summed = self._summed(spans, [*values, *map(builder.measure, _MEASURES)])
        # A span whose calls have all been deleted is filled in, with no groups.
        arrays = (
            f"SELECT place, groupArray(fields) AS groups FROM ({summed}) GROUP BY place "
            f"ORDER BY place WITH FILL FROM 1 TO {len(spans) + 1}"
        )
        lengths = [span.end_ms - span.start_ms for span in spans]
        versions = [self.version(span, hours) for span in spans]
        fields = {
            "layout": self._name,
            "start_ms": f"{integers(span.start_ms for span in spans)}[place]",
            "length_ms": f"{integers(lengths)}[place]",
            "version": f"CAST({versions}, 'Array(UInt64)')[place]",
            "id": "rand64()",
            "expires": f"[{', '.join(map(self._expiry, lengths))}][place]",
        }
        fields |= {name: f"groups.{n}" for n, name in enumerate([*columns, *_MEASURES], 1)}
        self._client.command(
            f"INSERT INTO rollups ({', '.join(fields)}) "
            f"SELECT {', '.join(fields.values())} FROM ({arrays})"
        )

    def _expiry(self, length_ms: int) -> str:
        is_kept = length_ms == DAY_MS and self.layout in STANDARD
        return _NEVER if is_kept else f"now('UTC') + toIntervalDay({_KEPT_DAYS[length_ms]})"

    def _summed(self, spans: Sequence[Span], values: Iterable[str]) -> str:
        """Select each group's span, by its place in the list, and a tuple of the values."""
        starts, places = integers(s.start_ms for s in spans), integers(range(1, len(spans) + 1))
        return (
            f"SELECT transform(roundDown(time_ms, {starts}), {starts}, {places}, 0) AS place, "
            f"({', '.join(values)}) AS fields FROM {LATEST_ROWS} "
            f"WHERE {COUNTED} AND {_within(spans)} GROUP BY place, {self._keys}"
        )

    def current_blocks(self) -> list[Block]:
        blocks, hours = self.blocks(), read_hours(self._client, ALL_TIME)
        return [block for block in blocks if block.version == self.version(block.span, hours)]

    def wrong_blocks(self) -> set[Block]:
        """Return the blocks that would be used, and that differ from a scan of their rows."""
        builder, wrong = ClickHouseBuilder(UTC), set()
        digest = "sum(cityHash64(toString(fields)))"
        waiting, hours = set(self.current_blocks()), read_hours(self._client, ALL_TIME)
        while waiting:
            blocks = _side_by_side(waiting)
            blocks = blocks[: len(next(batches([block.span for block in blocks], hours)))]
            waiting.difference_update(blocks)
            values = self._keys, *map(builder.measure, _MEASURES)
            summed = self._summed([block.span for block in blocks], values)
            sql = f"SELECT place, {digest} FROM ({summed}) GROUP BY place"
            scanned = dict(self._client.fetch(sql))
            groups = self.groups(blocks, [*_columns(self.layout), *_MEASURES])
            rows = f"SELECT id, ({self._keys}, {', '.join(_MEASURES)}) AS fields FROM {groups}"
            stored = dict(self._client.fetch(f"SELECT id, {digest} FROM ({rows}) GROUP BY id"))
            wrong |= {b for n, b in enumerate(blocks, 1) if scanned.get(n) != stored.get(b.id)}
        # The others were replaced, or their calls were changed, during the check.
        return wrong.intersection(self.current_blocks())


@lru_cache(maxsize=256)
def _digest(keys: str) -> int:
    return xxh3_64_intdigest(repr((keys, COUNTED, _MEASURES)).encode())


def _side_by_side(blocks: Iterable[Block]) -> list[Block]:
    """Choose blocks that do not overlap, in order of time."""
    chosen: list[Block] = []
    for block in sorted(blocks):
        if not chosen or chosen[-1].span.end_ms <= block.span.start_ms:
            chosen.append(block)
    return chosen


def batches(spans: Iterable[Span], hours: Hours) -> Iterator[list[Span]]:
    """Split the spans into lists that one statement can sum."""
    batch, rows = list[Span](), 0
    for span in spans:
        own = span.state(hours).rows
        if batch and rows + own > _ROWS_AT_ONCE:
            yield batch
            batch, rows = [], 0
        batch.append(span)
        rows += own
    if batch:
        yield batch


def all_rollups(client: ClickHouseClient) -> list[Rollup]:
    names = client.fetch("SELECT DISTINCT layout FROM rollups")
    return [Rollup(client, msgspec.json.decode(name, type=Layout)) for (name,) in names]


def delete_outdated(client: ClickHouseClient, seconds: float) -> None:
    """Delete the blocks whose calls have changed, and with them any name that has been erased."""
    kept = [block for rollup in all_rollups(client) for block in rollup.current_blocks()]
    condition = f"NOT ({_with_ids(kept)})" if kept else "1"
    sql = f"ALTER TABLE rollups DELETE WHERE {condition} SETTINGS mutations_sync = 1"
    client.command(sql, seconds)


class RollupBuilder(ClickHouseBuilder):
    """Builds sums that read some blocks, and scan the rest of their period."""

    def __init__(
        self, zone: tzinfo, last_insert: int | None, rollup: Rollup, blocks: Collection[Block]
    ) -> None:
        super().__init__(zone, last_insert)
        self._rollup, self._blocks = rollup, blocks

    def sums(self, query: Query, measures: Sequence[str], condition: str = "1") -> str:
        """The condition applies only to the scan, so no call of a block may fail it."""
        columns, summed = _columns(query.dimensions), [*dict.fromkeys(("calls", *measures))]
        rest = gaps(Span(*query.span_ms), (block.span for block in self._blocks))
        stored = ", ".join(["start_ms AS time_ms", *columns, *summed])
        scanned = ", ".join(["time_ms", *columns, *map(_MEASURES.__getitem__, summed)])
        source = f"SELECT {stored} FROM {self._rollup.groups(self._blocks, [*columns, *summed])}"
        if rest:
            source += (
                f" UNION ALL SELECT {scanned} FROM {self.rows} "
                f"WHERE {COUNTED} AND {_within(rest)} AND {condition}"
            )
        source = f"({source}) WHERE {self.where(query, with_settled=True)}"
        return self.grouped(query.by, map(self.measure, ("calls", *measures)), source)

    def _per_row(self, measure: str) -> str:
        return measure
