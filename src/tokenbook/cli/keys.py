"""`tokenbook keys`"""

import re
import sys
from datetime import timedelta, tzinfo
from typing import Annotated, get_args

import typer

from tokenbook.cli.options import TableOrJson
from tokenbook.cli.output import print_json
from tokenbook.config.home import default_home
from tokenbook.config.loading import load_settings
from tokenbook.model.errors import InputError, suggest
from tokenbook.model.periods import (
    DAY_MS,
    HOUR_MS,
    day_start_ms,
    from_ms,
    now_ms,
    parse_call_time_ms,
)
from tokenbook.render.tables import TextColumn, print_table, printable
from tokenbook.reports.queries import parse_days

app = typer.Typer(
    help="Issue keys for the proxy, the ledger and the dashboard.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
_UNITS = {"s": 1000, "m": 60_000, "h": HOUR_MS, "d": DAY_MS, "w": 7 * DAY_MS}
_Many = list[str] | None


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The `key` field of its calls.")],
    feature: Annotated[str | None, typer.Option(help="The feature of all its calls.")] = None,
    user: Annotated[str | None, typer.Option(help="The user of all its calls.")] = None,
    tag: Annotated[
        _Many, typer.Option(metavar="NAME=VALUE", help="A tag that callers cannot override.")
    ] = None,
    provider: Annotated[
        _Many, typer.Option(help="A provider or account that it may use. Default: all.")
    ] = None,
    model: Annotated[
        _Many, typer.Option(help="A model that it may use; * matches any text. Default: all.")
    ] = None,
    grant: Annotated[
        _Many, typer.Option(help="More than inference: files, stored, batches or lookups.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="30d, 12h, or its last day: 2027-06-30.")
    ] = None,
    ledger_only: Annotated[
        bool, typer.Option("--ledger-only", help="For track(server=...) and spans, not the proxy.")
    ] = False,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="For signing in to the dashboard, and no calls.")
    ] = False,
) -> None:
    """Make a key and print it, this once. --tag, --provider, --model and --grant repeat."""
    from tokenbook.keys.store import create_key
    from tokenbook.wire.spec import Grant

    home = default_home()
    settings = load_settings(home)
    tags = _tags(tag or [], feature=feature, user=user)
    if dashboard and (tags or ledger_only or provider or model or grant):
        raise InputError("A --dashboard key sees everything, and takes no option but --expires.")
    if ledger_only and (provider or model or grant):
        raise InputError("--provider, --model and --grant bind the proxy, not a --ledger-only key.")
    accounts = {account.path_name: account for account in settings.accounts()}
    key, secret = create_key(
        home,
        name,
        use="dashboard" if dashboard else "ledger" if ledger_only else "calls",
        tags=tags,
        providers=_listed("--provider", provider, list(accounts)),
        models=_listed("--model", model),
        grants=_listed("--grant", grant, list(get_args(Grant))),
        expires_ms=None if expires is None else _expiry_ms(expires, settings.zone),
    )
    print(secret, flush=True)
    print(f"This is the key {name}. Copy it now: it cannot be shown again.", file=sys.stderr)
    if key.use == "calls" and not any(
        account.settings.key_env for name, account in accounts.items() if key.allows_account(name)
    ):
        print(
            "To have it stand for a provider's key, name that key's variable in tokenbook.toml, "
            'as in key_env = "OPENAI_API_KEY" under [providers.openai].',
            file=sys.stderr,
        )


@app.command("list")
def list_keys(output: TableOrJson = "table") -> None:
    """Every key that was made, and what it may do."""
    from tokenbook.keys.store import read_keys

    home, now = default_home(), now_ms()
    keys = read_keys(home)
    if output == "json":
        print_json([key.to_json(now) for key in keys])
        return
    if not keys:
        print("There are no keys. Make one with `tokenbook keys create NAME`.")
        return
    zone = load_settings(home).zone

    def when(ms: int | None) -> str:
        return "never" if ms is None else f"{from_ms(ms).astimezone(zone):%Y-%m-%d %H:%M}"

    cells: dict[str, list[str]] = {
        "Name": [key.name for key in keys],
        "State": [key.state(now) for key in keys],
        "For": [", ".join((key.use, *key.grants)) for key in keys],
        "Providers": [", ".join(k.providers) or "all" * (k.use == "calls") for k in keys],
        "Models": [", ".join(k.models) or "all" * (k.use == "calls") for k in keys],
        "Tags": [", ".join(map("=".join, key.tags.items())) for key in keys],
        "Expires": [when(key.expires_ms) for key in keys],
    }
    print_table(
        TextColumn(title, list(map(printable, texts)), numeric=False, shrinks=title != "Name")
        for title, texts in cells.items()
    )


@app.command()
def revoke(name: Annotated[str, typer.Argument(help="Its name, or the key itself.")]) -> None:
    """Refuse a key from now on. A running server takes this up within a second."""
    from tokenbook.keys.store import revoke_key

    print(f"The key {revoke_key(default_home(), name).name} is revoked.")


def _tags(pairs: list[str], **named: str | None) -> dict[str, str]:
    from tokenbook.metering.tags import parse_tags

    given = {name: value for name, value in named.items() if value is not None}
    for pair in pairs:
        name, _, value = pair.partition("=")
        given[name.strip().lower().removeprefix("tag:")] = value.strip()
    # An empty one, as from a shell variable that is not set, would leave the tag to the caller.
    if not all(given) or not all(given.values()):
        raise InputError("A tag needs a name and a value. Write it like --tag team=search.")
    return parse_tags(given).as_dict()


def _listed(option: str, given: _Many, choices: list[str] | None = None) -> tuple[str, ...]:
    names = [name.strip() for text in given or () for name in text.split(",")]
    for name in names:
        if not name:
            raise InputError(f"{option} is empty. Give it a value, or leave it out.")
        if choices and name not in choices:
            raise InputError(f"{option} cannot be {name!r}. {suggest(name, choices)}")
    return tuple(dict.fromkeys(names))


def _expiry_ms(text: str, zone: tzinfo) -> int:
    if span := re.fullmatch(r"(\d{1,4})([smhdw])", text):
        expiry = now_ms() + int(span[1]) * _UNITS[span[2]]
    elif re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        expiry = day_start_ms(parse_days(text, zone)[1] + timedelta(1), zone)
    elif (expiry := parse_call_time_ms(text) or 0) == 0:
        raise InputError(f"{text!r} is not an expiry. Write 30d, 12h or 2027-06-30.")
    if expiry <= now_ms():
        raise InputError(f"--expires {text} is already past.")
    return expiry
