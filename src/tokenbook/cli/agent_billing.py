"""`tokenbook billing`."""

import sys
from typing import Annotated, Literal

import typer

from tokenbook.cli.billing_answers import store_answer
from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import text_column, warn_of_budgets
from tokenbook.config.home import default_home
from tokenbook.model.errors import InputError
from tokenbook.render.machine import print_json
from tokenbook.render.tables import print_table
from tokenbook.services.context import open_context

_AGENT_HELP = (
    "claude-code, codex or gemini-cli; claude-code/login for its sessions on a login; "
    "or with another provider, as in claude-code/zai."
)
_HOW_HELP = "`billed` if you pay by the token, as with an API key."
_SINCE_HELP = "The first day that this applies to, if you changed plans."


def billing(
    agent: Annotated[str | None, typer.Argument(metavar="AGENT", help=_AGENT_HELP)] = None,
    how: Annotated[Literal["billed", "subscription"] | None, typer.Argument(help=_HOW_HELP)] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help=_SINCE_HELP)] = None,
    output_format: TableOrJson = "table",
) -> None:
    """Show or change how a coding agent's calls are paid for, where its logs cannot tell."""
    from tokenbook.services.agent_billing import list_billing

    if (agent or since) and not how:
        raise InputError("Name the agent and how it is paid for: tokenbook billing codex billed")
    with open_context(default_home()) as context:
        if agent and how:
            message = store_answer(context, agent, how, since)
            print(message, file=sys.stderr if output_format == "json" else sys.stdout)
            warn_of_budgets(context)
        routes = list_billing(context)
    if output_format == "json":
        print_json({"agents": routes})
    elif not routes:
        print("No imported log has needed an answer.")
    elif not agent:
        names = text_column("agent", [route.name for route in routes])
        answers = text_column("billing", [route.billing or "not answered" for route in routes])
        print_table([names, answers, text_column("since", [route.since for route in routes])])
