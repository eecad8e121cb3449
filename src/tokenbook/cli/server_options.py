"""What `serve` and `dashboard` share: how they listen, and what they say about it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.first_call import command
from tokenbook.core.errors import InputError

if TYPE_CHECKING:
    from tokenbook.capture.proxy.listening import Certificate
    from tokenbook.web.server.site import Site

DASHBOARD_PORT = 4101
PUBLIC_URL_HELP = "The dashboard's address behind a reverse proxy. Turns on its sign-in."
CLEAR_TEXT = (
    "Keys will cross the network in the clear. Give --tls-cert, or put a TLS proxy in front."
)

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
TlsCert = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")]
TlsKey = Annotated[Path | None, typer.Option(help="Its key, if that is in another file.")]


def certificate_from(tls_cert: Path | None, tls_key: Path | None) -> "Certificate | None":
    from tokenbook.capture.proxy.listening import Certificate

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert.")
    return Certificate(tls_cert, tls_key) if tls_cert else None


def dashboard_lines(site: "Site") -> str:
    lines = f"The dashboard is on {site.url}"
    if site.public_url:
        lines += f" for {site.public_url}"
    if site.needs_sign_in:
        lines += f"\nSigning in needs a key: `{command()} keys create NAME --dashboard`."
    return lines
