"""`tokenbook migrate`"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tokenbook.config.home import default_home
from tokenbook.config.loading import SETTINGS_FILE
from tokenbook.config.service_url import COUNTERS, STORE, ServiceUrl, parse_service_url
from tokenbook.model.errors import InputError, SettingsError
from tokenbook.render.tables import format_amounts
from tokenbook.services.context import load_prices

_TO_HELP = f"sqlite, or a URL such as {STORE.example}. Default: what the settings name."


def migrate(
    to: Annotated[str | None, typer.Option(metavar="STORE", help=_TO_HELP)] = None,
) -> None:
    """Move the ledger between SQLite and ClickHouse while calls go on. Run it again to resume."""
    from tokenbook.services import migrate as moving

    home = default_home()
    prices = load_prices(home)
    configured = prices.settings.store_service
    target = configured if to is None else _named(to, configured)
    with _progress() as advance:
        moved = moving.migrate(home, prices, target, advance)
    place = moving.place_name(home, target)
    if moved is None:
        print(f"The ledger is in {place} already. --to names another store.")
    else:
        totals = moved.total.totals
        print(
            f"Moved {totals.calls:,} calls ({format_amounts([moved.total.cost_nanos])[0]}; "
            f"{totals.calls - totals.priced:,} not priced) to {place}.\n"
            f"Equal in both: {moved.days_and_models:,} totals by day and model, {moved.kinds:,} by "
            f"day, model and token kind, and {moved.bills:,} bills.\n"
            f"{moved.source} is now an old copy, which you may delete after the next step."
        )
    if str(configured) != str(target):
        edit = f'Write store = "{target}" at the top of' if target else "Take `store` out of"
        print(f"{edit} {home / SETTINGS_FILE}.")
    if target and not prices.settings.counters:
        print(
            'Budgets and alerts need counters = "local" there too, or for several proxies '
            f'counters = "{COUNTERS.example}".'
        )
    if moved or str(configured) != str(target):
        print("Restart `tokenbook serve` if it runs. Until then its calls wait in the journal.")


def _named(to: str, configured: ServiceUrl | None) -> ServiceUrl | None:
    if to.lower() == "sqlite":
        return None
    try:
        named = parse_service_url(to, STORE)
    except SettingsError as error:
        raise InputError(f"--to takes sqlite or the URL of a {error}") from None
    # The settings may have its password.
    return configured if str(configured) == str(named) and not named.url_password else named


@contextmanager
def _progress() -> Iterator[Callable[[int, int], None]]:
    from rich.console import Console
    from rich.progress import Progress

    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Moving", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
