"""What a caller is told when a limit turns its call down."""

from tokenbook.budgets.claims import Hold, Shortfall
from tokenbook.budgets.scope import BudgetScope
from tokenbook.config.sections import Budget
from tokenbook.model.call import Call
from tokenbook.model.errors import Rejection
from tokenbook.model.money import usd_text
from tokenbook.model.periods import from_ms

EXCEEDED, BUSY, UNPRICED, UNAVAILABLE = (
    f"budget_{reason}" for reason in ("exceeded", "busy", "unpriced", "unavailable")
)
RETRY_SECONDS = 2
_NO_PRICE = " has no price"


def was_refused_by(note: object, budget: Budget) -> bool:
    """Only the note of an EXCEEDED row says which budget turned it down, and under what limit."""
    return str(note).startswith(_title(budget)) and _of_limit(budget.limit_nanos) in str(note)


def lacks_price(note: object) -> bool:
    """Whether the note of an UNPRICED row blames its model, and not its request."""
    return _NO_PRICE in str(note)


def _title(budget: Budget) -> str:
    return f"the budget {budget.name!r}"


def _of_limit(limit_nanos: int) -> str:
    return f" of ${usd_text(limit_nanos)} is spent"


def _named(scope: BudgetScope | None, value: str = "") -> str:
    if scope is None:
        return "this job's limit"
    name, per = _title(scope.budget), scope.budget.per
    if not per:
        return name
    return f"{name} for {per} {value[:100]!r}" if value else f"{name} for calls with no {per}"


def for_shortfall(
    short: Shortfall, hold: Hold, scope: BudgetScope | None, time_ms: int
) -> Rejection:
    name = _named(scope, short.claim.key.split(" ", 2)[-1])
    spent = f"${usd_text(short.spent_nanos)}{_of_limit(short.claim.limit_nanos)}"
    if short.reason == "busy":
        message = (
            f"{name} is taken up by calls in flight: {spent}, ${usd_text(short.held_nanos)} is "
            f"held for them, and this call may cost ${usd_text(hold.nanos)}. Try again shortly."
        )
        return Rejection(429, BUSY, message, RETRY_SECONDS)
    message = f"{name} is used up: {spent}."
    if short.spent_nanos < short.claim.limit_nanos:
        message = (
            f"{name} has too little left: {spent}, and this call may cost "
            f"${usd_text(hold.bounded_nanos)}. A lower output cap or a shorter prompt may fit."
        )
    if scope and (resets_ms := scope.period_at(time_ms).resets_ms):
        resets = from_ms(resets_ms).astimezone(scope.zone).isoformat(timespec="minutes")
        return Rejection(402, EXCEEDED, f"{message} It resets at {resets}.")
    return Rejection(402, EXCEEDED, f"{message} It does not reset.")


def for_no_price(start: Call, scope: BudgetScope | None, has_bounds: bool) -> Rejection:
    if start.model and has_bounds:
        cause = f"{start.provider}'s model {start.model!r}{_NO_PRICE}"
        fix = "Run `tokenbook prices update`, or give it one under [[prices]] in tokenbook.toml"
    else:
        what = "a batch from a file" if start.api == "batch" else "the request"
        cause, exempt = f"{what} does not tell what it can cost", f'api = "{start.api}"'
        if start.api not in ("batch", "unknown"):
            cause = "no priced model could be read from the request, or its body is streamed"
            exempt = 'model = ""'
        fix = f"To let such calls through unchecked, add unless = {{ {exempt} }} to the budget"
        fix = fix if scope else "Make the call outside the limit"
    return Rejection(402, UNPRICED, f"{cause}, so it cannot be held under {_named(scope)}. {fix}.")


def for_failure(cause: object) -> Rejection:
    message = f"a limit applies to this call, and cannot be checked. {cause} It was not sent."
    return Rejection(503, UNAVAILABLE, message, RETRY_SECONDS)
