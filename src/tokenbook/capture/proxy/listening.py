"""The port that the proxy listens on, and its TLS."""

import ipaddress
import socket
import ssl
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenbook.core.errors import InputError


class Certificate(msgspec.Struct, frozen=True):
    chain: Path
    # None if the chain's file holds the key too.
    key: Path | None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.chain, self.key, password="")
        except OSError as error:
            raise InputError(
                f"The certificate {self.chain} cannot be used: {error.strerror}. "
                "Give a PEM certificate, and its key with no password."
            ) from None
        return context


def listen(host: str, port: int) -> socket.socket:
    address = "127.0.0.1" if host == "localhost" else host.strip("[]")
    is_loopback = False
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(address).is_loopback
    if not is_loopback:
        raise InputError(
            f"{host!r} is not a loopback address. The proxy has no keys of its own to tell who is "
            "calling, so it listens only on 127.0.0.1 or ::1."
        )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise InputError(
            f"Cannot listen on port {port} of {host}: {cause}. Is tokenbook already running? "
            "Choose another port with --port."
        ) from None
