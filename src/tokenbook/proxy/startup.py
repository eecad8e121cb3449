"""Sets up a server process: its listening socket, TLS, file descriptor limit and collector."""

import errno
import gc
import ipaddress
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenbook.model.errors import InputError

WANTED_DESCRIPTORS = 65_536


def tune_gc() -> None:
    """Run the cycle collector rarely. Reference counting frees nearly all of a call's data."""
    gc.freeze()
    gc.set_threshold(20_000)


class Certificate(msgspec.Struct, frozen=True):
    """The paths of a server's TLS certificate chain and private key."""

    chain: Path
    # None if the chain's file holds the key too.
    key: Path | None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.chain, self.key, password="")
        except OSError as error:
            problem = f"The certificate {self.chain} cannot be used: {error.strerror}"
            fix = "Give a PEM certificate, and its key with no password."
            raise InputError(f"{problem}. {fix}") from None
        return context


def listen(host: str, port: int) -> socket.socket:
    address = "127.0.0.1" if host == "localhost" else host.strip("[]")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        fix = "Is tokenbook already running? Choose another port with --port."
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            fix = "Give --host an address of this machine, or 0.0.0.0 for all of them."
        raise InputError(f"Cannot listen on port {port} of {host}: {cause}. {fix}") from None


def is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def raise_descriptor_limit() -> None:
    """Allow more open files. Each stream uses two, and the default on macOS is 256."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (WANTED_DESCRIPTORS, 10_240, hard):
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                return
