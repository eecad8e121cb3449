"""A query as SQL. Each store's subclass of `SqlBuilder` supplies the few words that differ."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import tzinfo

from tokenbook.ledger.query import TOTALS, Query
from tokenbook.ledger.retention.erasure import FREE_TEXT
from tokenbook.ledger.rows import MERGED
from tokenbook.model.call import PERIOD_DIMENSIONS, TAG_PREFIX
from tokenbook.model.usage import SETTLED

_UNSURE = ("estimated", "partial", "unknown")


def _worth_if(billing: str) -> str:
    return f"CASE WHEN billing = '{billing}' THEN ifnull(list_nanos, 0) ELSE 0 END"


# The calls that a row stands for.
WEIGHT = "ifnull(summarizes, 1)"
# The fields of Totals that count the calls of which something holds.
_COUNTS = (
    {
        "errors": "error IS NOT NULL",
        "free_calls": "billing = 'free'",
        "subscription_calls": "billing = 'subscription'",
        "latency_known": "latency_ms IS NOT NULL",
        "first_token_known": "first_token_ms IS NOT NULL",
    }
    | {f"{side}_known": f"{side}_tokens IS NOT NULL" for side in ("input", "output", "reasoning")}
    | {f"subscription_{status}": f"ifnull(list_status, '') = '{status}'" for status in _UNSURE}
    | {status: f"cost_status = '{status}'" for status in ("priced", *_UNSURE)}
)
# What one row adds to each field of Totals.
PER_CALL = (
    {name: f"ifnull({name}, 0)" for name in TOTALS}
    | {name: f"CASE WHEN {holds} THEN {WEIGHT} ELSE 0 END" for name, holds in _COUNTS.items()}
    | {f"{billing}_nanos": _worth_if(billing) for billing in ("free", "subscription")}
    | {"calls": WEIGHT}
)
COUNTED = f"usage_status != '{SETTLED}'"


class SqlBuilder(ABC):
    """Builds the parts of one SELECT. Users' text only ever goes through `bind`."""

    # What to select from: the rows, and the rows each with one of its charge lines.
    rows: str
    lines: str

    def __init__(self, zone: tzinfo | str) -> None:
        self.parameters: dict[str, str | int] = {"zone": str(zone)}

    def bind(self, value: str | int) -> str:
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f":{name}"

    def column(self, dimension: str) -> str:
        if dimension in PERIOD_DIMENSIONS:
            return self._period(dimension)
        if dimension.startswith(TAG_PREFIX):
            return self._tag(self.bind(dimension.removeprefix(TAG_PREFIX)))
        if not dimension.isidentifier():
            raise ValueError(f"{dimension!r} is not a column")
        return dimension

    def where(self, query: Query, with_settled: bool = False) -> str:
        conditions = [*(() if with_settled else (COUNTED,)), *self._span(query)]
        for condition in query.where:
            text = f"ifnull(CAST({self.column(condition.dimension)} AS TEXT), '')"
            values = ", ".join(map(self.bind, condition.values))
            conditions.append(f"{text} {'NOT IN' if condition.exclude else 'IN'} ({values})")
        return " AND ".join(conditions) or "1"

    def _span(self, query: Query) -> list[str]:
        is_limited = query.since or query.until or not query.has_whole_days
        return [self.between(*query.span_ms)] if is_limited else []

    def between(self, start_ms: int, end_ms: int) -> str:
        return f"time_ms >= {self.bind(start_ms)} AND time_ms < {self.bind(end_ms)}"

    def beyond(self, place: tuple[int, str], backwards: bool = False) -> str:
        """The rows that come after this time and id, or before them."""
        sign = "<" if backwards else ">"
        time_ms, call_id = self.bind(place[0]), self.bind(place[1])
        return f"time_ms {sign}= {time_ms} AND (time_ms {sign} {time_ms} OR id {sign} {call_id})"

    def grouped(self, by: Sequence[str], values: Iterable[str], source: str) -> str:
        """Selects each group and then the values, from a table and its conditions."""
        groups = list(map(self.group, by))
        sql = f"SELECT {', '.join([*(label for label, _ in groups), *values])} FROM {source}"
        return f"{sql} GROUP BY {', '.join(key for _, key in groups)}" if groups else sql

    def sums(self, query: Query, measures: Sequence[str], condition: str = "1") -> str:
        """Selects the group, the number of calls, and then the measures."""
        source = f"{self.rows} WHERE {self.where(query)} AND {condition}"
        return self.grouped(query.by, map(self.measure, ("calls", *measures)), source)

    def measure(self, name: str) -> str:
        return self.total(PER_CALL[name])

    def mentioning(self, text: str) -> str:
        """True of every row with the text in a field that callers set, or with several records."""
        bound = self.bind(text)
        found = (f"instr(ifnull({name}, ''), {bound}) > 0" for name in ("user", "tags", *FREE_TEXT))
        return f"({' OR '.join(found)} OR lineage = {MERGED})"

    def may_have_line_of(self, model: str) -> str:
        """A cheap test that spares some rows the reading of their lines."""
        return "1"

    @abstractmethod
    def group(self, dimension: str) -> tuple[str, str]:
        """What to select, with null for '', and what to group by for it."""

    @abstractmethod
    def total(self, value: str) -> str:
        """A sum that fails, and does not wrap, past 64 bits."""

    @abstractmethod
    def among(self, texts: Iterable[str]) -> str:
        """An IN clause for any number of them."""

    @abstractmethod
    def quotient(self, value: str, divisor: int) -> str: ...

    @abstractmethod
    def line(self, field: str) -> str:
        """A field of the Charge in `lines`."""

    @abstractmethod
    def hourly_charges(self, first_hour: int, end_hour: int) -> str:
        """Charge lines summed by UTC hour, with the columns of SQLite's `hourly_charge_totals`."""

    @abstractmethod
    def sparse_rows(self, condition: str, index: str | None) -> str:
        """A table and a WHERE clause for a condition that few rows meet. The index is SQLite's."""

    @abstractmethod
    def _period(self, name: str) -> str: ...

    @abstractmethod
    def _tag(self, bound_name: str) -> str: ...
