"""`tokenbook budgets`"""

from typing import Annotated

import typer

from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.model.errors import InputError, suggest
from tokenbook.model.money import usd_text
from tokenbook.model.periods import now_ms
from tokenbook.reports.queries import UNTAGGED_LABEL
from tokenbook.services.context import open_context

FULLEST = 10
_EXAMPLE = """[[budgets]]
name = "monthly"
limit_usd = 100
period = "month"
action = "block"
"""

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def budgets(
    context: typer.Context,
    every: Annotated[
        bool, typer.Option("--all", help=f"Every allowance, not only the {FULLEST} fullest.")
    ] = False,
    output: TableOrJson = "table",
) -> None:
    """What each budget has spent, holds and has left, and its forecast."""
    if context.invoked_subcommand:
        return
    from tokenbook.render.budgets import print_budget_status
    from tokenbook.services.budgets import current_standings

    with open_context(default_home()) as books:
        found = current_standings(books)
    if output == "json":
        print_json({"budgets": [standing.to_json() for standing in found]})
        return
    if not found:
        print(
            f"There are no budgets. Add one to {books.home / SETTINGS_FILE}:\n\n{_EXAMPLE}", end=""
        )
    for number, standing in enumerate(found):
        print("\n" if number else "", end="")
        print_budget_status(standing, None if every else FULLEST)
    if any(allowance.assumed_nanos for standing in found for allowance in standing.allowances):
        print(
            "\nAssumed: calls that were cut or showed no usage count at their hold. "
            "`tokenbook budgets release NAME` takes that back."
        )


@app.command()
def release(
    name: Annotated[str, typer.Argument(help="The budget.")],
    value: Annotated[
        str | None, typer.Option("--for", metavar="VALUE", help="Only this user's, or the like.")
    ] = None,
    call: Annotated[str | None, typer.Option(metavar="ID", help="Only this call's.")] = None,
) -> None:
    """Take back this period's assumed spend. Those calls then count at their known cost."""
    from tokenbook.budgets.scope import SHARED, BudgetScope
    from tokenbook.budgets.status import release_holds, rows_counted_at_hold

    with open_context(default_home()) as books, books.store.writing():
        settings = books.prices.settings
        known = {budget.name: budget for budget in settings.budgets}
        if name not in known:
            raise InputError(
                f"There is no budget {name!r}. {suggest(name, known) if known else ''}"
            )
        if value is not None and not known[name].per:
            raise InputError(f"The budget {name!r} has no `per`. Leave out --for.")
        scope, value = (
            BudgetScope(known[name], settings.zone),
            SHARED if value == UNTAGGED_LABEL else value,
        )
        rows = rows_counted_at_hold(books.store, scope, value, now_ms())
        calls = release_holds(books.store, (row for row in rows if call in (None, row.call.id)))
    nanos = sum(released.assumed_nanos for released in calls)
    told = f"Released ${usd_text(nanos)}, assumed for {len(calls):,} call{'s' * (len(calls) != 1)}."
    print(told if calls else "There is no such assumed spend in this period.")
