"""Turns a Query into SQL. Each store subclasses `SqlBuilder` for the parts that differ."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import tzinfo

from tokenbook.ledger.orders import ORDER_FIELDS, CallSort
from tokenbook.ledger.query import TOTALS, Query
from tokenbook.ledger.rows import FREE_TEXT, MERGED
from tokenbook.model.call import PERIOD_DIMENSIONS, SUBSCRIPTION, TAG_PREFIX
from tokenbook.model.errors import LIMIT_ERRORS
from tokenbook.model.periods import WINDOW_MS
from tokenbook.model.usage import SETTLED

_UNCERTAIN = ("estimated", "partial", "unknown")
_LIST_VALUE_IF = "CASE WHEN billing = '{}' THEN ifnull(list_nanos, 0) ELSE 0 END"
# The number of calls that a row represents, which is more than 1 for a summary.
WEIGHT = "ifnull(summarizes, 1)"
# The fields of Totals that count calls, each with the condition that a call must meet.
_COUNTS = {
    "errors": "error IS NOT NULL",
    "likely_calls": "likely_nanos IS NOT NULL",
    "free_calls": "billing = 'free'",
    "subscription_calls": "billing = 'subscription'",
    "latency_known": "latency_ms IS NOT NULL",
    "first_token_known": "first_token_ms IS NOT NULL",
    **{f"{side}_known": f"{side}_tokens IS NOT NULL" for side in ("input", "output", "reasoning")},
    **{f"subscription_{status}": f"ifnull(list_status, '') = '{status}'" for status in _UNCERTAIN},
    **{status: f"cost_status = '{status}'" for status in ("priced", *_UNCERTAIN)},
}
# As `Call.is_undated_import`.
UNDATED_IMPORT = "(price_time_ms IS NULL AND source = 'import')"
# What one row adds to each field of Totals.
PER_CALL = {
    **{name: f"ifnull({name}, 0)" for name in TOTALS},
    **{name: f"CASE WHEN {test} THEN {WEIGHT} ELSE 0 END" for name, test in _COUNTS.items()},
    **{f"{billing}_nanos": _LIST_VALUE_IF.format(billing) for billing in ("free", "subscription")},
    "likely_extra_nanos": "ifnull(likely_nanos - ifnull(cost_nanos, 0), 0)",
    "undated_nanos": f"CASE WHEN {UNDATED_IMPORT} THEN ifnull(cost_nanos, 0) ELSE 0 END",
    "calls": WEIGHT,
}
# A settled row only hides the requests that poll a finished batch job. It is not a call.
COUNTED = f"usage_status != '{SETTLED}'"
# The condition of SQLite's index `call_rows_incomplete`.
INCOMPLETE = "usage_status IN ('partial', 'pending', 'missing', 'invalid')"
_IF_COUNTED = (
    f"CASE WHEN writer IS NULL AND creates = 1 AND billing != '{SUBSCRIPTION}' AND {COUNTED} "
    f"AND NOT {UNDATED_IMPORT} AND NOT (usage_status = 'none' AND ifnull(error, '') IN "
    f"{LIMIT_ERRORS}) THEN {{}} ELSE 0 END"
)
# What one row adds to a budget of tokens or of requests. A call in flight has a hold instead.
BUDGET_COUNTS = {
    "tokens": _IF_COUNTED.format(
        "ifnull(input_tokens, 0) + ifnull(output_tokens, 0) + ifnull(assumed_tokens, 0)"
    ),
    "assumed_tokens": _IF_COUNTED.format("ifnull(assumed_tokens, 0)"),
    "requests": _IF_COUNTED.format(WEIGHT),
}
# The number of a call's minute or hour since the epoch. Rollups and caches have neither.
WINDOW_DIMENSIONS = {f"utc_{name}": ms for name, ms in WINDOW_MS.items()}
# A dimension whose value is the names of a call's tags, as a JSON list.
TAG_NAMES = "tag_names"


def at_times(times_ms: Iterable[int]) -> str:
    """Match the calls that began at one of these moments."""
    return f"time_ms IN ({', '.join(f'{ms:d}' for ms in times_ms) or -1})"


class SqlBuilder(ABC):
    """Builds the parts of one SELECT. Text from users only ever goes through `bind`."""

    # Sources for FROM: the call rows, and the rows joined with their charge lines.
    rows: str
    lines: str
    # The expression for TAG_NAMES.
    tag_names: str
    # A test of whether the text in {0} has more bytes than characters.
    is_not_ascii = "length({0}) < length(CAST({0} AS BLOB))"
    # The source of the reprice history.
    reprices = "cost_changes"

    def __init__(self, zone: tzinfo | str) -> None:
        self.parameters: dict[str, str | int] = {"zone": str(zone)}

    def bind(self, value: str | int) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f":{name}"

    def column(self, dimension: str) -> str:
        if dimension in PERIOD_DIMENSIONS:
            return self._period(dimension)
        if dimension in WINDOW_DIMENSIONS:
            return self.quotient("time_ms", WINDOW_DIMENSIONS[dimension])
        if dimension.startswith(TAG_PREFIX):
            return self._tag(self.bind(dimension.removeprefix(TAG_PREFIX)))
        if dimension == TAG_NAMES:
            return self.tag_names
        if not dimension.isidentifier():
            raise ValueError(f"{dimension!r} is not a column")
        return dimension

    def where(self, query: Query, with_settled: bool = False) -> str:
        conditions = [*(() if with_settled else (COUNTED,)), *self._span(query)]
        for condition in query.where:
            text = f"ifnull(CAST({self.column(condition.dimension)} AS TEXT), '')"
            conditions.append(f"{text} {'NOT ' * condition.exclude}{self.one_of(condition.values)}")
        return " AND ".join(conditions) or "1"

    def one_of(self, values: Sequence[str]) -> str:
        return f"IN ({', '.join(map(self.bind, values))})"

    def _span(self, query: Query) -> list[str]:
        is_limited = query.since or query.until or not query.has_whole_days
        return [self.between(*query.span_ms)] if is_limited else []

    def between(self, start_ms: int, end_ms: int) -> str:
        return f"time_ms >= {self.bind(start_ms)} AND time_ms < {self.bind(end_ms)}"

    def beyond(
        self, position: tuple[int, str], backwards: bool = False, inclusive: bool = False
    ) -> str:
        """Match the rows after this time and id, or with `backwards`, those before it."""
        sign = "<" if backwards else ">"
        time_ms, call_id = self.bind(position[0]), self.bind(position[1])
        by_id = f"id {sign}{'=' if inclusive else ''} {call_id}"
        return f"time_ms {sign}= {time_ms} AND (time_ms {sign} {time_ms} OR {by_id})"

    def ordering(self, sort: CallSort) -> str:
        """Return the terms of an ORDER BY clause for calls."""
        if sort.is_text:
            values = [f"ifnull({self.column(sort.order)}, '')"]
            is_missing = f"{values[0]} = ''"
        else:
            values = [PER_CALL[name] for name in ORDER_FIELDS[sort.order]]
            field, if_zero = sort.missing_if
            is_missing = f"{PER_CALL[field]} {'=' if if_zero else '>'} 0"
        directed = [f"{value} {'DESC' if sort.is_descending else 'ASC'}" for value in values]
        return ", ".join([is_missing, *directed, "time_ms DESC", "id DESC"])

    def grouped(self, by: Sequence[str], values: Iterable[str], source: str) -> str:
        """Select each group's labels and then the values. `source` may include a WHERE clause."""
        groups = list(map(self.group, by))
        sql = f"SELECT {', '.join([*(label for label, _ in groups), *values])} FROM {source}"
        return f"{sql} GROUP BY {', '.join(key for _, key in groups)}" if groups else sql

    def sums(self, query: Query, measures: Sequence[str], condition: str = "1") -> str:
        """Select each group's labels, its number of calls, and then the measures."""
        source = f"{self.rows} WHERE {self.where(query)} AND {condition}"
        return self.grouped(query.by, map(self.measure, ("calls", *measures)), source)

    def measure(self, name: str) -> str:
        return self.total(BUDGET_COUNTS.get(name) or PER_CALL[name])

    def mentioning(self, fragment: str) -> str:
        """Match all merged rows, and those that may have this lower-case text in any spelling."""
        text = " || ".join(f"ifnull({name}, '')" for name in ("user", "tags", *FREE_TEXT))
        tests = [f"instr(lower({text}), {self.bind(part)}) > 0" for part in (fragment, "%", "\\")]
        return f"({' OR '.join(tests)} OR {self.is_not_ascii.format(text)} OR lineage = {MERGED})"

    def current(self, table: str) -> str:
        """Return a source for FROM with the rows of a table that are not deleted or replaced."""
        return table

    def may_have_line_of(self, model: str) -> str:
        """Return a cheap test that skips some of the rows with no charge line for the model."""
        return "1"

    @abstractmethod
    def group(self, dimension: str) -> tuple[str, str]:
        """Return the expression to select, with null for '', and the expression to group by."""

    @abstractmethod
    def total(self, value: str) -> str:
        """Return a sum that fails instead of wrapping around if it exceeds 64 bits."""

    @abstractmethod
    def among(self, texts: Iterable[str]) -> str:
        """Return an IN clause that works for any number of values."""

    @abstractmethod
    def contains(self, value: str, text: str) -> str:
        """Return a test of whether a value contains the text, in any case."""

    @abstractmethod
    def characters(self, value: str) -> str:
        """Return the length of a text value."""

    @abstractmethod
    def quotient(self, value: str, divisor: int) -> str: ...

    @abstractmethod
    def line(self, field: str) -> str:
        """Return the expression for a field of Charge, when selecting from `lines`."""

    @abstractmethod
    def hourly_charges(self, first_hour: int, end_hour: int) -> str:
        """Return a table of charge lines summed by UTC hour, like `hourly_charge_totals`."""

    @abstractmethod
    def sparse_rows(self, condition: str, index: str | None) -> str:
        """Return a table and WHERE clause for a rare condition, which SQLite's `index` covers."""

    @abstractmethod
    def _period(self, name: str) -> str: ...

    @abstractmethod
    def _tag(self, bound_name: str) -> str: ...
