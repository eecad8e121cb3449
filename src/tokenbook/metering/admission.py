"""Decides whether a call may be sent, and builds the record and the response if it may not.

Every live call is admitted here. The proxy, the tracker and WebSockets come through
`CallRecorder.begin_call`, and a shared server calls `admit_call` for its clients' calls.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec.structs import replace

from tokenbook.metering.live import RecordSink
from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.model.call import FIRST_RESULT, Call
from tokenbook.model.errors import Rejection
from tokenbook.model.usage import RequestBounds
from tokenbook.pricing.book import CurrentPrices
from tokenbook.wire.formats.registry import error_body

if TYPE_CHECKING:
    from tokenbook.budgets.enforcer import BudgetEnforcer


class Limits(Protocol):
    """The budgets and job limits that apply to calls, either local or on a shared server."""

    def covers(self, start: Call, tier: str | None) -> bool:
        """Whether any blocking budget applies to the call."""

    def admit(
        self,
        start: Call,
        bounds: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        """Pass the start record to `write` and take its hold. `limits` are by job id."""

    def settle(self, *results: Call) -> None:
        """Replace each call's hold with its cost, before its caller gets the last bytes."""


class LazyLimits:
    """Local limits that load on first use, since most tracked programs never need SQLite."""

    def __init__(self, prices: CurrentPrices) -> None:
        self._prices = prices

    @cached_property
    def _enforcer(self) -> "BudgetEnforcer":
        from tokenbook.budgets.enforcer import BudgetEnforcer

        return BudgetEnforcer(self._prices, has_background_sync=False)

    def covers(self, start: Call, tier: str | None) -> bool:
        return bool(self._prices.book.settings.budgets) and self._enforcer.covers(start, tier)

    def admit(
        self,
        start: Call,
        bounds: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        return self._enforcer.admit(start, bounds, limits, write, is_under_way)

    def settle(self, *results: Call) -> None:
        self._enforcer.settle(*results)


def admit_call(
    journal: RecordSink,
    limits: Limits,
    start: Call,
    bounds: RequestBounds,
    job_limits: Mapping[str, int],
    is_under_way: bool,
) -> tuple[Call, Rejection | None]:
    """Write the start record and take the call's hold, or else record its rejection.

    Returns the start record as written, and the rejection if there is one. A call that
    `is_under_way` cannot be stopped, so it is held either way and is not recorded as rejected.
    """
    write = journal.append_or_keep if is_under_way else journal.append
    start, rejection = limits.admit(start, bounds, job_limits, write, is_under_way)
    if rejection and not is_under_way:
        journal.append_or_keep(rejection_record(start, rejection))
        rejection.call_id = start.id
    return start, rejection


def check_journal(journal: RecordSink) -> None:
    """Reject a request that writes no start record, if its results could not be written."""
    if journal.is_behind:
        raise Rejection(503, "journal_unwritable", "the journal cannot be written.")


class RejectionResponse(NamedTuple):
    """An HTTP error response that tokenbook itself returns."""

    status: int
    headers: dict[str, str]
    body: bytes


def rejection_response(rejection: Rejection, shape: str) -> RejectionResponse:
    """Build the response in `shape`, the error format that the caller's SDK can read."""
    headers = {"content-type": "application/json"}
    if rejection.retry_seconds is not None:
        headers["retry-after"] = str(rejection.retry_seconds)
    if rejection.call_id:
        headers[CALL_ID_HEADER] = rejection.call_id
    body = error_body(shape, rejection.status, rejection.code, str(rejection), rejection.param)
    return RejectionResponse(rejection.status, headers, body)


def rejection_record(start: Call, rejection: Rejection) -> Call:
    """Build the result record of a call that a limit rejected."""
    return replace(
        start,
        revision=FIRST_RESULT,
        writer=None,
        held_nanos=None,
        status=rejection.status,
        error=rejection.code,
        usage_status="none",
        usage_note=str(rejection),
        rejected_by=rejection.budget,
        rejected_limit_nanos=rejection.limit_nanos,
        unpriced_model=rejection.unpriced_model,
        cost_nanos=0,
        cost_status="priced",
    )
