"""What a door needs of the budgets, and their gate, which loads only when a limit needs it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from tokenbook.model.call import Call
from tokenbook.model.errors import Rejection
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.current import CurrentPrices

if TYPE_CHECKING:
    from tokenbook.budgets.enforcer import BudgetEnforcer


class Limits(Protocol):
    """`budgets.gate.Gate` describes each."""

    def covers(self, start: Call, tier: str | None) -> bool: ...

    def admit(
        self,
        start: Call,
        ceiling: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]: ...

    def settle(self, result: Call) -> None: ...


class LimitsOnDemand:
    """For a program of the user's, most of which never need SQLite."""

    def __init__(self, prices: CurrentPrices) -> None:
        self._prices = prices

    @cached_property
    def _gate(self) -> "BudgetEnforcer":
        from tokenbook.budgets.enforcer import BudgetEnforcer

        return BudgetEnforcer(self._prices, is_tended=False)

    def covers(self, start: Call, tier: str | None) -> bool:
        return bool(self._prices.book.settings.budgets) and self._gate.covers(start, tier)

    def admit(
        self,
        start: Call,
        ceiling: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        return self._gate.admit(start, ceiling, limits, write, is_under_way)

    def settle(self, result: Call) -> None:
        self._gate.settle(result)
