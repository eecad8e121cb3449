"""Carries a WebSocket conversation, message by message, past the meter."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import aiohttp
from aiohttp import TCPConnector, WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import Tags
from tokenbook.metering.websocket import SocketCalls
from tokenbook.model.errors import LedgerError, Rejection
from tokenbook.proxy import upstream
from tokenbook.proxy.credentials import AuthorizedRequest
from tokenbook.proxy.headers import drop_connection_headers
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.messages import MAX_HEAD_BYTES, text_of
from tokenbook.proxy.key_redaction import error_without_key, without_key
from tokenbook.proxy.upstream import UpstreamTarget
from tokenbook.wire.error_shapes import error_body
from tokenbook.wire.framing import MAX_EVENT_BYTES

_Socket: TypeAlias = "web.WebSocketResponse[Any] | aiohttp.ClientWebSocketResponse[Any]"
_MAX_REFUSAL_BYTES = 2**20
_MAX_REASON_BYTES = 123
_is_error = re.compile(rb'"error"\s*:\s*[{"]').search

# It logs the subprotocols that a caller offers, and a browser sends its key as one.
logging.getLogger("aiohttp.websocket").disabled = True


class _Declined(Exception):
    """The provider answered the handshake with an ordinary reply, which is the one argument."""


class SocketRelay:
    def __init__(
        self,
        door: CallRecorder,
        target: UpstreamTarget,
        path: str,
        headers: CIMultiDict[str],
        tags: Tags,
        passage: AuthorizedRequest | None,
    ) -> None:
        self._target, self._headers, self._passage = target, headers, passage
        self._lent_key = passage.lent_key if passage else None
        self._url = URL(str(target.url).rstrip("/") + path, encoded=True)
        self._calls = SocketCalls(
            door, target, path, headers, tags, passage.key.name if passage else None
        )
        self._reply_headers: CIMultiDict[str] = CIMultiDict()
        self._stopping = False
        self._stop = asyncio.Event()

    def stop_when_idle(self) -> None:
        """A socket can stay open for hours, so a shutdown waits only for its calls."""
        self._stopping = True
        if self._calls.is_idle:
            self._stop.set()

    async def run(self, request: web.BaseRequest, pool: aiohttp.TCPConnector) -> web.StreamResponse:
        async with aiohttp.ClientSession(
            connector=pool,
            connector_owner=False,
            timeout=upstream.CONNECT_TIMEOUT,
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
            middlewares=[self._watch_handshake],
        ) as session:
            return await self._relay(request, session)

    async def _relay(
        self, request: web.BaseRequest, session: aiohttp.ClientSession
    ) -> web.StreamResponse:
        shape = self._target.provider.error_shape
        if not web.WebSocketResponse().can_prepare(request):
            return _error_response(shape, 400, "bad_handshake", "this is no WebSocket handshake.")
        try:
            provider = await self._connect(session)
        except _Declined as declined:
            refusal: web.Response = declined.args[0]
            return refusal
        except upstream.FAILURES as error:
            message = f"{self._target.url.host} is unreachable: {upstream.describe(error)}."
            return _error_response(shape, 502, "upstream_unreachable", message)
        protocols = [provider.protocol] if provider.protocol else []
        caller = web.WebSocketResponse(
            protocols=protocols, compress=False, max_msg_size=MAX_EVENT_BYTES, decode_text=False
        )
        caller.headers.extend(self._reply_headers)
        failure = "proxy_stopped"
        try:
            self._calls.opened()
            await caller.prepare(request)
            failure = await self._converse(caller, provider)
        finally:
            self._calls.end(failure)
            await provider.close()
        return caller

    async def _connect(
        self, session: aiohttp.ClientSession
    ) -> "aiohttp.ClientWebSocketResponse[Any]":
        offered = ",".join(self._headers.getall("sec-websocket-protocol", ()))
        return await session.ws_connect(
            self._url,
            headers=_without_handshake(self._headers),
            protocols=[name.strip() for name in offered.split(",") if name.strip()],
            proxy=self._target.via,
            max_msg_size=MAX_EVENT_BYTES,
            decode_text=False,
        )

    async def _watch_handshake(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp would follow a redirect, retry a dropped handshake, and drop a refusal's body."""
        try:
            reply = await send(request)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                raise
            raise aiohttp.ClientConnectionError from error
        headers = CIMultiDict((text_of(name), text_of(value)) for name, value in reply.raw_headers)
        drop_connection_headers(headers)
        if reply.status != 101:
            async with reply:
                body = b""
                while len(body) < _MAX_REFUSAL_BYTES and (chunk := await reply.content.readany()):
                    body += chunk
            if self._lent_key:
                headers, body = error_without_key(headers, body, self._lent_key)
            headers.popall("content-length", None)
            raise _Declined(web.Response(status=reply.status, headers=headers, body=body))
        self._reply_headers = _without_handshake(headers)
        return reply

    async def _converse(self, caller: _Socket, provider: _Socket) -> str:
        """Relay until one side ends, close the other as it did, and name what cut open calls."""
        sending = asyncio.create_task(self._pump(caller, provider, self._from_caller))
        receiving = asyncio.create_task(self._pump(provider, caller, self._from_provider))
        stopping = asyncio.create_task(self._stop.wait())
        tasks: list[asyncio.Task[object]] = [sending, receiving, stopping]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if receiving in done:
            code, reason = receiving.result()
            if self._lent_key:
                reason = without_key(reason.encode(), self._lent_key).decode()
            await _close_as(caller, code, reason)
            return "upstream_broke"
        code, reason = sending.result() if sending in done else (WSCloseCode.GOING_AWAY, "")
        await asyncio.gather(_close_as(caller, code, reason), _close_as(provider, code, reason))
        return "caller_left"

    def _from_caller(self, message: bytes) -> bytes:
        if self._passage:
            self._passage.check_message(message)
        self._calls.from_caller(message)
        return message

    def _from_provider(self, message: bytes) -> bytes:
        self._calls.from_provider(message)
        if self._lent_key and len(message) < _MAX_REFUSAL_BYTES and _is_error(message):
            return without_key(message, self._lent_key)
        return message

    async def _pump(
        self, source: _Socket, sink: _Socket, hear: Callable[[bytes], bytes]
    ) -> tuple[int, str]:
        while True:
            message = await source.receive()
            if message.type == WSMsgType.CLOSE:
                return message.data or WSCloseCode.OK, message.extra or ""
            if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                return WSCloseCode.ABNORMAL_CLOSURE, ""
            try:
                data = hear(message.data)
            except Rejection as denied:
                is_final = denied.retry_seconds is None
                code = WSCloseCode.POLICY_VIOLATION if is_final else WSCloseCode.TRY_AGAIN_LATER
                return code, f"tokenbook: {denied}"
            except LedgerError:
                return WSCloseCode.TRY_AGAIN_LATER, "tokenbook: the journal cannot be written"
            with suppress(ConnectionError):  # The other pump notices that its source has gone.
                await sink.send_frame(data, message.type)
            if self._stopping:
                self.stop_when_idle()


def _error_response(shape: str, status: int, code: str, message: str) -> web.Response:
    body = error_body(shape, status, code, message)
    return web.Response(status=status, body=body, content_type="application/json")


def _without_handshake(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    return CIMultiDict(
        (k, v) for k, v in headers.items() if not k.lower().startswith("sec-websocket-")
    )


async def _close_as(socket: _Socket, code: int, reason: str) -> None:
    # 1006 means that there was no close frame, and may not be sent in one.
    sendable = WSCloseCode.INTERNAL_ERROR if code == WSCloseCode.ABNORMAL_CLOSURE else code
    shortened = reason.encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
    await socket.close(code=sendable, message=shortened.encode())


log = logging.getLogger(__name__)


class SocketServer(web.Server):
    def __init__(self, connector: TCPConnector) -> None:
        super().__init__(
            self._handle,
            access_log=None,
            # aiohttp's own log of a malformed request quotes its lines, and so perhaps a key.
            logger=logging.Logger("silent", logging.CRITICAL),
            max_field_size=MAX_HEAD_BYTES,
        )
        self._connector = connector
        self._admitted: dict[web.RequestHandler, SocketRelay] = {}
        self._running: dict[SocketRelay, asyncio.Task[object] | None] = {}

    @property
    def is_busy(self) -> bool:
        transports = [each.transport for each in self.connections if each.transport]
        return bool(self._running) or any(each.get_write_buffer_size() for each in transports)

    def take(self, exchange: Exchange, relay: SocketRelay) -> None:
        self._admitted[handler := self()] = relay
        exchange.connection.hand_over(handler)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._admitted.pop(handler, None)

    def stop_when_idle(self) -> None:
        for relay in (*self._admitted.values(), *self._running):
            relay.stop_when_idle()

    async def close(self) -> None:
        for task in filter(None, self._running.values()):
            task.cancel()
        self.pre_shutdown()
        await self.shutdown(timeout=1)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (relay := self._admitted.pop(request.protocol, None)) is None:
            raise ConnectionResetError
        self._running[relay] = asyncio.current_task()
        try:
            response = await relay.run(request, self._connector)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                log.exception("The proxy failed on a WebSocket.")
            raise
        finally:
            del self._running[relay]
        response.force_close()  # After a refusal, a next request would not pass the reception.
        return response
