"""The `tokenbook` command and the list of its subcommands."""

import io
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from tokenbook.config.logs import log_to_stderr
from tokenbook.model.errors import TokenbookError

if TYPE_CHECKING:
    import typer

# Each command's module in this package, and its function or its group of subcommands.
COMMANDS = {
    "serve": ("serve", "serve"),
    "dashboard": ("serve", "dashboard"),
    "sign-in": ("serve", "sign_in"),
    "run": ("run", "run"),
    "demo": ("demo", "demo"),
    "import": ("transfer", "import_"),
    "imports": ("imports", "app"),
    "billing": ("agent_billing", "billing"),
    "report": ("reports", "report"),
    "status": ("reports", "status"),
    "calls": ("calls", "calls"),
    "show": ("calls", "show"),
    "explain": ("reports", "explain"),
    "savings": ("reports", "savings"),
    "whatif": ("whatif", "whatif"),
    "budgets": ("budgets", "budgets_app"),
    "allowances": ("allowances", "allowances_app"),
    "credits": ("allowances", "credits_app"),
    "alerts": ("budgets", "alerts_app"),
    "keys": ("keys", "app"),
    "audit": ("definitions", "audit"),
    "export": ("transfer", "export"),
    "prices": ("prices", "app"),
    "reprice": ("prices", "reprice"),
    "reconcile": ("reconcile", "reconcile"),
    "bills": ("bills", "app"),
    "statement": ("statements", "statement"),
    "close": ("statements", "close"),
    "revenue": ("revenue", "app"),
    "margin": ("margin", "margin"),
    "billable": ("margin", "billable"),
    "doctor": ("maintenance", "doctor"),
    "spool": ("spool", "app"),
    "backup": ("maintenance", "backup"),
    "restore": ("restore", "restore"),
    "prune": ("prune", "prune"),
    "migrate": ("maintenance", "migrate"),
}


def build_cli(names: Iterable[str] = COMMANDS) -> "typer.Typer":
    import typer

    from tokenbook.cli.plain_values import PlainValuesGroup

    def options(
        version: Annotated[
            bool, typer.Option("--version", callback=_print_version, help="Print the version.")
        ] = False,
    ) -> None:
        log_to_stderr()

    app = typer.Typer(
        help="A ledger of LLM spend. Its data is in the folder that TOKENBOOK_HOME names.",
        cls=PlainValuesGroup,
        callback=options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in names:
        command = _load(name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:  # Everything after the name of `run`'s program belongs to it, with or without `--`.
            app.command(name, context_settings={"allow_interspersed_args": name != "run"})(command)
    return app


def _load(name: str) -> Any:
    module, attribute = COMMANDS[name]
    return getattr(import_module(f"tokenbook.cli.{module}"), attribute)


def _plain_call(arguments: list[str]) -> Callable[[], object] | None:
    """Return the call for a common command line that needs no parsing.

    These two are run often, and loading Typer would take a good part of their time.
    """
    match arguments:
        case ["import", "--agents"]:
            from tokenbook.cli.import_run import run_import
            from tokenbook.services.imports import ImportRequest

            return partial(run_import, ImportRequest([], agents=True))
        case ["run", "--", *command] if command:
            return partial(_load("run"), command)
    return None


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"tokenbook {version('tokenbook')}")
        sys.exit()


def main() -> None:
    # Tags can be in any script, which the locale's encoding may be unable to represent.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    # Load only the command that is named, so that it starts quickly.
    named = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        if sys.argv[1:] == ["--version"]:
            _print_version(True)
        elif call := _plain_call(sys.argv[1:]):
            log_to_stderr()
            call()
        else:
            build_cli(named or COMMANDS)(prog_name="tokenbook")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # It is flushed at exit.
        sys.exit(1)
    except TokenbookError as error:
        sys.exit(f"tokenbook: {error}")
