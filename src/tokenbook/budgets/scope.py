"""Decides which calls a budget counts, in which period, and against which allowance."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, timedelta, tzinfo
from functools import partial
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tokenbook.budgets.counters import OWN, Claim
from tokenbook.config.conditions import model_names, values_pattern
from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Group, Query
from tokenbook.model.call import DEFAULT_ACCOUNT, TAG_PREFIX, Call
from tokenbook.model.periods import (
    DAY_MS,
    HOUR_MS,
    NEVER_MS,
    WINDOW_MS,
    day_start_ms,
    from_ms,
    period_days,
)
from tokenbook.model.units import USD
from tokenbook.model.usage import STANDARD_TIER

Value = TypeVar("Value")
# Returns a call's value for a dimension.
DimensionReader = Callable[[str], object]

# The allowance of the calls that lack the `per` tag, and the only one of a budget with no `per`.
SHARED = ""
_DEFAULTS = {"tier": STANDARD_TIER, "account": DEFAULT_ACCOUNT}


class PeriodRange(msgspec.Struct, frozen=True):
    """One period of a budget. If the budget never resets, it has only a name."""

    # As reports name it.
    name: str = "total"
    first_day: date | None = None
    last_day: date | None = None
    starts_ms: int | None = None
    resets_ms: int | None = None
    # When the counters may delete its allowances.
    expires_ms: int | None = None

    @property
    def span_ms(self) -> tuple[int, int]:
        return self.starts_ms or 0, self.resets_ms or NEVER_MS


_TOTAL = PeriodRange()


def _field_or_tag(call: Call, dimension: str) -> object:
    if dimension.startswith(TAG_PREFIX):
        return call.tags.get(dimension.removeprefix(TAG_PREFIX))
    return getattr(call, dimension)


class BudgetScope:
    """A budget's conditions and periods in one time zone."""

    def __init__(self, budget: Budget, zone: tzinfo) -> None:
        self.budget, self.zone, self.limit_nanos = budget, zone, budget.limit_nanos
        self.unit, self.window_ms = budget.unit, WINDOW_MS.get(budget.period)
        conditions = budget.conditions()
        # The limit is left out, so that changing it needs no recount. So is the name, unless
        # allowances can have terms of their own under it.
        identity = repr((budget.period, budget.per, conditions)) + budget.name * bool(budget.per)
        # Earlier releases matched these differently, so what they counted must not be reused.
        identity += "2" * ("*" in identity or any(name == "model" for name, _, _ in conditions))
        identity += self.unit * (self.unit != USD)
        self.id = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self._conditions = [
            (name, values_pattern(name, values).fullmatch, excludes)
            for name, values, excludes in conditions
        ]
        self.covers_all = not conditions
        names = [name for name, _, _ in conditions]
        models = [value for name, values, _ in conditions if name == "model" for value in values]
        self._names_hosts = any("/" in model for model in models)
        names += ["asked_model"] * bool(models) + ["provider", "account"] * self._names_hosts
        self._condition_dimensions = names
        # What to group the ledger by for `allowances_in`.
        self.dimensions = tuple(dict.fromkeys(filter(None, (budget.per, *names))))
        has_tags = any(name.startswith(TAG_PREFIX) for name in self.dimensions)
        self._read_call = _field_or_tag if has_tags else getattr
        # The latest period that was asked for, by the anchor's day and weekday.
        self._periods: dict[tuple[int, int] | None, PeriodRange] = {}

    def allowance(self, read: DimensionReader, unknown: Collection[str] = ()) -> str | None:
        """The `per` value that a call counts against, or None if the budget does not cover it."""
        for name, match, excludes in self._conditions:
            if name in unknown:
                continue
            if name == "model":
                matches = any(map(match, self._models(read)))
            else:
                matches = bool(match(str(read(name) or _DEFAULTS.get(name, ""))))
            if matches == excludes:
                return None
        per = self.budget.per
        return str(read(per) or _DEFAULTS.get(per, SHARED)) if per else SHARED

    def _models(self, read: DimensionReader) -> frozenset[str]:
        """A request names a model or an alias, but its response names the snapshot."""
        hosts = [str(read(name) or "") for name in ("provider", "account") if self._names_hosts]
        served = str(read("model") or "")
        return model_names(served, *hosts) | model_names(str(read("asked_model") or served), *hosts)

    def allowance_of(self, call: Call, is_any_model: bool = False) -> str | None:
        """With `is_any_model`, the call may be served by whatever model `where` names."""
        is_open = is_any_model and "model" in self.budget.where
        return self.allowance(partial(self._read_call, call), ("model",) if is_open else ())

    def may_cover(self, call: Call, unknown: Collection[str]) -> bool:
        """Whether the call meets the conditions on all but the `unknown` dimensions."""
        return self.allowance(partial(self._read_call, call), unknown) is not None

    def allowances_in(
        self, groups: Iterable[tuple[Group, Value]]
    ) -> Iterator[tuple[str, Group, Value]]:
        """Yield each covered group's allowance, its parts after `dimensions`, and its figure."""
        width, per = len(self.dimensions), self.budget.per
        # The conditions are checked once for all `per` values, since there may be very many users.
        skipped = bool(per) and per not in self._condition_dimensions
        decided: dict[Group, str | None] = {}
        for group, figure in groups:
            if (shared := group[skipped:width]) not in decided:
                read = dict(zip(self.dimensions[skipped:], shared, strict=True)).get
                decided[shared] = self.allowance(read)
            value = decided[shared]
            if value is not None and skipped and group[0]:
                value = str(group[0])
            if value is not None:
                yield value, group[width:], figure

    def period_at(self, time_ms: int, anchor: date | None = None) -> PeriodRange:
        phase = (anchor.day, anchor.weekday()) if anchor else None
        period, kind = self._periods.get(phase, _TOTAL), self.budget.period
        if kind == "total" or (period.starts_ms or 0) <= time_ms < (period.resets_ms or 0):
            return period
        if window_ms := self.window_ms:
            starts_ms = time_ms - time_ms % window_ms
            resets_ms, starts = starts_ms + window_ms, from_ms(starts_ms)
            name, day = f"{starts:%Y-%m-%dT%H:%M}Z", starts.astimezone(self.zone).date()
            period = PeriodRange(name, day, day, starts_ms, resets_ms, resets_ms + HOUR_MS)
            self._periods[phase] = period
            return period
        first, last = period_days(kind, from_ms(time_ms).astimezone(self.zone).date(), anchor)
        name = first.isoformat()[: 7 if kind == "month" and first.day == 1 else 10]
        starts_ms = day_start_ms(first, self.zone)
        resets_ms = day_start_ms(last + timedelta(1), self.zone)
        period = PeriodRange(name, first, last, starts_ms, resets_ms, resets_ms + DAY_MS)
        self._periods[phase] = period
        return period

    def during(self, query: Query, period: PeriodRange) -> Query:
        """Narrow a query to a period. Whole days are the faster to sum."""
        if self.window_ms:
            return replace(query, start_ms=period.span_ms[0], end_ms=period.resets_ms)
        return replace(query, since=period.first_day, until=period.last_day)

    def key(self, period_name: object, value: str) -> str:
        """The key of one allowance in the counters."""
        return f"{self.id} {period_name} {value}"

    def own_key(self, value: str) -> str:
        """The key of an allowance's own terms, and of its holds if those terms have a balance."""
        return f"{self.id} {OWN} {value}"

    def claim(self, value: str, time_ms: int) -> Claim:
        """The claim on the budget's own limit and period."""
        period = self.period_at(time_ms)
        key = self.key(period.name, value)
        return Claim(key, self.limit_nanos, period.expires_ms, period.resets_ms, unit=self.unit)


def blocking_scopes(budgets: Iterable[Budget], zone: tzinfo) -> list[BudgetScope]:
    return [BudgetScope(budget, zone) for budget in budgets if budget.action == "block"]
