"""The proxy's request handler: finds the provider, admits the request and starts its relay."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import TCPConnector, web
from multidict import CIMultiDict, CIMultiDictProxy

from tokenbook.access.key import Use
from tokenbook.access.paths import SOCKET
from tokenbook.capture.chat.refused import Refused
from tokenbook.capture.denial import denial_of
from tokenbook.capture.door import Door, examine
from tokenbook.capture.proxy.chat_endpoint import ChatEndpoint
from tokenbook.capture.proxy.headers import split_request_headers
from tokenbook.capture.proxy.lending import Passage
from tokenbook.capture.proxy.reception import Admitted, Caller, Reception
from tokenbook.capture.proxy.relay import Relay, json_response
from tokenbook.capture.proxy.request_body import TooLarge, read_body
from tokenbook.capture.proxy.socket_relay import SocketRelay
from tokenbook.capture.proxy.targets import targets
from tokenbook.capture.proxy.traces import TraceReceiver
from tokenbook.capture.proxy.upstream import MAX_HEADER_BYTES, Upstream, new_pool
from tokenbook.capture.tags import Tags
from tokenbook.capture.team.intake import Intake
from tokenbook.capture.team.messages import MAX_REPORT_BYTES, REPORT_PATH
from tokenbook.core.errors import Denied, InputError, LedgerError, SettingsError, suggest
from tokenbook.core.logs import Complaint
from tokenbook.core.providers import PROVIDERS
from tokenbook.core.settings import Settings
from tokenbook.wire.request_details import DETAILED_APIS
from tokenbook.wire.routes import endpoint_for

# A larger one is booked in a thread, so that streams go on meanwhile.
INLINE_REPORT_BYTES = 2**15

log = logging.getLogger(__name__)


def _as_denied(refusal: Exception) -> Denied:
    if isinstance(refusal, Denied):
        return refusal
    if isinstance(refusal, LedgerError):
        return Denied(503, "journal_unwritable", f"{refusal} The call was not sent.")
    return Denied(400, "bad_header", f"{refusal}.")


class _Setup:
    """All that follows from the settings. A request keeps the one that it began with."""

    def __init__(self, settings: Settings, door: Door, pool: TCPConnector) -> None:
        self.settings, self._providers = settings.proxy, settings.providers
        self.upstreams = {name: Upstream(pool, to) for name, to in targets(settings).items()}
        self.chat = ChatEndpoint(settings, door)
        self.traces = TraceReceiver(settings, door)

    def is_for(self, settings: Settings) -> bool:
        return (settings.proxy, settings.providers) == (self.settings, self._providers)

    async def read_body(self, request: web.BaseRequest) -> bytes:
        try:
            return await read_body(request, self.settings.max_request_mb * 2**20)
        except TooLarge:
            limit = f"{self.settings.max_request_mb} MB (max_request_mb under [proxy])"
            message = f"the request is larger than {limit}."
            raise Denied(413, "request_too_large", message) from None


class Proxy(web.Server):
    def __init__(self, settings: Settings, door: Door, reception: Reception) -> None:
        super().__init__(
            self._handle,
            access_log=None,
            # aiohttp's own log of a malformed request quotes its lines, and so perhaps a key.
            logger=logging.Logger("silent", logging.CRITICAL),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self._pool = new_pool()
        self._door = door
        self._reception, self._intake = reception, Intake(door)
        self._settings, self._setup = settings, _Setup(settings, door, self._pool)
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

    def _current_setup(self) -> _Setup:
        # A private proxy's settings hold its program's own base URLs, which the file does not.
        latest = self._door.prices.book.settings
        if latest is not self._settings and not self._reception.is_private:
            self._settings = latest
            # A file that is gone, or empty while it is saved, must not send calls elsewhere.
            if latest != Settings() and not self._setup.is_for(latest):
                with Complaint(log).about(SettingsError):
                    self._setup = _Setup(latest, self._door, self._pool)
        return self._setup

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        setup = self._current_setup()
        upstream = setup.upstreams.get(request.raw_path[1:].partition("/")[0])
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            if self._draining:
                raise Denied(503, "shutting_down", "the proxy is shutting down.")
            if upstream:
                response = await self._forward(request, setup, upstream)
            else:
                response = await self._handle_own_path(request, setup)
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

    async def _handle_own_path(self, request: web.BaseRequest, setup: _Setup) -> web.StreamResponse:
        def admit(use: Use) -> Admitted:
            return self._reception.admit(request, setup.settings, use, None)

        if request.path == "/healthz":
            self._check_journal()
            return web.json_response({"status": "ok"})
        if request.path == "/v1/traces":
            return await setup.traces.handle(request, lambda: admit("ledger"))
        if request.path == REPORT_PATH:
            return await self._take_report(request, admit("ledger").caller)
        caller, headers, raw_path = admit("calls")
        if request.path == "/v1/chat/completions":
            return await self._forward_chat(request, setup, caller, headers)
        if request.path == "/v1/models":
            return web.json_response(setup.chat.models(caller.key if caller else None))
        name = raw_path[1:].partition("/")[0]
        if name in PROVIDERS:
            message = f"{name} has no address. Give it a base_url under [providers.{name}]."
            raise Denied(404, "unknown_provider", message)
        fix = suggest(name.partition("?")[0], setup.upstreams)
        message = f"a path must start with a provider, as in /openai/v1/responses. {fix}"
        raise Denied(404, "unknown_provider", message)

    async def _take_report(self, request: web.BaseRequest, caller: Caller | None) -> web.Response:
        if caller is None:
            raise Denied(401, "missing_api_key", "rows are taken only with a key of ours.")
        try:
            body = await read_body(request, MAX_REPORT_BYTES)
        except TooLarge:
            raise Denied(413, "request_too_large", "the report is too large.") from None
        take = partial(self._intake.take, body, caller.key, caller.tags)
        receipt = await asyncio.to_thread(take) if len(body) > INLINE_REPORT_BYTES else take()
        return json_response(200, msgspec.json.encode(receipt))

    def _check_journal(self) -> None:
        if self._door.journal.is_behind:
            raise Denied(503, "journal_unwritable", "the journal cannot be written.")

    def _passage(
        self, caller: Caller | None, upstream: Upstream, method: str, path: str
    ) -> Passage | None:
        if caller is None:
            return None
        return Passage(self._reception.keyring, caller, upstream.target.configured, method, path)

    async def _forward(
        self, request: web.BaseRequest, setup: _Setup, upstream: Upstream
    ) -> web.StreamResponse:
        target = upstream.target
        caller, given, raw_path = self._reception.admit(request, setup.settings, "calls", target)
        path = "/" + raw_path[1:].partition("/")[2]
        headers, tags = split_request_headers(given)
        is_socket = given.get("upgrade", "").lower() == "websocket"
        passage = self._passage(caller, upstream, SOCKET if is_socket else request.method, path)
        if not is_socket:
            body = await setup.read_body(request)
            return await self._relay(request, setup, upstream, path, headers, body, tags, passage)
        if passage:
            headers, tags = passage.headers(headers), passage.tags.over(tags)
        relay = SocketRelay(self._door, target, path, headers, tags, passage)
        return await self._forward_socket(request, relay)

    async def _forward_chat(
        self,
        request: web.BaseRequest,
        setup: _Setup,
        caller: Caller | None,
        given: CIMultiDictProxy[str],
    ) -> web.StreamResponse:
        if request.method != "POST":
            raise Denied(405, "method_not_allowed", f"{request.path} takes a POST.")
        callers, tags = split_request_headers(given)
        account, path, headers, body, relay = setup.chat.onward(
            callers, await setup.read_body(request)
        )
        upstream = setup.upstreams[account]
        passage = self._passage(caller, upstream, "POST", path)
        return await self._relay(
            request, setup, upstream, path, headers, body, tags, passage, relay
        )

    async def _relay(
        self,
        request: web.BaseRequest,
        setup: _Setup,
        upstream: Upstream,
        path_and_query: str,
        headers: CIMultiDict[str],
        body: bytes,
        tags: Tags,
        passage: Passage | None,
        new_relay: Callable[..., Relay] = Relay,
    ) -> web.StreamResponse:
        target = upstream.target
        key = lent_key = None
        if passage:
            headers, tags = passage.headers(headers), passage.tags.over(tags)
            body = await passage.checked(headers, body)
            key, lent_key = passage.key.name, passage.lent_key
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
            finishes = not streams or setup.settings.abandoned_streams == "finish"
            outlives_caller = finishes and endpoint.creates
            call = self._door.begin_call(
                target, endpoint, asked, headers, query, tags, body, key=key
            )
        relay = self._relays[request.protocol] = new_relay(
            request, call, withhold_usage, outlives_caller
        )
        try:
            return await relay.run(upstream, path_and_query, headers, body, lent_key)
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
