"""`tokenbook alerts`"""

from typing import Annotated

import typer

from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.config.loading import SETTINGS_FILE, load_settings
from tokenbook.model.errors import SettingsError, TokenbookError
from tokenbook.model.periods import now_ms
from tokenbook.services.context import open_context

_ADD_A_CHANNEL = f'Add one to {SETTINGS_FILE}, under [alerts]: notify = ["slack://..."].'

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def history(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many of the latest.")] = 20,
    form: TableOrJson = "table",
) -> None:
    """Show the latest alerts, check for new ones, or try the channels."""
    if context.invoked_subcommand:
        return
    from tokenbook.alerts.state import alert_history
    from tokenbook.render.budgets import alert_json, alerts_text

    home = default_home()
    settings = load_settings(home)
    alerts = alert_history(home, limit, settings.counters_service)
    if form == "json":
        print_json({"alerts": [alert_json(alert) for alert in alerts]})
        return
    nothing = "No alerts so far. `serve` checks for them, and so does `tokenbook alerts check`."
    print(alerts_text(reversed(alerts), settings.zone) or nothing)
    if not settings.alerts.notify:
        print(f"\nThere is no channel to send alerts to. {_ADD_A_CHANNEL}")


@app.command()
def check(form: TableOrJson = "table") -> None:
    """Run every rule once, print what is new, and send all that is owed.

    With nothing new it prints nothing. It exits with 1 if a rule or a channel failed.
    """
    from tokenbook.alerts.delivery import AlertDispatcher, configured_channels
    from tokenbook.alerts.state import alert_history
    from tokenbook.render.budgets import alert_json, alerts_text
    from tokenbook.services.alerts import check_alerts

    with open_context(default_home()) as books:
        found = check_alerts(books, now_ms())
    settings, courier = books.prices.settings, AlertDispatcher(books.home)
    courier.dispatch(configured_channels(settings.alerts), settings.counters_service)
    is_delivered = courier.wait()
    raised = found.raised
    if raised:  # Again, for what became of them. Another process may have raised some since.
        ids = {alert.id for alert in raised}
        latest = alert_history(books.home, len(ids) + 100, settings.counters_service)
        raised = [alert for alert in reversed(latest) if alert.id in ids]
    if form == "json":
        print_json({"alerts": [alert_json(alert) for alert in raised]})
    elif raised:
        print(alerts_text(raised, settings.zone))
    if found.failures:
        raise TokenbookError(" ".join(found.failures))
    if not is_delivered:
        raise typer.Exit(1)


@app.command()
def test() -> None:
    """Send a test message to each channel. It exits with 1 if one fails."""
    from concurrent.futures import ThreadPoolExecutor

    from tokenbook.alerts.delivery import configured_channels

    channels = configured_channels(load_settings(default_home()).alerts)
    if not channels:
        raise SettingsError(f"There is no channel to try. {_ADD_A_CHANNEL}")
    message = "A test from tokenbook", "Alerts will arrive here."
    with ThreadPoolExecutor(len(channels)) as pool:
        failures = list(pool.map(lambda channel: channel.send("info", *message), channels))
    for channel, failure in zip(channels, failures, strict=True):
        print(f"{channel.label}: {f'failed, {failure}' if failure else 'delivered'}")
    if any(failures):
        raise typer.Exit(1)
