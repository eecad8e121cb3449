"""`tokenbook serve`, `dashboard` and `sign-in`."""

import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.output import base_url_lines, print_notes, program_name
from tokenbook.config.home import DEFAULT_PORT, default_home
from tokenbook.config.loading import load_settings
from tokenbook.config.settings import is_loopback
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.services.context import open_context

if TYPE_CHECKING:
    from tokenbook.proxy.startup import Certificate
    from tokenbook.web.server.site import Site

DASHBOARD_PORT = 4101
_HOST_HELP = "The address to listen on. If it is not loopback, every request needs a virtual key."
_WORKERS_HELP = "The number of proxy worker processes."
_PORT_HELP = f"The dashboard's port. [default: {DASHBOARD_PORT}, or any free port]"
_URL_HELP = "The dashboard's public URL behind a reverse proxy."
_LINK_URL_HELP = "The dashboard's address. [default: that of the one that was started last]"
_SIGN_OUT_HELP = "First end every session, and every link that is unused."

_Host = Annotated[str, typer.Option(help=_HOST_HELP)]
_Port = Annotated[int, typer.Option(min=0, max=65535, help="The port, or 0 for any free port.")]
_PublicUrl = Annotated[str | None, typer.Option(metavar="URL", help=_URL_HELP)]
_TlsCert = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")]
_TlsKey = Annotated[Path | None, typer.Option(help="Its private key, if in a separate file.")]


def serve(
    host: _Host = "127.0.0.1",
    port: _Port = DEFAULT_PORT,
    workers: Annotated[int, typer.Option(min=1, max=256, help=_WORKERS_HELP)] = 1,
    dashboard: Annotated[bool, typer.Option(help="Serve the dashboard too.")] = True,
    dashboard_port: Annotated[int | None, typer.Option(min=0, max=65535, help=_PORT_HELP)] = None,
    dashboard_url: _PublicUrl = None,
    tls_cert: _TlsCert = None,
    tls_key: _TlsKey = None,
) -> None:
    """Run the proxy and the dashboard. Calls sent through the proxy are priced and recorded."""
    from tokenbook.proxy.supervisor import Supervisor
    from tokenbook.services.background import start_background_jobs
    from tokenbook.web.server.site import Site, listen_for_dashboard, parse_origin
    from tokenbook.web.server.subprocess import DashboardProcess

    if not dashboard and (dashboard_port, dashboard_url) != (None, None):
        raise InputError("--dashboard-port and --dashboard-url cannot go with --no-dashboard.")
    certificate, public_url = _certificate(tls_cert, tls_key), parse_origin(dashboard_url)
    home = default_home()
    settings = load_settings(home)
    supervisor = Supervisor(home, settings, host, port, workers, certificate)
    dashboard_process = None
    banner = [f"tokenbook is listening on {supervisor.url}"]
    if dashboard:
        try:
            listener = listen_for_dashboard(host, dashboard_port, DASHBOARD_PORT if port else 0)
        except InputError as error:
            raise InputError(str(error).replace("--port", "--dashboard-port")) from None
        site = Site(home, listener, certificate, public_url, _reachable_url(supervisor.url))
        dashboard_process = DashboardProcess(site)
        banner.append(_dashboard_banner(site))
    banner += [
        f"The ledger is in {settings.store_service or home}",
        "",
        _connection_help(supervisor.url, settings.proxy.require_keys),
    ]

    def on_ready() -> None:
        print("\n".join(banner), flush=True)
        _warn_if_unencrypted(supervisor.url)
        start_background_jobs(home, settings)
        if dashboard_process:
            dashboard_process.start()
            # The proxy must not wait for the ledger, which may be locked or out of reach.
            threading.Thread(target=_print_link, args=(site,), daemon=True).start()

    try:
        supervisor.run(on_ready)
    finally:
        if dashboard_process:
            dashboard_process.stop()


def dashboard(
    host: _Host = "127.0.0.1",
    port: _Port = DASHBOARD_PORT,
    public_url: _PublicUrl = None,
    tls_cert: _TlsCert = None,
    tls_key: _TlsKey = None,
) -> None:
    """Serve the dashboard, its JSON API and its metrics, without the proxy."""
    from tokenbook.proxy.startup import listen
    from tokenbook.web.server.serving import DashboardServer
    from tokenbook.web.server.site import Site, parse_origin

    home, certificate = default_home(), _certificate(tls_cert, tls_key)
    origin = parse_origin(public_url)
    with open_context(home):  # Report broken settings or a broken ledger now, not on every page.
        site = Site(home, listen(host, port), certificate, origin)
    server = DashboardServer(site)
    server.stop_on_signals()
    print(f"{_dashboard_banner(site)}\nThe ledger is in {home}", flush=True)
    _warn_if_unencrypted(site.url)
    _print_link(site)
    server.run_until_stopped()


def sign_in(
    url: Annotated[str | None, typer.Option("--url", metavar="URL", help=_LINK_URL_HELP)] = None,
    sign_out_all: Annotated[bool, typer.Option("--sign-out-all", help=_SIGN_OUT_HELP)] = False,
) -> None:
    """Print a link that signs you in to the dashboard. It works once, within an hour."""
    from tokenbook.services.sign_in import owner_link, saved_dashboard_url, sign_everyone_out
    from tokenbook.web.server.site import parse_origin

    home = default_home()
    origin = parse_origin(url) or saved_dashboard_url(home) or f"http://127.0.0.1:{DASHBOARD_PORT}"
    if sign_out_all:
        sign_everyone_out(home)
    print(owner_link(home, origin))


def _print_link(site: "Site") -> None:
    from tokenbook.services.sign_in import owner_link, save_dashboard_url

    # A certificate is for the machine's name. Without one, loopback also suits a container's port.
    local_url = _reachable_url(site.url, None if site.certificate else "127.0.0.1")
    save_dashboard_url(site.home, url := site.public_url or local_url)
    renewal = f"`{program_name()} sign-in` prints"
    try:
        link = owner_link(site.home, url)
    except TokenbookError as error:
        print_notes([f"tokenbook: there is no sign-in link yet. {error} Later, {renewal} one."])
        return
    text = f"\nOpen this link to sign in. It works once, and {renewal} another:\n\n  {link}\n"
    with suppress(BrokenPipeError):  # A script may have read the address and closed the pipe.
        os.write(sys.stdout.fileno(), text.encode())


def _certificate(tls_cert: Path | None, tls_key: Path | None) -> "Certificate | None":
    from tokenbook.proxy.startup import Certificate

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert.")
    if not tls_cert:
        return None
    certificate = Certificate(tls_cert, tls_key)
    certificate.context()  # Fail once here, and not in every worker.
    return certificate


def _dashboard_banner(site: "Site") -> str:
    text = f"The dashboard is on {site.url}"
    if site.public_url not in (None, site.url):
        text += f", and its public address is {site.public_url}"
    return text


def _connection_help(url: str, require_keys: bool) -> str:
    keys = "and keep its API key"
    if require_keys or not is_loopback(url):
        keys = f"with a key from `{program_name()} keys create NAME`. Every call needs one"
    return (
        f"Give your program one of these, {keys}:\n\n{base_url_lines(_reachable_url(url))}\n\n"
        f"Then run `{program_name()} report`."
    )


def _reachable_url(url: str, host: str | None = None) -> str:
    """Replace a wildcard address, which clients cannot connect to, with `host` or this machine."""
    import socket

    return re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])", lambda _: host or socket.gethostname(), url)


def _warn_if_unencrypted(url: str) -> None:
    if url.startswith("http:") and not is_loopback(url):
        fix = "Pass --tls-cert, or put a reverse proxy with TLS in front."
        print_notes([f"tokenbook: keys will cross the network in the clear. {fix}"])
