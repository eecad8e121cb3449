"""What `serve` and `dashboard` share: how they listen, and what they say about it."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.first_call import command
from tokenbook.config.settings import is_loopback
from tokenbook.model.errors import InputError

if TYPE_CHECKING:
    from tokenbook.proxy.startup import Certificate
    from tokenbook.web.server.site import Site

DASHBOARD_PORT = 4101

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
PublicUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", help="The dashboard's address behind a reverse proxy. Turns on its sign-in."
    ),
]
TlsCert = Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")]
TlsKey = Annotated[Path | None, typer.Option(help="Its key, if that is in another file.")]


def certificate_from(tls_cert: Path | None, tls_key: Path | None) -> "Certificate | None":
    from tokenbook.proxy.startup import Certificate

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


def for_others(url: str) -> str:
    """An address that stands for all of this machine's is not one that can be called."""
    import socket

    return re.sub(r"(?<=//)(0\.0\.0\.0|\[::\])", lambda _: socket.gethostname(), url)


def warn_of_clear_text(url: str) -> None:
    if url.startswith("http:") and not is_loopback(url):
        print(
            "tokenbook: keys will cross the network in the clear. "
            "Give --tls-cert, or put a proxy with TLS in front.",
            file=sys.stderr,
        )
