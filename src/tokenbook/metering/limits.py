"""What a door needs of the budgets, and their gate, which loads only when a limit needs it."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import Rejection
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.current import CurrentPrices
from tokenbook.wire.formats.registry import error_body

if TYPE_CHECKING:
    from tokenbook.budgets.enforcer import BudgetEnforcer


class RejectionResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def rejection_response(denied: Rejection, shape: str) -> RejectionResponse:
    headers = {"content-type": "application/json"}
    if denied.retry_seconds is not None:
        headers["retry-after"] = str(denied.retry_seconds)
    if denied.call_id:
        headers[CALL_ID_HEADER] = denied.call_id
    body = error_body(shape, denied.status, denied.code, str(denied))
    return RejectionResponse(denied.status, headers, body)


def rejection_record(start: Call, denied: Rejection) -> Call:
    """The result of a call that a limit did not let through."""
    return replace(
        start,
        revision=FIRST_RESULT,
        writer=None,
        held_nanos=None,
        status=denied.status,
        error=denied.code,
        usage_status="none",
        usage_note=str(denied),
        rejected_by=denied.budget,
        rejected_limit_nanos=denied.limit_nanos,
        unpriced_model=denied.unpriced_model,
        cost_nanos=0,
        cost_status="priced",
    )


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


class LazyLimits:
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
