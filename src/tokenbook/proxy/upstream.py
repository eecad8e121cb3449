"""Where each account's calls are sent, and the pool of connections to those hosts.

The address always comes from the settings, never from a request. aiohttp's connector handles DNS,
TLS and outbound proxies. Once a connection is open, `http/client.py` takes it over.
"""

import asyncio
import socket
import ssl
import urllib.request
from contextlib import suppress
from functools import partial

import aiohttp
import truststore
from aiohttp import ClientRequest, encode_basic_auth
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from multidict import CIMultiDict
from yarl import URL

from tokenbook.config.settings import Account, ProxySettings
from tokenbook.metering.recorder import Destination
from tokenbook.model.errors import SettingsError
from tokenbook.providers.registry import identify_host
from tokenbook.proxy.http.client import UpstreamConnection
from tokenbook.proxy.http.messages import WriteBatcher, encode_head

CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=30)
# This is below servers' idle timeouts, so no request is sent on a connection that is closing.
IDLE_CONNECTION_SECONDS = 4

CONNECTION_ERRORS = aiohttp.ClientError, HttpProcessingError, aiohttp.EofStream, OSError


def _find_outbound_proxy(url: URL) -> URL | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or (proxies.get("all") if url.scheme == "https" else None)
    if not address or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    with suppress(ValueError):
        outbound_proxy = URL(address if "://" in address else f"http://{address}")
        if outbound_proxy.scheme in ("http", "https") and outbound_proxy.host:
            return outbound_proxy
    raise SettingsError(
        f"The proxy set for {url.scheme} in the environment is not an http:// or https:// address. "
        f"Correct {url.scheme.upper()}_PROXY, or add {url.host} to NO_PROXY."
    )


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Create a socket with TCP keep-alive, so that routers keep a long-silent connection."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        connection.setsockopt(socket.IPPROTO_TCP, idle, 60)
    return connection


class ConnectionPool:
    """A worker's upstream connections, open and idle."""

    def __init__(self, writes: WriteBatcher) -> None:
        self._writes = writes
        self.connector = aiohttp.TCPConnector(
            limit=0,
            force_close=True,
            ssl=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            socket_factory=_keepalive_socket,
        )
        self.time = asyncio.get_running_loop().time
        # Idle connections by destination, longest idle first.
        self._idle: dict[object, list[UpstreamConnection]] = {}
        self._open: dict[Connection, asyncio.Transport] = {}

    def idle_for(self, route: ClientRequest) -> list[UpstreamConnection]:
        return self._idle.setdefault(route.connection_key, [])

    async def connect(self, route: ClientRequest) -> UpstreamConnection:
        opened = await self.connector.connect(route, [], CONNECT_TIMEOUT)
        if (transport := opened.transport) is None or transport.is_closing():
            opened.close()
            raise ConnectionResetError
        self._open[opened] = transport
        on_lost = partial(self._forget, opened)
        return UpstreamConnection(transport, self._writes, self.idle_for(route), on_lost)

    def close_stale(self) -> None:
        oldest = self.time() - IDLE_CONNECTION_SECONDS
        for idle in self._idle.values():
            while idle and idle[0].idle_since < oldest:
                idle.pop(0).drop()

    async def close(self) -> None:
        for opened, transport in list(self._open.items()):
            transport.abort()
            self._forget(opened)
        await self.connector.close()

    def _forget(self, opened: Connection) -> None:
        self._open.pop(opened, None)
        opened.close()


class Upstream:
    """Opens and reuses connections for one account.

    Connecting is separate from sending, so a failure to connect proves that nothing was sent.
    """

    def __init__(self, pool: ConnectionPool, account: Account, settings: ProxySettings) -> None:
        self.account, self.settings, self._pool = account, settings, pool
        self.url = url = URL(account.base_url or "")
        self.host = url.host or ""
        self.destination = Destination.of(account, identify_host(self.host)[1])
        self.outbound_proxy = proxy = _find_outbound_proxy(url)
        self._route = ClientRequest("GET", url, proxy=proxy, loop=asyncio.get_running_loop())
        self._idle = pool.idle_for(self._route)
        self._host = ("Host", self._route.headers["host"])
        self._prefix, self._proxy_authorization = url.raw_path.rstrip("/"), ""
        # Plain HTTP is not tunnelled, so the outbound proxy needs the absolute URL.
        if proxy and url.scheme == "http":
            self._prefix = str(url).rstrip("/")
            if proxy.user:
                self._proxy_authorization = encode_basic_auth(proxy.user, proxy.password or "")

    def encode_head(self, method: str, path: str, headers: CIMultiDict[str], size: int) -> bytes:
        fields = [self._host, *headers.items()]
        if size or method in ("POST", "PUT", "PATCH"):
            fields.append(("Content-Length", str(size)))
        if self._proxy_authorization:
            fields.append(("Proxy-Authorization", self._proxy_authorization))
        return encode_head(f"{method} {self._prefix}{path} HTTP/1.1", fields)

    def idle_connection(self) -> UpstreamConnection | None:
        while self._idle:
            connection = self._idle.pop()
            is_fresh = self._pool.time() - connection.idle_since < IDLE_CONNECTION_SECONDS
            if is_fresh and connection.is_reusable and not connection.transport.is_closing():
                return connection
            connection.drop()
        return None

    async def connect(self) -> UpstreamConnection:
        return await self._pool.connect(self._route)


def describe_connection_error(error: BaseException) -> str:
    """Describe the error without aiohttp's own text, which can include the URL and thus a key."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its TLS certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        return "the outbound proxy (HTTPS_PROXY) refused, or cannot be reached"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name was not found"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "connecting timed out"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "no connection could be made"
    return "the connection broke"
