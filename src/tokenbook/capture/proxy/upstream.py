"""The HTTP client that reaches the providers.

It uses aiohttp's connection pool, writer and parser, but not its session. The session adds
headers, cookies and retries that a proxy must not have, and costs a third of a call's CPU.
"""

import asyncio
import socket
import ssl
from functools import partial

import aiohttp
import truststore
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, RawResponseMessage, StreamWriter
from multidict import CIMultiDict

from tokenbook.capture.proxy.targets import Target

CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=30)
# Below any server's own, or a request could be sent on a connection that it is closing.
IDLE_CONNECTION_SECONDS = 4
READ_BUFFER_BYTES = 2**16
MAX_HEADER_BYTES = 2**16

FAILURES = (aiohttp.ClientError, HttpProcessingError, aiohttp.EofStream, OSError)


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A reply can be silent for many minutes, and a router forgets a connection that is."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        connection.setsockopt(socket.IPPROTO_TCP, idle, 60)
    return connection


class _ReplyHandler(ResponseHandler):
    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        # aiohttp does not tell a body's reader that its framing broke, and leaves it waiting.
        body = self._payload
        if isinstance(exc, HttpProcessingError) and body is not None and not body.is_eof():
            body.set_exception(exc)
        super().set_exception(exc, *cause)

    def resume_reading(self, resume_parser: bool = True) -> None:
        # Called after every chunk is read, where it would run the parser again for nothing.
        if self._reading_paused:
            super().resume_reading(resume_parser)


def new_pool() -> aiohttp.TCPConnector:
    pool = aiohttp.TCPConnector(
        limit=0,
        keepalive_timeout=IDLE_CONNECTION_SECONDS,
        ssl=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        socket_factory=_probing_socket,
    )
    pool._factory = partial(_ReplyHandler, loop=asyncio.get_running_loop())  # type: ignore[assignment]
    return pool


class Upstream:
    """One provider. Connecting is apart from sending, which is what proves a request unsent."""

    def __init__(self, pool: aiohttp.TCPConnector, target: Target) -> None:
        self.target = target
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._route = aiohttp.ClientRequest("GET", target.url, proxy=target.via, loop=self._loop)
        self._host = self._route.headers["host"]
        # With no TLS there is no tunnel, and the outbound proxy is given the whole URL.
        self._is_forwarded = target.via is not None and target.url.scheme == "http"
        self._prefix = (str(target.url) if self._is_forwarded else target.url.raw_path).rstrip("/")

    async def connect(self) -> Connection:
        return await self._pool.connect(self._route, [], CONNECT_TIMEOUT)

    async def send(
        self, connection: Connection, method: str, path: str, headers: CIMultiDict[str], body: bytes
    ) -> tuple[RawResponseMessage, aiohttp.StreamReader]:
        protocol = connection.protocol
        assert protocol is not None
        protocol.set_response_params(
            skip_payload=method == "HEAD",
            read_until_eof=True,
            auto_decompress=False,
            read_bufsize=READ_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        headers["Host"] = self._host
        if body or method in ("POST", "PUT", "PATCH"):
            headers["Content-Length"] = str(len(body))
        if self._is_forwarded and (login := self._route.headers.get("proxy-authorization")):
            headers["Proxy-Authorization"] = login
        writer = StreamWriter(protocol, self._loop)
        await writer.write_headers(f"{method} {self._prefix}{path} HTTP/1.1", headers)
        # Not drained: a provider may refuse a large body before it has read it.
        await writer.write(body, drain=False)
        while True:
            head, content = await protocol.read()
            if head.code >= 200:
                return head, content


def received_before_break(content: aiohttp.StreamReader) -> bytes:
    """aiohttp raises a break ahead of the bytes that came before it."""
    return content._read_nowait(-1)


def let_go(connection: Connection, is_finished: bool) -> None:
    """Return a connection to the pool, or drop it so that the provider stops."""
    transport = connection.transport
    if transport and (not is_finished or transport.get_write_buffer_size()):
        transport.abort()
        connection.close()
    else:
        connection.release()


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
