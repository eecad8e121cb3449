"""ClickHouse's dialect of the query builder."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from functools import lru_cache

from tokenbook.ledger.sql import BUDGET_COUNTS, PER_CALL, WEIGHT, WINDOW_DIMENSIONS, SqlBuilder
from tokenbook.model.call import PERIOD_DIMENSIONS
from tokenbook.model.periods import DAY_MS, HOUR_MS

# FINAL keeps only each row's highest version, whether or not its parts have been merged.
LATEST_ROWS = "call_rows FINAL"
_NUMBERS = ("status", "summarizes", "rejected_limit_nanos", *WINDOW_DIMENSIONS)
# No zone changes its offset twice within one step, and no call is later than the last second.
_STEP_SECONDS, _LAST_SECOND = 4 * 86_400, 231 * 365 * 86_400


def literal(value: str | int) -> str:
    """Quote a value. Text is sent as hex, which nothing on the way can mistake for SQL."""
    if isinstance(value, int):
        return f"{value:d}"
    return f"x'{value.encode(errors='surrogatepass').hex()}'" if value else "''"


def among(texts: Iterable[str]) -> str:
    return f"IN ({', '.join(map(literal, texts))})"


def integers(values: Iterable[int]) -> str:
    return f"CAST({list(values)}, 'Array(Int64)')"


@lru_cache(maxsize=64)
def _local_ms(zone: tzinfo) -> str:
    """Return SQL for local time by this machine's zone rules, as the server's may be older."""

    def offset_ms(second: int) -> int:
        offset = datetime.fromtimestamp(second, zone).utcoffset()
        return round(offset.total_seconds() * 1000) if offset else 0

    edges, offsets = [0], [offset_ms(0)]
    for end in range(_STEP_SECONDS, 0 if zone is UTC else _LAST_SECOND, _STEP_SECONDS):
        if offset_ms(end) != offsets[-1]:
            seconds = range(end - _STEP_SECONDS, end + 1)
            change = seconds[bisect_left(seconds, True, key=lambda s: offset_ms(s) != offsets[-1])]
            edges.append(change * 1000)
            offsets.append(offset_ms(change))
    if len(edges) == 1:
        return f"(time_ms + {offsets[0]})"
    starts = integers(edges)
    return f"(time_ms + transform(roundDown(time_ms, {starts}), {starts}, {integers(offsets)}, 0))"


class ClickHouseBuilder(SqlBuilder):
    """Builds SQL for ClickHouse, with values written inline as literals."""

    is_not_ascii = "lengthUTF8({0}) < length({0})"
    tag_names = "toJSONString(JSONExtractKeys(tags))"
    reprices = "(SELECT * FROM cost_changes FINAL WHERE NOT is_deleted)"

    def __init__(self, zone: tzinfo, last_insert: int | None = None) -> None:
        """With `last_insert`, sums ignore everything after the insert with that number."""
        super().__init__(zone)
        self._zone = zone
        # Unlike WHERE, this is applied before FINAL, so a row's earlier version reappears.
        earlier = "" if last_insert is None else f"PREWHERE _block_number <= {last_insert:d}"
        self.rows = f"{LATEST_ROWS} {earlier}"
        self.lines = f"{LATEST_ROWS} ARRAY JOIN charge_lines AS line {earlier}"
        arrays = "charge_lines AS line, no_charge_reasons AS no_charge_reason"
        self.lines_with_reasons = f"{LATEST_ROWS} ARRAY JOIN {arrays} {earlier}"

    def bind(self, value: str | int) -> str:
        return literal(value)

    def group(self, dimension: str) -> tuple[str, str]:
        column = self.column(dimension)
        if dimension in PERIOD_DIMENSIONS:  # Format a label once for each group, not for each row.
            return column, self._period_start(dimension)
        label = column if dimension in _NUMBERS else f"nullif({column}, '')"
        return label, label

    def measure(self, name: str) -> str:
        is_amount = name in BUDGET_COUNTS or name.endswith(("_nanos", "_tokens", "_ms"))
        return self.total(self._per_row(name)) if is_amount else f"sum({self._per_row(name)})"

    def _per_row(self, measure: str) -> str:
        return BUDGET_COUNTS.get(measure) or PER_CALL[measure]

    def total(self, value: str) -> str:
        return f"accurateCast(ifnull(sum(toInt128({value})), 0), 'Int64')"

    def current(self, table: str) -> str:
        return f"(SELECT * FROM {table} FINAL WHERE NOT is_deleted)"

    def among(self, texts: Iterable[str]) -> str:
        return among(texts)

    def contains(self, value: str, text: str) -> str:
        return f"positionCaseInsensitiveUTF8({value}, {self.bind(text)}) > 0"

    def characters(self, value: str) -> str:
        return f"lengthUTF8({value})"

    def quotient(self, value: str, divisor: int) -> str:
        return f"intDiv({value}, {divisor:d})"

    def line(self, field: str) -> str:
        return f"line.{field}"

    def hourly_charges(self, first_hour: int, end_hour: int) -> str:
        return (
            f"(SELECT intDiv(time_ms, {HOUR_MS}) AS hour, provider, account, billing, "
            "ifnull(tier, '') AS tier, ifnull(line.model, '') AS model, line.kind AS kind, "
            f"sum({WEIGHT}) AS lines, sumIf({WEIGHT}, line.cost_nanos IS NULL) AS unpriced_lines, "
            f"{self.total('line.quantity')} AS quantity, "
            f"{self.total('line.cost_nanos')} AS cost_nanos FROM {self.lines} "
            f"WHERE {self.between(first_hour * HOUR_MS, end_hour * HOUR_MS)} "
            "GROUP BY 1, 2, 3, 4, 5, 6, 7)"
        )

    def sparse_rows(self, condition: str, index: str | None) -> str:
        # An index cannot be used under FINAL, as it would skip a row's later versions.
        keys = f"SELECT time_ms, id FROM call_rows WHERE {condition}"
        return f"{LATEST_ROWS} WHERE (time_ms, id) IN ({keys}) AND {condition}"

    def _period_start(self, name: str) -> str:
        if name == "hour":
            return f"intDiv({_local_ms(self._zone)}, {HOUR_MS})"
        day = f"(toDate32('1970-01-01') + intDiv({_local_ms(self._zone)}, {DAY_MS}))"
        if name == "day":
            return day
        return f"({day} - {'toDayOfWeek' if name == 'week' else 'toDayOfMonth'}({day}) + 1)"

    def _period(self, name: str) -> str:
        start = self._period_start(name)
        if name == "hour":
            return f"formatDateTime(toDateTime64({start} * 3600, 0, 'UTC'), '%F %H:00')"
        return f"substring(toString({start}), 1, {7 if name == 'month' else 10})"

    def _tag(self, bound_name: str) -> str:
        return f"JSONExtractString(tags, {bound_name})"
