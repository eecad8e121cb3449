"""Says how agents' calls were counted, and asks when a log cannot tell."""

import os
import sys
from typing import TYPE_CHECKING

from tokenbook.model.call import BILLED, SUBSCRIPTION
from tokenbook.model.errors import count_text
from tokenbook.render.tables import format_amounts
from tokenbook.reports.queries import parse_days
from tokenbook.services.context import AppContext

if TYPE_CHECKING:
    from tokenbook.importers.batch import ImportOutcome
    from tokenbook.services.agent_billing import Billing

_COUNTED_AS = {BILLED: "spend", SUBSCRIPTION: "subscription use"}
_GROUNDS = {
    "log": "as the log shows",
    "answer": "as you answered",
    "option": "as the option says",
    "assumed": "since the log cannot tell",
}
_CHOSEN = {
    BILLED: "The {}agent logs count as billed, so their calls are spend.",
    SUBSCRIPTION: "The {}agent logs count as subscription use, not as spend.",
}
_REPLIES: "dict[str, Billing]" = {"a": "billed", "s": "subscription"}


def store_answer(context: AppContext, name: str, how: "Billing", since: str | None = None) -> str:
    from tokenbook.services.agent_billing import set_billing

    first_day = parse_days(since, context.settings.zone)[0] if since else None
    change = set_billing(context, name, how, first_day)
    message = f"{name} counts as {_COUNTED_AS[how]} wherever its logs cannot tell."
    if change.calls:
        verb, (amount,) = (
            "adds" if how == BILLED else "removes",
            format_amounts([abs(change.cost_nanos)]),
        )
        message += f" That changes {count_text(change.calls)}, and {verb} {amount} of spend."
    if change.on_a_login:
        message += (
            f" That leaves {count_text(change.on_a_login)} on a login, for which "
            f"`tokenbook billing {name}/login {how}` answers."
        )
    if change.pruned:
        message += f" Pruned calls ({change.pruned:,}) cannot be changed."
    return message


def print_billing_decisions(outcome: "ImportOutcome", is_preview: bool) -> None:
    for route, how, grounds in sorted(outcome.billing_decisions):
        if grounds in ("log", "answer") or is_preview:
            print(f"{route}: counted as {_COUNTED_AS[how]}, {_GROUNDS[grounds]}.")


def settle_billing(
    context: AppContext, outcome: "ImportOutcome", chosen: "Billing | None", for_good: bool
) -> None:
    """Ask how the calls that no log decides are paid for, unless the import's option says so.

    That option, `chosen`, is also stored as the answer if it is `for_good`.
    """
    from tokenbook.services.agent_billing import list_billing

    routes = list_billing(context)
    if chosen and for_good:
        for name in dict.fromkeys(route.name for route in routes):
            print(store_answer(context, name, chosen))
    elif chosen:
        is_mixed = any(each.billing != chosen for each in outcome.billing_decisions)
        print(_CHOSEN[chosen].format("other " if is_mixed else ""))
    else:
        for route in routes:
            if not route.billing:
                print(_ask(context, route.name))
    if outcome.some_stay_billed:
        print("Some calls stay spend, as they were seen live or imported as billed.")


def _ask(context: AppContext, name: str) -> str:
    problem = f"The logs of {name} do not show whether you pay by the token or have a subscription."
    if all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)) and _is_foreground():
        print(problem)
        problem = "No answer was given."
        billed = "a Console account" if name.endswith("/login") else "an API key"
        print(f"Type a for {billed}, s for a subscription, or nothing to decide later: ", end="")
        sys.stdout.flush()
        if how := _REPLIES.get(sys.stdin.readline().strip().lower()[:1]):
            return f"{store_answer(context, name, how)} `tokenbook billing` can change this."
    return (
        f"{problem}\nUntil you answer, those calls count as subscription use, and your spend "
        "may be higher than reported.\n"
        f"To answer, run `tokenbook billing {name} billed` (or `subscription`), or pass --billed.\n"
        "`tokenbook report --where billing=subscription --by model` shows their list value."
    )


def _is_foreground() -> bool:
    """A background job that reads from its terminal is stopped."""
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (AttributeError, OSError):  # No job control applies.
        return True
