"""The proxy's request handler: routes each request to a provider or to one of its own endpoints."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

import msgspec
from multidict import CIMultiDict

from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.ledger.opening import open_ledger
from tokenbook.metering.admission import check_journal, rejection_response
from tokenbook.metering.own_proxies import PROXY_HEADER, ledger_fingerprint
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.waiting import counter_threads
from tokenbook.model.errors import (
    InputError,
    LedgerError,
    Rejection,
    SettingsError,
    WouldBlock,
    suggest,
)
from tokenbook.model.money import encode_json
from tokenbook.model.periods import now_ms
from tokenbook.providers.registry import DEFAULT_PROVIDER, PROVIDERS
from tokenbook.proxy.agent_errors import error_shape_for, status_for_caller
from tokenbook.proxy.auth import Authenticator, Caller
from tokenbook.proxy.credentials import UpstreamRequest
from tokenbook.proxy.forwarding import (
    Forwarder,
    request_too_large,
    shutting_down,
    split_request_headers,
)
from tokenbook.proxy.http.exchange import JSON_TYPE, BodyTooLarge, Exchange
from tokenbook.proxy.http.messages import MalformedMessage
from tokenbook.proxy.http.server import HttpServer
from tokenbook.proxy.loops import LOOP_HEADER, LOOP_STATUS, check_for_loop, server_id
from tokenbook.proxy.relay import TranslatingRelay
from tokenbook.proxy.shutdown import Shutdown
from tokenbook.proxy.traces import TraceReceiver
from tokenbook.proxy.upstream import ConnectionPool, Upstream
from tokenbook.proxy.websocket_relay import WebSocketRelay, WebSocketServer
from tokenbook.remote.ingest import ReportIngester
from tokenbook.remote.messages import MAX_REPORT_BYTES, REPORT_PATH, STATUS_PATH
from tokenbook.reports.key_standing import KeyStanding, key_standing
from tokenbook.reports.status import SpendStatus, spend_status
from tokenbook.translate.routing import ModelRoutes, bearer_key, read_chat, route_request
from tokenbook.wire.request import decompressed
from tokenbook.wire.spec import WEBSOCKET

KEY_PATH = "/v1/key"
# A larger report is ingested in a thread, so that it does not stall other calls' streams.
MAX_INLINE_REPORT_BYTES = 2**15

log = logging.getLogger(__name__)


def _as_rejection(error: Exception) -> Rejection:
    if isinstance(error, Rejection):
        return error
    if isinstance(error, LedgerError):
        return Rejection(503, "journal_unwritable", f"{error} The call was not sent.")
    if isinstance(error, InputError | MalformedMessage):
        return Rejection(400, "bad_header", f"{error}.")
    log.error("The proxy failed on a request.", exc_info=error)
    return Rejection(500, "proxy_failed", "the proxy failed on this request. Its log says why.")


def _respond_json(exchange: Exchange, document: object) -> None:
    exchange.respond(200, JSON_TYPE, msgspec.json.encode(document))


def _list_models(models: ModelRoutes, caller: Caller | None) -> dict[str, object]:
    if caller is None:
        return models.listing()
    key = caller.key
    return models.listing(lambda name, model: key.allows_account(name) and key.allows_model(model))


class _Routes:
    """Everything that is built from the settings. A request keeps the routes it started with."""

    def __init__(self, settings: Settings, recorder: CallRecorder, pool: ConnectionPool) -> None:
        self.settings, self.providers = settings.proxy, settings.providers
        self.max_request_bytes = settings.proxy.max_request_mb * 2**20
        self._prices, self._accounts = recorder.prices, settings.accounts()
        reachable = [account for account in self._accounts if account.base_url]
        # By the first segment of the path.
        self.upstreams = {a.path_name: Upstream(pool, a, self.settings) for a in reachable}
        self._models = ModelRoutes(self._prices.book, self._accounts)
        self.traces = TraceReceiver(settings, recorder)

    def models(self) -> ModelRoutes:
        if self._models.book is not self._prices.book:
            self._models = ModelRoutes(self._prices.book, self._accounts)
        return self._models


class Proxy(HttpServer):
    """The HTTP server of one worker."""

    _shutdown: Shutdown | None = None

    def __init__(
        self, settings: Settings, recorder: CallRecorder, authenticator: Authenticator
    ) -> None:
        super().__init__()
        self._pool = ConnectionPool(self.writes, server_id(recorder.prices.home))
        self._recorder = recorder
        self._authenticator, self._ingester = authenticator, ReportIngester(recorder)
        self._settings, self._routes = settings, _Routes(settings, recorder, self._pool)
        self._sockets = WebSocketServer(self._pool.connector)
        self._forwarder = Forwarder(self, recorder)

    def tick(self, seconds: int) -> None:
        super().tick(seconds)
        self._pool.tick()
        self._forwarder.response_memory.tick()
        if shutdown := self._shutdown:
            shutdown.seconds += seconds
            shutdown.end_late_uploads(self.connections)
            transports = [each.transport for each in self.connections] + self._sockets.transports
            shutdown.end_stalled_readers(transports)
            shutdown.end_silent_calls(self._forwarder.relays, self._sockets.running)

    async def drain(self) -> None:
        """Reject new requests, and wait for calls in flight, even those whose caller has left."""
        self.is_draining = True
        self._shutdown = shutdown = Shutdown(self._routes.settings.shutdown_seconds)
        self._sockets.stop_when_idle()
        self._forwarder.reject_waiting()
        try:
            while self._forwarder.relays or self._sockets.is_busy or self.is_busy:
                if shutdown.is_overdue:
                    return
                await asyncio.sleep(0.02)
            await self.flush_tls()
        finally:
            for relay in list(self._forwarder.relays):
                relay.stop()
            self.close()
            await self._sockets.close()
            await self._pool.close()

    def _current_routes(self) -> _Routes:
        # A private proxy never reloads: its settings include base URLs from the environment.
        latest = self._recorder.prices.book.settings
        if latest is not self._settings and not self._authenticator.is_private:
            self._settings = latest
            in_use = self._routes.settings, self._routes.providers
            # A settings file that is missing, or empty while being saved, must not reroute calls.
            if latest != Settings() and (latest.proxy, latest.providers) != in_use:
                with ErrorLogger(log).catching(SettingsError):
                    self._routes = _Routes(latest, self._recorder, self._pool)
        return self._routes

    def handle(self, exchange: Exchange) -> None:
        routes = self._current_routes()
        if self.is_draining:
            raise shutting_down()
        if LOOP_HEADER in exchange.headers:
            check_for_loop(exchange.headers, self._pool.server_id)
        if upstream := routes.upstreams.get(exchange.raw_path[1:].partition("/")[0]):
            self._forward(exchange, routes, upstream)
        else:
            self._handle_own_path(exchange, routes)

    def reject_malformed(self, exchange: Exchange, status: int, cause: str) -> None:
        self.handle_error(exchange, Rejection(status, "bad_request", f"{cause}."))

    def handle_error(self, exchange: Exchange, error: Exception) -> None:
        name, _, path = exchange.raw_path[1:].partition("?")[0].partition("/")
        shape = DEFAULT_PROVIDER.error_shape
        if upstream := self._routes.upstreams.get(name):
            shape = error_shape_for(upstream.account.provider, exchange.method, path)
        status, headers, body = rejection_response(_as_rejection(error), shape)
        if status == LOOP_STATUS:
            headers["x-should-retry"] = "false"  # The SDKs would otherwise retry any 5xx.
        exchange.respond(status_for_caller(status, exchange.headers), headers, body)
        # The traceback references the body in a cycle, which only the collector would free.
        error.__traceback__ = None

    def _handle_own_path(self, exchange: Exchange, routes: _Routes) -> None:
        authenticate = partial(self._authenticator.authenticate, exchange, routes.settings)
        path = exchange.raw_path.partition("?")[0]
        if path == "/healthz" and exchange.method == "OPTIONS":  # A program asks who is here.
            prices = self._recorder.prices
            ledger = ledger_fingerprint(prices.home, prices.book.settings.store_service)
            return exchange.respond(200, {PROXY_HEADER: ledger}, b"")
        if path == "/healthz":
            check_journal(self._recorder.journal)
            return _respond_json(exchange, {"status": "ok"})
        if path == "/v1/traces":
            work = routes.traces.handle(exchange, lambda: authenticate("ledger")[0])
            return self.spawn(exchange, work)
        if path == REPORT_PATH:
            caller, _, _ = authenticate("ledger")
            return self.spawn(exchange, self._ingest_report(exchange, caller))
        if path in (STATUS_PATH, KEY_PATH):
            caller, _, _ = authenticate("ledger")
            return self.spawn(exchange, self._send_status(exchange, caller, path))
        caller, headers, raw_path = authenticate("calls")
        if path == "/v1/chat/completions":
            if exchange.method != "POST":
                raise Rejection(405, "method_not_allowed", f"{path} takes a POST.")
            return self._forward_chat(exchange, routes, caller, headers)
        if path == "/v1/models":
            return _respond_json(exchange, _list_models(routes.models(), caller))
        name = raw_path[1:].partition("/")[0]
        if name in PROVIDERS:
            message = f"{name} has no address. Give it a base_url under [providers.{name}]."
            raise Rejection(404, "unknown_provider", message)
        fix = suggest(name.partition("?")[0], routes.upstreams)
        message = f"a path must start with a provider, as in /openai/v1/responses. {fix}"
        raise Rejection(404, "unknown_provider", message)

    async def _ingest_report(self, exchange: Exchange, caller: Caller | None) -> None:
        if caller is None:
            raise Rejection(401, "missing_api_key", "a report needs a virtual key.")
        try:
            body = await exchange.body(MAX_REPORT_BYTES)
        except BodyTooLarge:
            raise Rejection(413, "request_too_large", "the report is too large.") from None
        ingest = partial(self._ingester.ingest, body, caller.key, caller.tags)
        with suppress(WouldBlock):
            if len(body) <= MAX_INLINE_REPORT_BYTES:
                return _respond_json(exchange, ingest(may_block=False))
        return _respond_json(exchange, await asyncio.wrap_future(counter_threads().submit(ingest)))

    async def _send_status(self, exchange: Exchange, caller: Caller | None, path: str) -> None:
        if caller is None:
            raise Rejection(401, "missing_api_key", f"{path} needs a virtual key.")
        prices = self._recorder.prices
        settings = prices.book.settings

        def read() -> SpendStatus | KeyStanding:
            service = settings.store_service
            with open_ledger(prices.home, settings.zone, prices.reprice, service=service) as store:
                if path == KEY_PATH:
                    return key_standing(store, settings, caller.key, now_ms())
                return spend_status(store, settings, now_ms(), caller.key)

        try:
            exchange.respond(200, JSON_TYPE, encode_json(await asyncio.to_thread(read)))
        except LedgerError as error:
            log.error("%s", error)
            raise Rejection(503, "ledger_unavailable", "the ledger cannot be read.") from None

    def _forward(self, exchange: Exchange, routes: _Routes, upstream: Upstream) -> None:
        authenticate, settings = self._authenticator.authenticate, routes.settings
        caller, original, raw_path = authenticate(exchange, settings, "calls", upstream.host)
        path = "/" + raw_path[1:].partition("/")[2]
        headers, tags = split_request_headers(original)
        is_socket = original.get("upgrade", "").lower() == "websocket"
        method = WEBSOCKET if is_socket else exchange.method
        request = UpstreamRequest(exchange, caller, upstream, method, path, headers, tags)
        if is_socket:
            check_journal(self._recorder.journal)
            self._sockets.take_over(exchange, WebSocketRelay(self._recorder, request))
        else:
            send = partial(self._forwarder.send, request)
            self._forwarder.read_body(exchange, routes.max_request_bytes, send)

    def _forward_chat(
        self, exchange: Exchange, routes: _Routes, caller: Caller | None, received: CIMultiDict[str]
    ) -> None:
        original, tags = split_request_headers(received)

        def send(body: bytes | None) -> None:
            if body is None:
                raise request_too_large(routes.settings)
            if encoding := original.get("content-encoding"):
                body = decompressed(body, encoding)
            plan = route_request(routes.models(), read_chat(body))
            headers = CIMultiDict(plan.headers(original.items(), bearer_key(original.get)))
            upstream = routes.upstreams[plan.account.path_name]
            request = UpstreamRequest(exchange, caller, upstream, "POST", plan.path, headers, tags)
            if plan.translation:
                request.new_relay = partial(TranslatingRelay, plan.translation, plan.streams)
                request.caller_user = plan.translation.user
            self._forwarder.send(request, plan.body)

        self._forwarder.read_body(exchange, routes.max_request_bytes, send)
