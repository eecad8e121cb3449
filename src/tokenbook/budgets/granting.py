"""Takes and resizes holds: reads the counters, applies the rules in `sharing`, and writes back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from tokenbook.budgets import rejections
from tokenbook.budgets.call_cost import SPOKEN_TOKENS
from tokenbook.budgets.counters import (
    Claim,
    Condition,
    Counters,
    Figures,
    HoldChange,
    allowance_value,
    hold_id,
)
from tokenbook.budgets.scope import BudgetScope
from tokenbook.budgets.sharing import (
    CallCost,
    Grant,
    Shortfall,
    decide,
    lasting_shortfall,
    plenty_conditions,
)
from tokenbook.budgets.terms import own_claim
from tokenbook.model.call import Call
from tokenbook.model.holds import ALL_TOKENS, HoldRequest, Remaining, Verdict, Wait
from tokenbook.model.periods import now_ms
from tokenbook.model.units import REQUESTS, TOKENS, USD, Unit

# How often to decide again when other processes keep changing the figures.
_MAX_TRIES = 20


class HoldTaking:
    """One try at taking a call's hold. Where there is plenty of room, it is one round trip."""

    # Whether the start record has been passed to `write`.
    is_writing = False

    def __init__(
        self,
        request: HoldRequest,
        claims: dict[Claim, BudgetScope | None],
        learn: Callable[[str, str], None],
        find_cost: Callable[[Unit], CallCost],
        write: Callable[[Call], None],
        may_block: bool,
    ) -> None:
        """`learn` is given the key and the text of any terms that are newer than the claims'."""
        self._request, self._start, self._claims = request, request.start, claims
        self._learn = learn
        self._find_cost, self._write, self._may_block = find_cost, write, may_block

    def take(self, counters: Counters, worst: Mapping[Unit, int]) -> Verdict:
        """`worst` is the most that the call can use of each unit that its claims count."""
        terms, stored = self._request.terms, self._request.bounds.likely_stored_tokens
        conditions = plenty_conditions(self._claims, worst, terms.stream is not None)
        before: list[Figures] = []
        start = self._start
        change = HoldChange.of(start.id, worst, conditions, start.time_ms, self._renew)
        found = counters.hold(change, self._may_block, partial(self._write_start, worst), before)
        keys = [claim.key for claim in self._claims]
        if found is None:
            return Verdict(self._start, None, None, keys, None, False, stored, remaining(before))
        costs = {unit: self._find_cost(unit) for unit in worst}
        for _ in range(_MAX_TRIES):
            grants, conditions = self._decide(costs, found)
            if isinstance(grants, Shortfall):
                if conditions:
                    counters.hold(HoldChange(self._start.id, 0, conditions), self._may_block)
                return self._turn_away(counters, grants, costs, found)
            if (newer := self._hold(counters, grants, conditions)) is None:
                cap = self._start.output_cap
                growing = (
                    held_tokens(costs[u], g.nanos, cap) for u, g in grants.items() if g.max_nanos
                )
                tokens = min(growing, default=None)
                return Verdict(
                    self._start, None, None, keys, tokens, True, stored, remaining(found)
                )
            found = newer
        busy = Shortfall("busy", found[0], worst[found[0].claim.unit])
        return self._turn_away(counters, busy, costs, found)

    def _decide(
        self, costs: Mapping[Unit, CallCost], found: Sequence[Figures]
    ) -> tuple[dict[Unit, Grant] | Shortfall, list[Condition]]:
        """Apply the same rules to each unit. The call needs a grant in all of them."""
        terms, grants, conditions = self._request.terms, {}, []
        if shortfall := lasting_shortfall(costs, terms.stream, found):
            return shortfall, []
        for unit, cost in costs.items():
            own = [figures for figures in found if figures.claim.unit == unit]
            id_, since_ms = hold_id(self._start.id, unit), terms.waiting_since_ms
            grant, more = decide(id_, cost, terms.stream, own, now_ms(), since_ms)
            if isinstance(grant, Shortfall):
                return grant, more
            grants[unit] = grant
            conditions += more
        return grants, conditions

    def _hold(
        self, counters: Counters, grants: Mapping[Unit, Grant], conditions: Sequence[Condition]
    ) -> list[Figures] | None:
        """The conditions rest on figures, so unlike those of the first try they are not renewed."""
        amounts = {unit: grant.nanos for unit, grant in grants.items()}
        recorded = {unit: grant.recorded_nanos or grant.nanos for unit, grant in grants.items()}
        cap = min((grant.cap for grant in grants.values() if grant.cap), default=None)
        change = HoldChange.of(self._start.id, amounts, conditions, self._start.time_ms)
        return counters.hold(change, self._may_block, partial(self._write_start, recorded, cap))

    def _renew(self, claim: Claim, terms: str) -> Claim:
        scope = self._claims.pop(claim)
        assert scope, "a job's limit has no terms"
        renewed = own_claim(scope, allowance_value(claim.key), self._start.time_ms, terms)
        self._claims[renewed] = scope
        self._learn(claim.terms_key, terms)
        return renewed

    def _write_start(self, held: Mapping[Unit, int], cap: int | None = None) -> None:
        start, self.is_writing = self._start, True
        # A call with fallbacks counts only under the model that served it.
        asked = None if self._request.bounds.fallbacks else start.model
        self._start = replace(
            start,
            held_nanos=held.get(USD),
            token_hold=held.get(TOKENS),
            asked_model=asked,
            output_cap=cap,
        )
        self._write(self._start)

    def _turn_away(
        self,
        counters: Counters,
        shortfall: Shortfall,
        costs: Mapping[Unit, CallCost],
        found: Sequence[Figures],
    ) -> Verdict:
        request, figures = self._request, shortfall.figures
        if shortfall.reason == "busy" and request.terms.waiting_since_ms is not None:
            return Verdict(self._start, wait=Wait(figures.claim.key, figures.spent_nanos))
        if request.is_under_way:
            grants = {
                unit: Grant(max(cost.nanos(min(cost.tokens, SPOKEN_TOKENS)), 1))
                for unit, cost in costs.items()
            }
            self._hold(counters, grants, [*map(Condition, self._claims)])
        else:
            self.is_writing = True
            self._write(self._start)
        scope = self._claims[figures.claim]
        rejection = rejections.for_shortfall(shortfall, scope, self._start.time_ms)
        return Verdict(self._start, rejection, remaining=remaining(found))


def remaining(found: Sequence[Figures]) -> list[Remaining]:
    """Holds on dollars and tokens are left out, since they are mostly given back."""
    least: dict[Unit, Remaining] = {}
    for figures in found:
        unit = figures.claim.unit
        left = figures.free_nanos if unit == REQUESTS else figures.remaining_nanos
        if unit not in least or left < least[unit].amount:
            least[unit] = Remaining(unit, left, figures.claim.resets_ms)
    return [*least.values()]


def held_tokens(cost: CallCost, nanos: int, cap: int | None) -> int:
    """The output that a stream may show under a hold of this size."""
    if not cost.is_guess and nanos >= cost.nanos(cap or cost.tokens):
        return ALL_TOKENS
    return min(max(cost.tokens_for(nanos) - cost.unseen_tokens, 0), ALL_TOKENS)


def resize_hold(
    counters: Counters,
    request: HoldRequest,
    claims: Sequence[Claim],
    cost: CallCost,
    tokens: int,
    write: Callable[[Call], None],
) -> int:
    """Hold this much of a stream's output, or as much as there is room for, and return that.

    The claims are those in one unit.
    """
    unit = claims[0].unit
    call_id, cap = request.start.id, request.start.output_cap
    most = ALL_TOKENS if cost.is_guess else cap or cost.tokens
    nanos = max(cost.nanos(min(cost.unseen_tokens + tokens, most)), 1)
    for _ in range(_MAX_TRIES):
        conditions = [Condition(claim, claim.limit_nanos - nanos) for claim in claims]
        found = counters.hold(HoldChange.of(call_id, {unit: nanos}, conditions))
        if found is None:
            # If this process dies, the call counts at the largest hold in its start records.
            field = "held_nanos" if unit == USD else "token_hold"
            if nanos > (getattr(request.start, field) or 0):
                write(replace(request.start, **{field: nanos}))
            return held_tokens(cost, nanos, cap)
        nanos = min(nanos, *(figures.free_nanos for figures in found))
        if nanos <= cost.input.bounded_nanos:
            break
    return 0
