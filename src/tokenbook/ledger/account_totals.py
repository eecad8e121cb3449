"""Sums an account's billed calls in the terms that providers' bills use, for reconciliation."""

from collections.abc import Iterator
from datetime import date, timedelta

import msgspec

from tokenbook.ledger.query import Filter, Group, Query
from tokenbook.ledger.reader import CallReader
from tokenbook.ledger.rows import CALL_COLUMNS, from_columns
from tokenbook.ledger.sql import COUNTED, INCOMPLETE, WEIGHT, SqlBuilder
from tokenbook.model.call import BILLED, Call
from tokenbook.model.estimate import EstimateBasis
from tokenbook.model.periods import HOUR_MS
from tokenbook.model.usage import STANDARD_TIER

# This must match the condition of the index call_rows_slow.
_SLOW_MS = 300_000
_decode_basis = msgspec.json.Decoder(EstimateBasis).decode


class ChargeTotal(msgspec.Struct, frozen=True, gc=False):
    """A sum of charge lines. `unpriced` is the part of the quantity that has no rate."""

    time_ms: int
    model: str | None
    kind: str
    tier: str
    lines: int
    quantity: int
    unpriced: int
    cost_nanos: int


class IncompleteCall(msgspec.Struct, frozen=True, gc=False):
    """A call whose usage is missing or only partly known."""

    time_ms: int
    model: str | None
    knows_input: bool
    # How far its estimate exceeds its known cost. None if it has no estimate.
    likely_extra_nanos: int | None
    # Whether the size of its prompt was seen, and not just assumed.
    is_measured: bool


class CallCost(msgspec.Struct, frozen=True, gc=False):
    """What is needed to find a call on a bill that lists its calls."""

    id: str
    response_id: str | None
    time_ms: int
    model: str | None
    cost_nanos: int
    is_incomplete: bool
    is_unpriced: bool


class BandTotal(msgspec.Struct, frozen=True):
    """A sum of one model's priced charge lines that were charged at the same rates."""

    kind: str
    tier: str
    region: str | None
    completion_window: str | None
    is_long: bool
    quantity: int
    cost_nanos: int


def charge_totals_of(call: Call) -> Iterator[ChargeTotal]:
    for line in call.charges:
        unpriced = line.quantity if line.cost_nanos is None else 0
        names = line.model, line.kind, call.tier or STANDARD_TIER
        yield ChargeTotal(call.time_ms, *names, 1, line.quantity, unpriced, line.cost_nanos or 0)


def lines_by_day(store: CallReader) -> dict[Group, tuple[int, ...]]:
    """Return lines, unpriced lines, quantity and cost, by UTC day number, model and kind."""
    builder = store.sql_builder()
    sums = map(builder.total, ("lines", "unpriced_lines", "quantity", "cost_nanos"))
    sql = (
        f"SELECT {builder.quotient('hour', 24)}, model, kind, {', '.join(sums)} "
        f"FROM {builder.hourly_charges(0, Query().span_ms[1] // HOUR_MS)} GROUP BY 1, 2, 3"
    )
    return {row[:3]: row[3:] for row in store.fetch(sql, builder)}


def accounts_with_spend(store: CallReader, since: date, until: date) -> list[tuple[str, str]]:
    """List the accounts that may have been billed in the period, in any billing time zone."""
    days = since - timedelta(1), until + timedelta(1)
    where = (Filter("billing", (BILLED,)),)
    query = Query(("provider", "account"), where, *days, store.rollup_zone)
    rows = store.sums(query, ("cost_nanos", "calls", "priced"))
    return sorted(
        (str(provider), str(account))
        for (provider, account), (nanos, calls, priced) in rows.items()
        if nanos > 0 or calls > priced
    )


class AccountLedger:
    """Queries one account's billed calls. Times are in milliseconds, and ends are excluded."""

    def __init__(self, store: CallReader, provider: str, account: str) -> None:
        self._store = store
        self.provider, self.account = provider, account

    def _own_calls(self, builder: SqlBuilder) -> str:
        provider, account = builder.bind(self.provider), builder.bind(self.account)
        return f"provider = {provider} AND account = {account} AND billing = '{BILLED}'"

    def _calls_between(self, start_ms: int, end_ms: int) -> tuple[SqlBuilder, str]:
        builder = self._store.sql_builder()
        return (builder, f"{self._own_calls(builder)} AND {builder.between(start_ms, end_ms)}")

    def charge_totals(self, start_ms: int, end_ms: int) -> list[ChargeTotal]:
        """Sum the charge lines of whole hours. Each sum is dated by its first hour."""
        builder = self._store.sql_builder()
        sums = map(builder.total, ("lines", "quantity", "unpriced_lines", "cost_nanos"))
        sql = (
            f"SELECT min(hour) * {HOUR_MS}, nullif(model, ''), kind, tier, {', '.join(sums)} "
            f"FROM {builder.hourly_charges(start_ms // HOUR_MS, end_ms // HOUR_MS)} "
            f"WHERE {self._own_calls(builder)} "
            # A partly priced hour is kept separate, because its calls must be read.
            "GROUP BY model, kind, tier, CASE WHEN unpriced_lines = 0 THEN -1 "
            "WHEN unpriced_lines = lines THEN -2 ELSE hour END ORDER BY 1, tier, model, kind"
        )
        totals, rows = [], list(self._store.fetch(sql, builder))
        for time_ms, model, kind, tier, lines, quantity, unpriced_lines, nanos in rows:
            unpriced = quantity if unpriced_lines else 0
            if 0 < unpriced_lines < lines:
                unpriced = self._unpriced_quantity(time_ms, model, kind, tier)
            names = model, kind, tier or STANDARD_TIER
            totals.append(ChargeTotal(time_ms, *names, lines, quantity, unpriced, nanos))
        return totals

    def _unpriced_quantity(self, hour_ms: int, model: str | None, kind: str, tier: str) -> int:
        builder, calls = self._calls_between(hour_ms, hour_ms + HOUR_MS)
        line, bind = builder.line, builder.bind
        sql = (
            f"SELECT {builder.total(line('quantity'))} FROM {builder.lines} WHERE {calls} "
            f"AND {line('cost_nanos')} IS NULL AND {line('kind')} = {bind(kind)} "
            f"AND ifnull({line('model')}, '') = {bind(model or '')} "
            f"AND ifnull(tier, '') = {bind(tier)}"
        )
        ((quantity,),) = self._store.fetch(sql, builder)
        return int(quantity or 0)

    def _incomplete_rows(self, start_ms: int, end_ms: int) -> tuple[SqlBuilder, str]:
        builder, calls = self._calls_between(start_ms, end_ms)
        calls += f" AND {INCOMPLETE}"
        return builder, builder.sparse_rows(calls, "call_rows_incomplete")

    def incomplete_counts(self, start_ms: int, end_ms: int) -> dict[str, int]:
        """Count, by `usage_status`, the calls whose usage leaves their cost unknown or partial."""
        builder, source = self._incomplete_rows(start_ms, end_ms)
        source += " AND cost_status IN ('unknown', 'partial')"
        sql = f"SELECT usage_status, {builder.total(WEIGHT)} FROM {source} GROUP BY 1"
        return dict(self._store.fetch(sql, builder))

    def incomplete_calls(self, start_ms: int, end_ms: int) -> list[IncompleteCall]:
        builder, source = self._incomplete_rows(start_ms, end_ms)
        columns = (
            f"time_ms, model, usage_status = 'partial' AND input_tokens IS NOT NULL, {WEIGHT}, "
            "likely_nanos - ifnull(cost_nanos, 0), likely_basis"
        )
        rows = self._store.fetch(f"SELECT {columns} FROM {source} ORDER BY time_ms, id", builder)
        found = []
        for time_ms, model, knows_input, weight, extra, basis in rows:
            # A summary of pruned calls keeps their estimates, but not what those rested on.
            is_measured = knows_input or not basis or _decode_basis(basis).prompt_tokens
            names = time_ms, model, bool(knows_input)
            found += [IncompleteCall(*names, extra and extra // weight, bool(is_measured))] * weight
        return found

    def call_costs(self, start_ms: int, end_ms: int) -> Iterator[CallCost]:
        builder, calls = self._calls_between(start_ms, end_ms)
        sql = (
            "SELECT id, response_id, time_ms, model, ifnull(cost_nanos, 0), "
            "usage_status NOT IN ('final', 'none'), cost_status IN ('partial', 'unknown') "
            f"FROM {builder.rows} WHERE {calls} AND {COUNTED} ORDER BY time_ms, id"
        )
        return (CallCost(*row) for row in self._store.fetch(sql, builder))

    def calls_around(
        self, moment_ms: int, untimed_ms: int, longest_ms: int, skew_ms: int
    ) -> list[Call]:
        """Return the calls in flight at a moment, within the skew, and untimed ones near it."""
        # Among the calls that began before this time, only the slow ones need to be read.
        near_ms = moment_ms - min(max(untimed_ms, _SLOW_MS + skew_ms), longest_ms)
        builder, early = self._calls_between(moment_ms - longest_ms, near_ms)
        bind = builder.bind
        in_flight = (
            f"{WEIGHT} = 1 "
            f"AND CASE WHEN latency_ms IS NULL THEN time_ms >= {bind(moment_ms - untimed_ms)} "
            f"ELSE time_ms <= {bind(moment_ms + skew_ms)} "
            f"AND time_ms + latency_ms >= {bind(moment_ms - skew_ms)} END"
        )
        near = f"{self._own_calls(builder)} AND {builder.between(near_ms, moment_ms + untimed_ms)}"
        slow = builder.sparse_rows(f"{early} AND latency_ms > {_SLOW_MS}", "call_rows_slow")
        sources = slow, f"{builder.rows} WHERE {near}"
        selects = (f"SELECT {CALL_COLUMNS} FROM {source} AND {in_flight}" for source in sources)
        calls = map(from_columns, self._store.fetch(" UNION ALL ".join(selects), builder))
        return sorted(calls, key=lambda call: (call.time_ms, call.id))

    def band_totals(self, model: str, start_ms: int, end_ms: int, above: int) -> list[BandTotal]:
        """Sum a model's priced lines, separating the prompts that are longer than `above`."""
        builder, calls = self._calls_between(start_ms, end_ms)
        line, total = builder.line, builder.total
        sql = (
            f"SELECT {line('kind')}, ifnull(nullif(tier, ''), '{STANDARD_TIER}'), region, "
            f"completion_window, {line('context_tokens')} > {above:d}, "
            f"{total(line('quantity'))}, {total(line('cost_nanos'))} "
            f"FROM {builder.lines} WHERE {calls} AND {builder.may_have_line_of(model)} "
            f"AND {line('model')} = {builder.bind(model)} "
            f"AND {line('cost_nanos')} IS NOT NULL AND {line('quantity')} > 0 "
            "GROUP BY 1, 2, 3, 4, 5 ORDER BY 1, 2, 3 NULLS FIRST, 4 NULLS FIRST, 5"
        )
        return [BandTotal(*row) for row in self._store.fetch(sql, builder)]
