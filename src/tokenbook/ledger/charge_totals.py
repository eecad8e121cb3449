"""What the ledger holds of one account's billed calls, in the terms that bills use."""

from collections.abc import Iterator
from datetime import date, timedelta

import msgspec

from tokenbook.core.call import BILLED, Call
from tokenbook.core.periods import HOUR_MS
from tokenbook.core.usage import STANDARD_TIER
from tokenbook.ledger.query import CallSizes as CallSizes
from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.store import Store

_OWN = f"provider = :provider AND account = :account AND billing = '{BILLED}'"
_CALLS = f"{_OWN} AND time_ms >= :start AND time_ms < :end"
_TIER = f"ifnull(nullif(tier, ''), '{STANDARD_TIER}')"
_MODEL, _KIND, _QUANTITY, _CONTEXT, _COST = (
    f"json_extract(line.value, '$[{place}]')" for place in (0, 1, 2, 3, 6)
)
# As in the index call_rows_slow.
_SLOW_MS = 300_000
_LINES = "call_rows, json_each(call_rows.charges) AS line"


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
    time_ms: int
    model: str | None
    knows_input: bool


class BandTotal(msgspec.Struct, frozen=True):
    kind: str
    tier: str
    region: str | None
    completion_window: str | None
    is_long: bool
    quantity: int
    cost_nanos: int


def charges_of(call: Call) -> Iterator[ChargeTotal]:
    for line in call.charges:
        unpriced = line.quantity if line.cost_nanos is None else 0
        names = line.model, line.kind, call.tier or STANDARD_TIER
        yield ChargeTotal(call.time_ms, *names, 1, line.quantity, unpriced, line.cost_nanos or 0)


def accounts_with_spend(store: Store, since: date, until: date) -> list[tuple[str, str]]:
    """Providers and accounts. A day is added at each end, for any zone's midnight."""
    sql = (
        f"SELECT DISTINCT provider, account FROM daily_totals WHERE billing = '{BILLED}' "
        "AND day BETWEEN ? AND ? AND (cost_nanos > 0 OR calls > priced)"
    )
    days = str(since - timedelta(1)), str(until + timedelta(1))
    return store.db.execute(sql, days).fetchall()


class AccountLedger:
    """Every span of time is in milliseconds, with its end excluded."""

    def __init__(self, store: Store, provider: str, account: str) -> None:
        self._store = store
        self.provider, self.account = provider, account

    def _values(self, start_ms: int, end_ms: int, **more: str | int) -> dict[str, str | int]:
        span = {"start": start_ms, "end": end_ms}
        return {"provider": self.provider, "account": self.account, **span, **more}

    def charge_totals(self, start_ms: int, end_ms: int) -> list[ChargeTotal]:
        """Of whole hours. Each is dated by its first."""
        sql = (
            f"SELECT min(hour) * {HOUR_MS}, nullif(model, ''), kind, tier, sum(lines), "
            "sum(quantity), sum(unpriced_lines), sum(cost_nanos) FROM hourly_charge_totals "
            f"WHERE {_OWN} AND lines > 0 "
            f"AND hour >= :start / {HOUR_MS} AND hour < :end / {HOUR_MS} "
            # An hour that is priced only in part stays apart, since its calls must be read.
            "GROUP BY model, kind, tier, CASE unpriced_lines WHEN 0 THEN 'priced' "
            "WHEN lines THEN 'unpriced' ELSE hour END ORDER BY 1, tier, model, kind"
        )
        totals = []
        found = self._store.db.execute(sql, self._values(start_ms, end_ms)).fetchall()
        for time_ms, model, kind, tier, lines, quantity, unpriced_lines, nanos in found:
            unpriced = quantity if unpriced_lines else 0
            if 0 < unpriced_lines < lines:
                unpriced = self._unpriced_quantity(time_ms, model, kind, tier)
            names = model, kind, tier or STANDARD_TIER
            totals.append(ChargeTotal(time_ms, *names, lines, quantity, unpriced, nanos))
        return totals

    def _unpriced_quantity(self, hour_ms: int, model: str | None, kind: str, tier: str) -> int:
        sql = (
            f"SELECT ifnull(sum({_QUANTITY}), 0) FROM {_LINES} WHERE {_CALLS} AND {_COST} IS NULL "
            f"AND ifnull({_MODEL}, '') = :model AND {_KIND} = :kind AND ifnull(tier, '') = :tier"
        )
        values = self._values(hour_ms, hour_ms + HOUR_MS, model=model or "", kind=kind, tier=tier)
        return int(self._store.db.execute(sql, values).fetchone()[0])

    def incomplete_calls(self, start_ms: int, end_ms: int) -> list[IncompleteCall]:
        sql = (
            "SELECT time_ms, model, usage_status = 'partial' AND input_tokens IS NOT NULL "
            f"FROM call_rows INDEXED BY call_rows_incomplete WHERE {_CALLS} "
            "AND usage_status IN ('partial', 'pending', 'missing', 'invalid') ORDER BY time_ms"
        )
        found = self._store.db.execute(sql, self._values(start_ms, end_ms))
        return [IncompleteCall(time_ms, model, bool(knows)) for time_ms, model, knows in found]

    def call_sizes(self, start_ms: int, end_ms: int) -> dict[str | None, CallSizes]:
        """Of each model's complete calls."""
        own = {"provider": self.provider, "account": self.account}
        own |= {"billing": BILLED, "usage_status": "final"}
        where = tuple(Filter(name, (value,)) for name, value in own.items())
        found = self._store.call_sizes(Query(("model",), where, start_ms=start_ms, end_ms=end_ms))
        return {None if model is None else str(model): sizes for (model,), sizes in found.items()}

    def calls_around(
        self, moment_ms: int, untimed_ms: int, longest_ms: int, skew_ms: int
    ) -> list[Call]:
        """The calls in flight at a moment, give or take the skew; if not timed, those near it."""
        condition = (
            f"{_CALLS} AND CASE WHEN latency_ms IS NULL THEN time_ms >= :moment - :untimed "
            "ELSE :moment BETWEEN time_ms - :skew AND time_ms + latency_ms + :skew END"
        )
        more = {"moment": moment_ms, "untimed": untimed_ms, "skew": skew_ms}
        # Of the calls that began earlier than this, only the slow ones need be read.
        near_ms = moment_ms - min(max(untimed_ms, _SLOW_MS + skew_ms), longest_ms)
        slow = "SELECT rowid FROM call_rows INDEXED BY call_rows_slow"
        slow += f" WHERE latency_ms > {_SLOW_MS} AND {condition}"
        early = self._values(moment_ms - longest_ms, near_ms, **more)
        rows = self._store.select(f"rowid IN ({slow}) ORDER BY time_ms", early)
        rows |= self._store.select(condition, self._values(near_ms, moment_ms + untimed_ms, **more))
        return [row.call for row in rows.values()]

    def band_totals(self, model: str, start_ms: int, end_ms: int, above: int) -> list[BandTotal]:
        """A model's priced lines, with those of prompts longer than `above` apart."""
        sql = (
            f"SELECT {_KIND}, {_TIER}, region, completion_window, {_CONTEXT} > :above, "
            f"sum({_QUANTITY}), sum({_COST}) "
            f"FROM {_LINES} WHERE {_CALLS} AND instr(charges, json_quote(:model)) "
            f"AND {_MODEL} = :model AND {_COST} IS NOT NULL AND {_QUANTITY} > 0 "
            "GROUP BY 1, 2, 3, 4, 5"
        )
        found = self._store.db.execute(
            sql, self._values(start_ms, end_ms, model=model, above=above)
        )
        return [BandTotal(*row) for row in found]
