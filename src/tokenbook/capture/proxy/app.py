"""The proxy's request handler: finds the provider, admits the request and starts its relay."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from aiohttp import web
from multidict import CIMultiDict

from tokenbook.capture.chat.refused import Refused
from tokenbook.capture.denial import denial_of
from tokenbook.capture.door import Door, examine
from tokenbook.capture.proxy.chat_endpoint import ChatEndpoint
from tokenbook.capture.proxy.headers import split_request_headers
from tokenbook.capture.proxy.relay import Relay, json_response
from tokenbook.capture.proxy.request_body import TooLarge, read_body
from tokenbook.capture.proxy.socket_relay import SocketRelay
from tokenbook.capture.proxy.targets import targets
from tokenbook.capture.proxy.traces import TraceReceiver
from tokenbook.capture.proxy.upstream import MAX_HEADER_BYTES, Upstream, new_pool
from tokenbook.capture.tags import Tags
from tokenbook.core.errors import Denied, InputError, LedgerError, suggest
from tokenbook.core.providers import PROVIDERS
from tokenbook.core.settings import Settings
from tokenbook.wire.request_details import DETAILED_APIS
from tokenbook.wire.routes import endpoint_for

log = logging.getLogger(__name__)


def _as_denied(refusal: Exception) -> Denied:
    if isinstance(refusal, Denied):
        return refusal
    if isinstance(refusal, LedgerError):
        return Denied(503, "journal_unwritable", f"{refusal} The call was not sent.")
    return Denied(400, "bad_header", f"{refusal}.")


class Proxy(web.Server):
    def __init__(self, settings: Settings, door: Door) -> None:
        super().__init__(
            self._handle,
            access_log=None,
            # aiohttp's own log of a malformed request quotes its lines, and so perhaps a key.
            logger=logging.Logger("silent", logging.CRITICAL),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._settings = settings.proxy
        self._max_request_bytes = settings.proxy.max_request_mb * 2**20
        self._pool = new_pool()
        self._upstreams = {name: Upstream(self._pool, to) for name, to in targets(settings).items()}
        self._door = door
        self._chat = ChatEndpoint(settings, door)
        self._traces = TraceReceiver(settings, door)
        self._sockets: set[SocketRelay] = set()
        self._relays: dict[web.RequestHandler, Relay] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._draining = False

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        if relay := self._relays.get(handler):
            relay.caller_left()

    async def drain(self) -> None:
        """Let the calls in hand finish, those whose caller has left too, and take no more."""
        self._draining = True
        for socket in self._sockets:
            socket.stop_when_idle()
        try:
            while self._tasks:
                await asyncio.wait(self._tasks)
            # A reply that is written may still be waiting for a slow caller to take it.
            while any(
                c.transport and c.transport.get_write_buffer_size() for c in self.connections
            ):
                await asyncio.sleep(0.05)
        finally:
            for task in self._tasks:
                task.cancel()
            self.pre_shutdown()
            await self.shutdown(timeout=1)
            await self._pool.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        name, _, rest = request.raw_path[1:].partition("/")
        upstream = self._upstreams.get(name)
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            if self._draining:
                raise Denied(503, "shutting_down", "the proxy is shutting down.")
            if upstream:
                response = await self._forward(request, upstream, f"/{rest}")
            elif request.path == "/v1/chat/completions":
                response = await self._forward_chat(request)
            elif request.path == "/v1/traces":
                response = await self._traces.handle(request)
            else:
                response = self._handle_own_path(request.path, name)
        except Refused as refusal:
            response = json_response(refusal.status, refusal.body)
        except (Denied, InputError, LedgerError) as refusal:
            shape = upstream.target.provider.error_shape if upstream else "openai"
            status, headers, body = denial_of(_as_denied(refusal), shape)
            response = web.Response(status=status, headers=headers, body=body)
        except ConnectionError:
            raise  # The caller left before its request had arrived.
        except Exception:
            log.exception("The proxy failed on a request.")
            raise
        finally:
            self._tasks.discard(task)
        if self._draining:
            response.force_close()
        return response

    def _handle_own_path(self, path: str, name: str) -> web.Response:
        if name in PROVIDERS:
            message = f"{name} has no address. Give it a base_url under [providers.{name}]."
            raise Denied(404, "unknown_provider", message)
        if path == "/v1/models":
            return web.json_response(self._chat.models())
        if path != "/healthz":
            fix = suggest(name.partition("?")[0], self._upstreams)
            message = f"a path must start with a provider, as in /openai/v1/responses. {fix}"
            raise Denied(404, "unknown_provider", message)
        self._check_journal()
        return web.json_response({"status": "ok"})

    def _check_journal(self) -> None:
        if self._door.journal.is_behind:
            raise Denied(503, "journal_unwritable", "the journal cannot be written.")

    async def _forward(
        self, request: web.BaseRequest, upstream: Upstream, path_and_query: str
    ) -> web.StreamResponse:
        headers, tags = split_request_headers(request.headers)
        if request.headers.get("upgrade", "").lower() == "websocket":
            return await self._forward_socket(
                request, SocketRelay(self._door, upstream.target, path_and_query, headers, tags)
            )
        body = await self._read_body(request)
        return await self._relay(request, upstream, path_and_query, headers, body, tags)

    async def _forward_chat(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.method != "POST":
            raise Denied(405, "method_not_allowed", f"{request.path} takes a POST.")
        callers, tags = split_request_headers(request.headers)
        account, path, headers, body, relay = self._chat.onward(
            callers, await self._read_body(request)
        )
        upstream = self._upstreams[account]
        return await self._relay(request, upstream, path, headers, body, tags, relay)

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        try:
            return await read_body(request, self._max_request_bytes)
        except TooLarge:
            limit = f"{self._settings.max_request_mb} MB (max_request_mb under [proxy])"
            message = f"the request is larger than {limit}."
            raise Denied(413, "request_too_large", message) from None

    async def _relay(
        self,
        request: web.BaseRequest,
        upstream: Upstream,
        path_and_query: str,
        headers: CIMultiDict[str],
        body: bytes,
        tags: Tags,
        new_relay: Callable[..., Relay] = Relay,
    ) -> web.StreamResponse:
        target = upstream.target
        path, _, query = path_and_query.partition("?")
        endpoint = endpoint_for(target.provider.name, request.method, path)
        call = None
        withhold_usage = outlives_caller = False
        if endpoint:
            sent = target, endpoint, body, headers.get("content-encoding"), request.headers
            if endpoint.api in DETAILED_APIS:  # Counting a PDF's pages would stall every stream.
                asked, amended = await asyncio.to_thread(examine, *sent)
            else:
                asked, amended = examine(*sent)
            if amended:
                body, withhold_usage = amended, True
                headers.popall("content-encoding", None)
            streams = endpoint.streams or asked.stream is True
            finishes = not streams or self._settings.abandoned_streams == "finish"
            outlives_caller = finishes and endpoint.creates
            call = self._door.begin_call(target, endpoint, asked, headers, query, tags, body)
        relay = self._relays[request.protocol] = new_relay(
            request, call, withhold_usage, outlives_caller
        )
        try:
            return await relay.run(upstream, path_and_query, headers, body)
        finally:
            del self._relays[request.protocol]

    async def _forward_socket(
        self, request: web.BaseRequest, relay: SocketRelay
    ) -> web.StreamResponse:
        self._check_journal()
        self._sockets.add(relay)
        try:
            return await relay.run(request, self._pool)
        finally:
            self._sockets.discard(relay)
