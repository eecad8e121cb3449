"""`tokenbook demo`"""

import os
import signal
import sys
import tempfile
import threading
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.first_call import command
from tokenbook.cli.report import print_report
from tokenbook.config.home import HOME_VARIABLE, default_home, make_private_folder
from tokenbook.model.errors import InputError
from tokenbook.reports.queries import parse_query
from tokenbook.reports.report import build_report
from tokenbook.services.context import open_context

if TYPE_CHECKING:
    from socket import socket

# Not the real dashboard's, where a bookmark or a scraper would meet made-up figures.
DEMO_PORT = 4102
_HOST = "127.0.0.1"


def demo(
    serve: Annotated[
        bool | None,
        typer.Option(
            "--serve/--no-serve",
            help="Serve the dashboard until Ctrl-C, or only print. "
            "[default: serve in a terminal, or if --port is given]",
            show_default=False,
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"[default: {DEMO_PORT}, or any free port]"),
    ] = None,
    browser: Annotated[bool, typer.Option(help="From a terminal, open the dashboard.")] = True,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Keep the ledger in this new folder, to try commands."),
    ] = None,
) -> None:
    """Open the dashboard on made-up calls. Needs no key or network, and spares your ledger."""
    from tokenbook.demo.home import fill_home
    from tokenbook.proxy.startup import listen
    from tokenbook.web.server.site import listen_or_any_port

    if keep:
        _claim(keep)
    listener = None
    if serve or (serve is None and (port is not None or sys.stdout.isatty())):
        listener = listen_or_any_port(_HOST, DEMO_PORT) if port is None else listen(_HOST, port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the folder is removed.
    with (
        nullcontext(keep) if keep else tempfile.TemporaryDirectory(None, "tokenbook-demo-") as path
    ):
        home = Path(path).absolute()
        fill_home(home, datetime.now(UTC))
        _print_report(home)
        if keep:
            print(f"\nSet {HOME_VARIABLE}={home} to run any command on these calls.")
        else:
            print("\nTo try the commands on these calls, add --keep FOLDER.")
        print(f"For your own calls, run `{command()} serve`.")
        if listener:
            _serve(home, listener, browser and _has_browser())
        else:
            print(f"To see all this in the dashboard, run `{command()} demo --serve`.")


def _claim(folder: Path) -> None:
    if folder.resolve() == default_home().resolve():
        raise InputError(f"{folder} is your own ledger's place. Name a new folder.")
    try:
        make_private_folder(folder)
        problem = "It is not empty" if any(folder.iterdir()) else None
    except OSError as error:
        problem = error.strerror
    if problem:
        raise InputError(f"The demo cannot be kept in {folder}. {problem}. Name a new folder.")


def _print_report(home: Path) -> None:
    from tokenbook.demo.features import tour_stops
    from tokenbook.demo.traffic import DAYS

    with open_context(home) as books:
        zone = books.prices.settings.zone
        print(f"{DAYS} days of a made-up company's calls to four providers.\n")
        print("$ tokenbook report --by feature --since 30d\n")
        query = parse_query(zone, ["feature"], since="30d")
        print_report(build_report(books.store, query, books.prices.catalog))
    print("\nThings to find:\n")
    for find in tour_stops(datetime.now(zone).date()):
        print(f"  {find.what}\n    {find.page} page, or `tokenbook {find.command}`")


def _serve(home: Path, listener: "socket", opens_browser: bool) -> None:
    import webbrowser

    from tokenbook.web.server.serving import DashboardServer
    from tokenbook.web.server.site import Site

    site = Site(home, listener)
    server = DashboardServer(site)
    server.stop_on_signals()
    print(f"\nThe dashboard is on {site.url}\nCtrl-C stops it.", flush=True)
    if opens_browser:  # Some browsers are waited for until they close.
        threading.Thread(target=webbrowser.open, args=(site.url,), daemon=True).start()
    server.run_until_stopped()


def _has_browser() -> bool:
    """With no screen, `webbrowser` would start a text browser on top of the report."""
    has_screen = any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    return sys.stdout.isatty() and (has_screen or sys.platform in ("darwin", "win32"))
