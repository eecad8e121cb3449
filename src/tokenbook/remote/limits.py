"""The server's budgets, as a tracked program meets them."""

from collections.abc import Callable, Mapping
from datetime import UTC

import msgspec
from msgspec.structs import replace

from tokenbook.budgets import refusals
from tokenbook.budgets.scope import blocking_scopes
from tokenbook.config.budget import Budget
from tokenbook.metering.tags import tags_from
from tokenbook.model.call import Call
from tokenbook.model.errors import Denied
from tokenbook.model.usage import Ceiling
from tokenbook.remote.attribute import stamped
from tokenbook.remote.link import Link, Unanswered
from tokenbook.remote.messages import MAX_RECORDS, HoldRequest, Terms, Verdict


def _for_any_model(budget: Budget) -> Budget:
    """Only the server's price book knows every name that a model goes by."""
    where = {name: values for name, values in budget.where.items() if name != "model"}
    unless = {name: values for name, values in budget.unless.items() if name != "model"}
    return replace(budget, where=where, unless=unless)


class Coverage:
    """Which calls may be under a `block` budget."""

    def __init__(self, terms: Terms) -> None:
        self._key = terms.key_name, tags_from(terms.key_tags)
        self.scopes = blocking_scopes(map(_for_any_model, terms.budgets), UTC)

    def as_booked(self, record: Call) -> Call:
        return stamped(record, *self._key)

    def covers(self, start: Call, tier: str | None) -> bool:
        if not self.scopes:
            return False
        start = replace(self.as_booked(start), tier=tier)
        return any(scope.allowance_of(start) is not None for scope in self.scopes)


class RemoteLimits:
    """`budgets.gate.Gate` describes each method."""

    def __init__(self, link: Link, coverage: Callable[[], Coverage | None]) -> None:
        self._link, self._coverage = link, coverage
        # Results go with the next hold too, which must not find their holds in its way.
        self._settled: dict[str, Call] = {}

    def covers(self, start: Call, tier: str | None) -> bool:
        coverage = self._coverage()  # None until the server has been heard from.
        return coverage is None or coverage.covers(start, tier)

    def admit(
        self,
        start: Call,
        ceiling: Ceiling,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Denied | None]:
        try:
            verdict = self._ask(HoldRequest(_raw(start), ceiling, dict(limits), is_under_way))
        except Unanswered as error:
            write(start)
            if error.status in (400, 401, 403):
                return start, Denied(error.status, "hold_refused", f"{error} It was not sent.")
            if (fails_open := self._link.server.fails_open) is None:
                fails_open = error.is_outage and not limits and self._coverage() is None
            return start, None if fails_open else refusals.for_failure(_sentence(error))
        start = replace(start, held_nanos=verdict.held_nanos, asked_model=verdict.asked_model)
        start = replace(start, id=verdict.call_id)
        write(start)
        refusal = verdict.refusal
        return start, Denied(*msgspec.structs.astuple(refusal)) if refusal else None

    def settle(self, result: Call) -> None:
        self._settled[result.id] = result

    def _ask(self, hold: HoldRequest) -> Verdict:
        if self._link.is_slow_to_fail and (trouble := self._link.trouble):
            raise Unanswered(str(trouble))  # The outbox is trying, so no call has to wait.
        settled = list(self._settled.copy().values())
        records = [_raw(result) for result in settled[-MAX_RECORDS // 20 :]]
        verdict = self._link.report(records=records, hold=hold).verdict
        for result in settled:
            self._settled.pop(result.id, None)
        assert verdict is not None
        return verdict


def _raw(record: Call) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(record))


def _sentence(error: Exception) -> str:
    return str(error)[:1].upper() + str(error)[1:]
