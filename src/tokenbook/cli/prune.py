"""`tokenbook prune`"""

from datetime import datetime
from typing import Annotated

import typer

from tokenbook.config.home import default_home
from tokenbook.model.errors import InputError
from tokenbook.render.tables import format_amounts, printable
from tokenbook.reports.queries import parse_days
from tokenbook.services.context import AppContext, open_context

_BEFORE_HELP = "Replace the calls before this day with summaries: 2026-12-20, 2026-12 or 90d."
_FORGET_HELP = "Leave these out of the summaries: user, session or tag:NAME. Repeatable."
_EVERYWHERE_HELP = "Take the name out of others' calls and prompts, even if it is a common word."
_NOT_YET = "Nothing has changed yet. Add --apply to do it. It cannot be undone."


def prune(
    before: Annotated[str | None, typer.Option(metavar="DATE", help=_BEFORE_HELP)] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Erase this user.")] = None,
    forget: Annotated[list[str] | None, typer.Option(metavar="FIELDS", help=_FORGET_HELP)] = None,
    everywhere: Annotated[bool, typer.Option("--everywhere", help=_EVERYWHERE_HELP)] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Make the changes.")] = False,
) -> None:
    """Drop old calls, or erase one user, and keep the totals."""
    from tokenbook.services.prune import fields_to_forget

    if (before is None) == (user is None):
        raise InputError("Give either --before DATE, to drop old calls, or --user NAME, to erase.")
    if everywhere and user is None:
        raise InputError("--everywhere goes with --user NAME.")
    fields = fields_to_forget(forget or ())
    with open_context(default_home()) as books:
        if before is not None:
            _drop_old(books, before, fields, apply)
        elif user is not None:
            _erase(books, user, fields, everywhere, apply)


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"


def _sum(calls: int, not_priced: int, nanos: int | None) -> str:
    return f"{_calls(calls)} ({format_amounts([nanos])[0]}; {not_priced:,} not priced)"


def _drop_old(books: AppContext, before: str, forget: list[str], apply: bool) -> None:
    from tokenbook.services import prune as pruning

    zone = books.prices.settings.zone
    day = parse_days(before, zone)[0]
    if day > datetime.now(zone).date():
        raise InputError(f"{day} has not come yet. The latest day for --before is today.")
    plan = pruning.preview_prune(books, day, forget)
    totals = plan.total.totals
    if apply:
        pruning.prune(books, day, forget)
    calls = _sum(totals.calls, totals.calls - totals.priced, plan.total.cost_nanos)
    done = "are now" if apply else "would become"
    print(f"{calls} from before {day} in {zone} {done} summaries. Totals stay as they are.")
    if forget:
        print(f"The summaries forget: {printable(', '.join(forget))}.")
    if plan.pending:
        print(f"Kept, as they have not ended: {_calls(plan.pending)}.")
    if not apply and totals.calls > totals.priced:
        print("A summary cannot be repriced, so see `tokenbook doctor` first.")
    if not apply and totals.calls:
        print(_NOT_YET)


def _erase(books: AppContext, name: str, forget: list[str], everywhere: bool, apply: bool) -> None:
    from tokenbook.ledger.retention.erasure import ERASED
    from tokenbook.services.prune import erase

    forget = [field for field in forget if field not in ("user", "session")]  # They go anyway.
    found = erase(books, name, forget, everywhere, apply)
    done, shown = "are now" if apply else "would become", printable(name)
    if found.calls:
        calls = _sum(found.calls, found.not_priced, found.cost_nanos)
        print(f"{calls} of {shown} {done} summaries of the user {ERASED}. Totals stay as they are.")
    else:
        print(f"No call has the user {shown}.")
    if found.mentions:
        fate = "has been" if apply else "would be"
        print(f"The name {fate} taken out of {_calls(found.mentions)} of others.")
    if found.spared is not None:
        print(
            f"{shown} may mean something else too, so it stays in {_calls(found.spared)}, and in "
            "others' prompts and alerts. If it always means this user, add --everywhere."
        )
    for budget, nanos in found.freed.items():
        usd = format_amounts([nanos])[0]
        print(f"Under the budget {budget!r}, {usd} that is spent can then be spent again.")
    for budget, nanos in found.charged.items():
        usd = format_amounts([nanos])[0]
        print(f"The budget {budget!r} then counts {usd} that it has left out so far.")
    if found.kept_tags and not apply:
        tags = printable(",".join(f"tag:{tag}" for tag in sorted(found.kept_tags)[:20]))
        print(f"Some tags would stay. If they identify the user, add --forget {tags}.")
    for file in found.own_files:
        print(f"{file} has the name too, and is yours to change.")
    if apply and found.in_flight:
        print(
            f"In flight: {_calls(found.in_flight)}, whose end puts the name in the journal once "
            "more. Run this again afterwards."
        )
    if apply:
        shared = ", and run this on each proxy's machine" * books.store.is_shared
        print(f"Delete the backups and exports that were made before now{shared}.")
    elif found.calls or found.mentions:
        print(_NOT_YET)
