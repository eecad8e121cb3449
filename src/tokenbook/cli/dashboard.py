"""`tokenbook dashboard`"""

from typing import Annotated

import typer

from tokenbook.cli import server_options as given
from tokenbook.config.home import default_home
from tokenbook.services.context import open_context


def dashboard(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Off loopback, it asks for a sign-in.")
    ] = "127.0.0.1",
    port: given.Port = given.DASHBOARD_PORT,
    public_url: given.PublicUrl = None,
    tls_cert: given.TlsCert = None,
    tls_key: given.TlsKey = None,
) -> None:
    """Serve the dashboard, its JSON API and metrics, without the proxy."""
    from tokenbook.proxy.startup import listen
    from tokenbook.web.server.serving import DashboardServer
    from tokenbook.web.server.site import Site, parse_origin

    home, certificate = default_home(), given.certificate_from(tls_cert, tls_key)
    origin = parse_origin(public_url)
    with open_context(home):  # Broken settings or a broken ledger are told here, not on every page.
        site = Site(home, listen(host, port), certificate, origin)
    server = DashboardServer(site)
    server.stop_on_signals()
    print(f"{given.dashboard_lines(site)}\nThe ledger is in {home}", flush=True)
    given.warn_of_clear_text(site.url)
    server.run_until_stopped()
