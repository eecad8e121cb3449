"""`tokenbook serve`"""

from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli import server_options as given
from tokenbook.cli.first_call import base_urls, command
from tokenbook.config.home import DEFAULT_PORT, default_home
from tokenbook.config.loading import load_settings
from tokenbook.config.settings import is_loopback
from tokenbook.model.errors import InputError

if TYPE_CHECKING:
    from socket import socket

_HOST_HELP = "The address to listen on. Off loopback, every call and the dashboard need a key."
_DASHBOARD_PORT_HELP = f"By default {given.DASHBOARD_PORT}, or any free port if that is taken."


def serve(
    host: Annotated[str, typer.Option(help=_HOST_HELP)] = "127.0.0.1",
    port: given.Port = DEFAULT_PORT,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that relay calls.")] = 1,
    dashboard: Annotated[bool, typer.Option(help="Serve the dashboard too.")] = True,
    dashboard_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help=_DASHBOARD_PORT_HELP)
    ] = None,
    dashboard_url: given.PublicUrl = None,
    tls_cert: given.TlsCert = None,
    tls_key: given.TlsKey = None,
) -> None:
    """Run the proxy and the dashboard. Calls sent through it are metered, priced and stored."""
    from tokenbook.proxy.supervisor import Supervisor
    from tokenbook.services.background import start_background_jobs
    from tokenbook.web.server.site import Site, parse_origin
    from tokenbook.web.server.subprocess import DashboardProcess

    if not dashboard and (dashboard_port, dashboard_url) != (None, None):
        raise InputError("--dashboard-port and --dashboard-url cannot go with --no-dashboard.")
    certificate, public_url = given.certificate_from(tls_cert, tls_key), parse_origin(dashboard_url)
    home = default_home()
    settings = load_settings(home)
    supervisor = Supervisor(home, settings, host, port, workers, certificate)
    companion = None
    banner = [f"tokenbook is listening on {supervisor.url}"]
    if dashboard:
        listener = _dashboard_listener(host, port, dashboard_port)
        site = Site(home, listener, certificate, public_url, given.for_others(supervisor.url))
        companion = DashboardProcess(site)
        banner.append(given.dashboard_lines(site))
    banner += [
        f"The ledger is in {settings.store_service or home}",
        "",
        _how_to_call(supervisor.url),
    ]

    def on_ready() -> None:
        print("\n".join(banner), flush=True)
        given.warn_of_clear_text(supervisor.url)
        start_background_jobs(home, settings)
        if companion:
            companion.start()

    try:
        supervisor.run(on_ready)
    finally:
        if companion:
            companion.stop()


def _dashboard_listener(host: str, proxy_port: int, chosen: int | None) -> "socket":
    from tokenbook.proxy.startup import listen
    from tokenbook.web.server.site import listen_or_any_port

    if chosen is None:
        return listen_or_any_port(host, given.DASHBOARD_PORT if proxy_port else 0)
    try:
        return listen(host, chosen)
    except InputError as error:
        raise InputError(str(error).replace("--port", "--dashboard-port")) from None


def _how_to_call(url: str) -> str:
    keys = "and keep its API key"
    if not is_loopback(url):
        keys = f"with a key from `{command()} keys create NAME`. Every call needs one"
    return (
        f"Give your program one of these, {keys}:\n\n{base_urls(given.for_others(url))}\n\n"
        f"Then run `{command()} report`."
    )
