"""aiohttp's server, which takes a connection over once its WebSocket handshake is admitted."""

import asyncio
import logging

from aiohttp import TCPConnector, web

from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.messages import MAX_HEAD_BYTES
from tokenbook.proxy.socket_relay import SocketRelay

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
