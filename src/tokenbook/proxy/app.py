"""The proxy's request handler: finds the provider, admits the request and starts its relay."""

import asyncio
import logging
from functools import partial

import msgspec
from multidict import CIMultiDict

from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.keys.key import KeyUse
from tokenbook.keys.paths import WEBSOCKET
from tokenbook.metering.limits import rejection_response
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import Tags
from tokenbook.model.errors import InputError, LedgerError, Rejection, SettingsError, suggest
from tokenbook.providers.registry import PROVIDERS
from tokenbook.proxy.auth import Admitted, Authenticator, Caller
from tokenbook.proxy.credentials import AuthorizedRequest
from tokenbook.proxy.forwarding import ChatEndpoint, Forwarding, check_journal, too_large
from tokenbook.proxy.headers import split_request_headers
from tokenbook.proxy.http.exchange import JSON_TYPE, Exchange, TooLarge
from tokenbook.proxy.http.messages import Malformed
from tokenbook.proxy.http.server import HttpServer
from tokenbook.proxy.relay import Relay
from tokenbook.proxy.traces import TraceReceiver
from tokenbook.proxy.upstream import Pool, Upstream, configured_targets
from tokenbook.proxy.websocket_relay import SocketRelay, SocketServer
from tokenbook.remote.ingest import ReportIngester
from tokenbook.remote.messages import MAX_REPORT_BYTES, REPORT_PATH
from tokenbook.translate.routing import ChatRejected

# A larger one is booked in a thread, so that streams go on meanwhile.
INLINE_REPORT_BYTES = 2**15

log = logging.getLogger(__name__)


def _as_denied(refusal: Exception) -> Rejection:
    if isinstance(refusal, Rejection):
        return refusal
    if isinstance(refusal, LedgerError):
        return Rejection(503, "journal_unwritable", f"{refusal} The call was not sent.")
    if isinstance(refusal, InputError | Malformed):
        return Rejection(400, "bad_header", f"{refusal}.")
    log.error("The proxy failed on a request.", exc_info=refusal)
    return Rejection(500, "proxy_failed", "the proxy failed on this request. Its log says why.")


def _answer(exchange: Exchange, document: object) -> None:
    exchange.respond(200, JSON_TYPE, msgspec.json.encode(document))


class _Setup:
    """All that follows from the settings. A request keeps the one that it began with."""

    def __init__(self, settings: Settings, door: CallRecorder, pool: Pool) -> None:
        self.settings, self._providers = settings.proxy, settings.providers
        self.max_request_bytes = settings.proxy.max_request_mb * 2**20
        self.upstreams = {
            name: Upstream(pool, to) for name, to in configured_targets(settings).items()
        }
        self.chat = ChatEndpoint(settings, door)
        self.traces = TraceReceiver(settings, door)

    def is_for(self, settings: Settings) -> bool:
        return (settings.proxy, settings.providers) == (self.settings, self._providers)


class Proxy(HttpServer):
    def __init__(self, settings: Settings, door: CallRecorder, reception: Authenticator) -> None:
        super().__init__()
        self._pool = Pool(self.writes)
        self._door = door
        self._reception, self._intake = reception, ReportIngester(door)
        self._settings, self._setup = settings, _Setup(settings, door, self._pool)
        self._sockets = SocketServer(self._pool.connector)
        self._relays: set[Relay] = set()

    def tick(self, seconds: int) -> None:
        super().tick(seconds)
        self._pool.close_stale()

    async def drain(self) -> None:
        """Let the calls in hand finish, those whose caller has left too, and take no more."""
        self.is_draining = True
        self._sockets.stop_when_idle()
        try:
            while self._relays or self._sockets.is_busy or self.is_busy:
                await asyncio.sleep(0.02)
            await self.flush_tls()
        finally:
            for relay in list(self._relays):
                relay.stop()
            self.close()
            await self._sockets.close()
            await self._pool.close()

    def _current_setup(self) -> _Setup:
        # A private proxy's settings hold its program's own base URLs, which the file does not.
        latest = self._door.prices.book.settings
        if latest is not self._settings and not self._reception.is_private:
            self._settings = latest
            # A file that is gone, or empty while it is saved, must not send calls elsewhere.
            if latest != Settings() and not self._setup.is_for(latest):
                with ErrorLogger(log).catching(SettingsError):
                    self._setup = _Setup(latest, self._door, self._pool)
        return self._setup

    def handle(self, exchange: Exchange) -> None:
        setup = self._current_setup()
        if self.is_draining:
            raise Rejection(503, "shutting_down", "the proxy is shutting down.")
        if upstream := setup.upstreams.get(exchange.raw_path[1:].partition("/")[0]):
            self._forward(exchange, setup, upstream)
        else:
            self._handle_own_path(exchange, setup)

    def failed(self, exchange: Exchange, error: Exception) -> None:
        if isinstance(error, ChatRejected):
            exchange.respond(error.status, JSON_TYPE, error.body)
        else:
            upstream = self._setup.upstreams.get(exchange.raw_path[1:].partition("/")[0])
            shape = upstream.target.provider.error_shape if upstream else "openai"
            exchange.respond(*rejection_response(_as_denied(error), shape))
        # Its frames hold the body, and often the error itself, which only the collector would free.
        error.__traceback__ = None

    def _handle_own_path(self, exchange: Exchange, setup: _Setup) -> None:
        def admit(use: KeyUse) -> Admitted:
            return self._reception.admit(exchange, setup.settings, use, None)

        path = exchange.raw_path.partition("?")[0]
        if path == "/healthz":
            check_journal(self._door)
            return _answer(exchange, {"status": "ok"})
        if path == "/v1/traces":
            return self.spawn(exchange, setup.traces.handle(exchange, lambda: admit("ledger")))
        if path == REPORT_PATH:
            return self.spawn(exchange, self._take_report(exchange, admit("ledger").caller))
        caller, headers, raw_path = admit("calls")
        if path == "/v1/chat/completions":
            if exchange.method != "POST":
                raise Rejection(405, "method_not_allowed", f"{path} takes a POST.")
            then = partial(
                self._forward_chat, exchange, setup, caller, *split_request_headers(headers)
            )
            return exchange.read_body(setup.max_request_bytes, then)
        if path == "/v1/models":
            return _answer(exchange, setup.chat.models(caller.key if caller else None))
        name = raw_path[1:].partition("/")[0]
        if name in PROVIDERS:
            message = f"{name} has no address. Give it a base_url under [providers.{name}]."
            raise Rejection(404, "unknown_provider", message)
        fix = suggest(name.partition("?")[0], setup.upstreams)
        message = f"a path must start with a provider, as in /openai/v1/responses. {fix}"
        raise Rejection(404, "unknown_provider", message)

    async def _take_report(self, exchange: Exchange, caller: Caller | None) -> None:
        if caller is None:
            raise Rejection(401, "missing_api_key", "rows are taken only with a key of ours.")
        try:
            body = await exchange.body(MAX_REPORT_BYTES)
        except TooLarge:
            raise Rejection(413, "request_too_large", "the report is too large.") from None
        take = partial(self._intake.take, body, caller.key, caller.tags)
        receipt = await asyncio.to_thread(take) if len(body) > INLINE_REPORT_BYTES else take()
        _answer(exchange, receipt)

    def _passage(
        self, caller: Caller | None, upstream: Upstream, method: str, path: str
    ) -> AuthorizedRequest | None:
        if caller is None:
            return None
        return AuthorizedRequest(
            self._reception.keyring, caller, upstream.target.configured, method, path
        )

    def _forward(self, exchange: Exchange, setup: _Setup, upstream: Upstream) -> None:
        target, settings = upstream.target, setup.settings
        caller, given, raw_path = self._reception.admit(exchange, settings, "calls", target)
        path = "/" + raw_path[1:].partition("/")[2]
        headers, tags = split_request_headers(given)
        is_socket = given.get("upgrade", "").lower() == "websocket"
        passage = self._passage(caller, upstream, WEBSOCKET if is_socket else exchange.method, path)
        if is_socket:
            check_journal(self._door)
            if passage:
                headers, tags = passage.headers(headers), passage.tags.over(tags)
            relay = SocketRelay(self._door, target, path, headers, tags, passage)
            self._sockets.take(exchange, relay)
            return
        forwarding = Forwarding(
            self._door, self._relays, settings, exchange, upstream, path, headers, tags, passage
        )
        exchange.read_body(setup.max_request_bytes, forwarding.send)

    def _forward_chat(
        self,
        exchange: Exchange,
        setup: _Setup,
        caller: Caller | None,
        callers: CIMultiDict[str],
        tags: Tags,
        body: bytes | None,
    ) -> None:
        if body is None:
            raise too_large(setup.settings)
        account, path, headers, body, relay = setup.chat.onward(callers, body)
        upstream = setup.upstreams[account]
        onward = upstream, path, headers, tags, self._passage(caller, upstream, "POST", path)
        Forwarding(self._door, self._relays, setup.settings, exchange, *onward, relay).send(body)
