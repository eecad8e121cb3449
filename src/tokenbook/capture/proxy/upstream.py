"""The HTTP client that reaches the providers."""

import socket
import ssl
import urllib.request
from contextlib import suppress

import aiohttp
import msgspec
import truststore
from multidict import CIMultiDict
from yarl import URL

from tokenbook.core.errors import SettingsError
from tokenbook.core.providers import PROVIDERS, Provider, identify_host
from tokenbook.core.settings import Settings

CONNECT_SECONDS = 30
# Below any server's own, or a request could be sent on a connection that it is closing.
IDLE_CONNECTION_SECONDS = 4
READ_BUFFER_BYTES = 2**16
MAX_HEADER_BYTES = 2**16

# With these, no connection to the provider was made. With any other it may have the request.
NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Target(msgspec.Struct, frozen=True):
    """Where one provider's calls go."""

    provider: Provider
    base_url: str
    host: str
    region: str | None
    via: URL | None
    requests_usage: bool


def targets(settings: Settings) -> dict[str, Target]:
    found = {}
    for name, provider in PROVIDERS.items():
        url = URL(settings.base_url(name))
        host = url.host or ""
        region = identify_host(host)[1]
        wanted = settings.providers[name].include_usage if name in settings.providers else None
        requests_usage = provider.accepts_include_usage if wanted is None else wanted
        base_url = str(url).rstrip("/")
        found[name] = Target(provider, base_url, host, region, _outbound_proxy(url), requests_usage)
    return found


def _outbound_proxy(url: URL) -> URL | None:
    # Looked up once: aiohttp's trust_env would do it in a thread for every call, and read .netrc.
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


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A reply can be silent for many minutes, and a router forgets a connection that is."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        connection.setsockopt(socket.IPPROTO_TCP, idle, 60)
    return connection


class Upstream:
    def __init__(self) -> None:
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=IDLE_CONNECTION_SECONDS,
            ssl=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            socket_factory=_probing_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            read_bufsize=READ_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        # aiohttp would send a GET, PUT or DELETE again after a dropped connection.
        self._session._retry_connection = False

    async def send(
        self,
        target: Target,
        method: str,
        path_and_query: str,
        headers: CIMultiDict[str],
        body: bytes,
    ) -> aiohttp.ClientResponse:
        return await self._session.request(
            method,
            URL(target.base_url + path_and_query, encoded=True),
            headers=headers,
            data=body or None,
            allow_redirects=False,
            proxy=target.via,
        )

    async def close(self) -> None:
        await self._session.close()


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
