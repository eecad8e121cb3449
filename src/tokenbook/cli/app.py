"""The `tokenbook` command."""

import io
import sys
from typing import Annotated

import typer

from tokenbook.cli import (
    alerts,
    backup,
    budgets,
    calls,
    dashboard,
    demo,
    doctor,
    explain,
    export,
    import_,
    keys,
    migrate,
    prices,
    prune,
    reconcile,
    report,
    reprice,
    run,
    savings,
    serve,
    show,
    statement,
)
from tokenbook.config.logs import log_to_stderr
from tokenbook.model.errors import TokenbookError

app = typer.Typer(
    help="A book of account for LLM spend. It is kept in the folder that TOKENBOOK_HOME names.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("serve")(serve.serve)
app.command("dashboard")(dashboard.dashboard)
app.command("run", context_settings=run.CONTEXT)(run.run)
app.command("demo")(demo.demo)
app.command("import")(import_.import_files)
app.command("report")(report.report)
app.command("calls")(calls.calls)
app.command("show")(show.show)
app.command("explain")(explain.explain)
app.command("savings")(savings.savings)
app.add_typer(budgets.app, name="budgets")
app.add_typer(alerts.app, name="alerts")
app.add_typer(keys.app, name="keys")
app.command("export")(export.export)
app.add_typer(prices.app, name="prices")
app.command("reprice")(reprice.reprice)
app.command("reconcile")(reconcile.reconcile)
app.command("statement")(statement.statement)
app.command("doctor")(doctor.doctor)
app.command("backup")(backup.backup)
app.command("prune")(prune.prune)
app.command("migrate")(migrate.migrate)


def _print_version(asked: bool) -> None:
    if asked:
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
    # Tags come in every script, whatever the locale's encoding can hold.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="tokenbook")
    except TokenbookError as error:
        sys.exit(f"tokenbook: {error}")
