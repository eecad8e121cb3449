"""The `tokenbook` command and the list of its subcommands."""

import io
import sys
from typing import Annotated

import typer

from tokenbook.cli import (
    budgets,
    calls,
    demo,
    keys,
    maintenance,
    prices,
    prune,
    reconcile,
    reports,
    run,
    serve,
    transfer,
)
from tokenbook.config.logs import log_to_stderr
from tokenbook.model.errors import TokenbookError

app = typer.Typer(
    help="A ledger of LLM spend. Its data is in the folder that TOKENBOOK_HOME names.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("serve")(serve.serve)
app.command("dashboard")(serve.dashboard)
# Everything after the program's name belongs to the program, with or without `--`.
app.command("run", context_settings={"allow_interspersed_args": False})(run.run)
app.command("demo")(demo.demo)
app.command("import")(transfer.import_)
app.command("report")(reports.report)
app.command("calls")(calls.calls)
app.command("show")(calls.show)
app.command("explain")(reports.explain)
app.command("savings")(reports.savings)
app.add_typer(budgets.budgets_app, name="budgets")
app.add_typer(budgets.alerts_app, name="alerts")
app.add_typer(keys.app, name="keys")
app.command("export")(transfer.export)
app.add_typer(prices.app, name="prices")
app.command("reprice")(prices.reprice)
app.command("reconcile")(reconcile.reconcile)
app.command("statement")(reconcile.statement)
app.command("doctor")(maintenance.doctor)
app.command("backup")(maintenance.backup)
app.command("prune")(prune.prune)
app.command("migrate")(maintenance.migrate)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"tokenbook {version('tokenbook')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    log_to_stderr()


def main() -> None:
    # Tags can be in any script, which the locale's encoding may be unable to represent.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="tokenbook")
    except TokenbookError as error:
        sys.exit(f"tokenbook: {error}")
