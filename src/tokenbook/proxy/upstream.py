"""The connections to the providers.

aiohttp's connector opens them, through DNS, TLS and any outbound proxy. From then on they are ours.
"""

import asyncio
import socket
import ssl
import urllib.request
from contextlib import suppress
from functools import partial

import aiohttp
import truststore
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from tokenbook.config.settings import Account, Settings
from tokenbook.metering.recorder import Destination
from tokenbook.model.errors import SettingsError
from tokenbook.providers.registry import identify_host
from tokenbook.proxy.http.client import ProviderConnection
from tokenbook.proxy.http.messages import Writes, head_bytes


class UpstreamTarget(Destination, frozen=True, kw_only=True):
    url: URL
    configured: Account
    # The outbound proxy, if the environment names one.
    via: URL | None


def configured_targets(settings: Settings) -> dict[str, UpstreamTarget]:
    """By the name that starts a path. A provider whose host only the user knows may have none."""
    return {a.path_name: _target(a, URL(a.base_url)) for a in settings.accounts() if a.base_url}


def _target(account: Account, url: URL) -> UpstreamTarget:
    region = identify_host(url.host or "")[1]
    return UpstreamTarget.of(account, region, url=url, configured=account, via=_outbound_proxy(url))


def _outbound_proxy(url: URL) -> URL | None:
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or (proxies.get("all") if url.scheme == "https" else None)
    if not address or urllib.request.proxy_bypass(url.host_port_subcomponent or ""):
        return None
    with suppress(ValueError):
        via = URL(address if "://" in address else f"http://{address}")
        if via.scheme in ("http", "https") and via.host:
            return via
    raise SettingsError(
        f"The proxy set for {url.scheme} in the environment is not an http:// or https:// address. "
        f"Correct {url.scheme.upper()}_PROXY, or add {url.host} to NO_PROXY."
    )


CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=30)
# Below any server's own, or a request could be sent on a connection that it is closing.
IDLE_CONNECTION_SECONDS = 4

FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, aiohttp.EofStream, OSError)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A reply can be silent for many minutes, and a router forgets a connection that is."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        connection.setsockopt(socket.IPPROTO_TCP, idle, 60)
    return connection


class Pool:
    def __init__(self, writes: Writes) -> None:
        self._writes = writes
        self.connector = aiohttp.TCPConnector(
            limit=0,
            force_close=True,
            ssl=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            socket_factory=_probing_socket,
        )
        self.time = asyncio.get_running_loop().time
        # By where they lead, and with the longest idle first.
        self._idle: dict[object, list[ProviderConnection]] = {}
        self._open: dict[Connection, asyncio.Transport] = {}

    def idle_for(self, route: aiohttp.ClientRequest) -> list[ProviderConnection]:
        return self._idle.setdefault(route.connection_key, [])

    async def connect(
        self, route: aiohttp.ClientRequest, idle: list[ProviderConnection]
    ) -> ProviderConnection:
        opened = await self.connector.connect(route, [], CONNECT_TIMEOUT)
        if (transport := opened.transport) is None or transport.is_closing():
            opened.close()
            raise ConnectionResetError
        self._open[opened] = transport
        return ProviderConnection(transport, self._writes, idle, partial(self._forget, opened))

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
    """One provider. Connecting is apart from sending, which is what proves a request unsent."""

    def __init__(self, pool: Pool, target: UpstreamTarget) -> None:
        self.target, self._pool = target, pool
        loop = asyncio.get_running_loop()
        self._route = aiohttp.ClientRequest("GET", target.url, proxy=target.via, loop=loop)
        self._idle = pool.idle_for(self._route)
        self._host = ("Host", self._route.headers["host"])
        # With no TLS there is no tunnel, and the outbound proxy is given the whole URL.
        via = target.via if target.url.scheme == "http" else None
        self._prefix = (str(target.url) if via else target.url.raw_path).rstrip("/")
        self._login = None
        if via and via.user:
            self._login = aiohttp.encode_basic_auth(via.user, via.password or "")

    def head(self, method: str, path: str, headers: CIMultiDict[str], size: int) -> bytes:
        fields = [self._host, *headers.items()]
        if size or method in ("POST", "PUT", "PATCH"):
            fields.append(("Content-Length", str(size)))
        if self._login:
            fields.append(("Proxy-Authorization", self._login))
        return head_bytes(f"{method} {self._prefix}{path} HTTP/1.1", fields)

    def idle_connection(self) -> ProviderConnection | None:
        while self._idle:
            connection = self._idle.pop()
            is_fresh = self._pool.time() - connection.idle_since < IDLE_CONNECTION_SECONDS
            if is_fresh and connection.is_reusable and not connection.transport.is_closing():
                return connection
            connection.drop()
        return None

    async def connect(self) -> ProviderConnection:
        return await self._pool.connect(self._route, self._idle)


def describe(error: BaseException) -> str:
    """The cause in our own words: the library's text can hold the URL, and so a key."""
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
