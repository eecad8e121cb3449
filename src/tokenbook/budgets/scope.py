"""Which calls a budget counts, in which period and against whose allowance."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta, tzinfo
from functools import lru_cache, partial
from typing import TypeVar

import msgspec

from tokenbook.config.sections import Budget
from tokenbook.ledger.query import Group
from tokenbook.model.call import DEFAULT_ACCOUNT, TAG_PREFIX, Call
from tokenbook.model.model_names import undated_name
from tokenbook.model.periods import day_start_ms, from_ms, period_days
from tokenbook.model.usage import STANDARD_TIER

Value = TypeVar("Value")
# Gives a call's value of a dimension.
DimensionReader = Callable[[str], object]

# The allowance of the calls that lack the `per` tag, and the only one of a budget with no `per`.
SHARED = ""
_WHEN_UNSAID = {"tier": STANDARD_TIER, "account": DEFAULT_ACCOUNT}


class PeriodRange(msgspec.Struct, frozen=True):
    # As a report names it. The rest is None for a budget that never resets.
    name: str = "total"
    first_day: date | None = None
    last_day: date | None = None
    starts_ms: int | None = None
    resets_ms: int | None = None


@lru_cache(maxsize=1024)
def _plain_model(name: object) -> str:
    """A request names a model, and its reply the snapshot that served it."""
    return undated_name(str(name or "").lower().rpartition("models/")[2])


def dimension_value(call: Call, dimension: str) -> object:
    if dimension.startswith(TAG_PREFIX):
        return call.tags.get(dimension.removeprefix(TAG_PREFIX))
    return getattr(call, dimension)


class BudgetScope:
    def __init__(self, budget: Budget, zone: tzinfo) -> None:
        self.budget, self.zone, self.limit_nanos = budget, zone, budget.limit_nanos
        conditions = budget.conditions()
        # Not of the name or the limit, so that changing those needs no new count.
        self.id = hashlib.sha256(
            repr((budget.period, budget.per, conditions)).encode()
        ).hexdigest()[:12]
        self._conditions = [
            (name, set(map(_plain_model, values) if name == "model" else values), leaves_out)
            for name, values, leaves_out in conditions
        ]
        names = [name for name, _, _ in conditions]
        names += ["asked_model"] if "model" in names else []
        # What the ledger is to be grouped by, for `allowances_in`.
        self.dimensions = tuple(dict.fromkeys(filter(None, (budget.per, *names))))
        self._period = PeriodRange()

    def allowance(self, read: DimensionReader) -> str | None:
        """The `per` value that a call counts against; None if it is not this budget's."""
        for name, values, leaves_out in self._conditions:
            if name == "model":
                asked = read("asked_model")
                has_one = _plain_model(read(name)) in values or (
                    bool(asked) and _plain_model(asked) in values
                )
            else:
                has_one = str(read(name) or _WHEN_UNSAID.get(name, "")) in values
            if has_one == leaves_out:
                return None
        per = self.budget.per
        return str(read(per) or _WHEN_UNSAID.get(per, SHARED)) if per else SHARED

    def allowance_of(self, call: Call) -> str | None:
        return self.allowance(partial(dimension_value, call))

    def allowances_in(
        self, groups: Iterable[tuple[Group, Value]]
    ) -> Iterator[tuple[str, Group, Value]]:
        """For the groups that count: the allowance, what follows `dimensions`, and the figure."""
        width, per = len(self.dimensions), self.budget.per
        # The conditions are judged once for all who share them, as there may be very many users.
        skipped = bool(per) and all(name != per for name, _, _ in self._conditions)
        verdicts: dict[Group, str | None] = {}
        for group, figure in groups:
            if (shared := group[skipped:width]) not in verdicts:
                read = dict(zip(self.dimensions[skipped:], shared, strict=True)).get
                verdicts[shared] = self.allowance(read)
            value = verdicts[shared]
            if value is not None and skipped and group[0]:
                value = str(group[0])
            if value is not None:
                yield value, group[width:], figure

    def period_at(self, time_ms: int) -> PeriodRange:
        period, kind = self._period, self.budget.period
        if kind == "total" or (period.starts_ms or 0) <= time_ms < (period.resets_ms or 0):
            return period
        first, last = period_days(kind, from_ms(time_ms).astimezone(self.zone).date())
        period = self._period = PeriodRange(
            first.isoformat()[: 7 if kind == "month" else 10],
            first,
            last,
            day_start_ms(first, self.zone),
            day_start_ms(last + timedelta(1), self.zone),
        )
        return period

    def key(self, period_name: object, value: str) -> str:
        """Names one allowance among the counters."""
        return f"{self.id} {period_name} {value}"


def blocking_scopes(budgets: Iterable[Budget], zone: tzinfo) -> list[BudgetScope]:
    return [BudgetScope(budget, zone) for budget in budgets if budget.action == "block"]
