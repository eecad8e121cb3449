"""An admitted request, from its whole body to the start of its relay."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from multidict import CIMultiDict

from tokenbook.config.settings import ProxySettings, Settings
from tokenbook.keys.key import VirtualKey
from tokenbook.metering.recorder import CallRecorder, inspect_request
from tokenbook.metering.tags import Tags
from tokenbook.model.errors import Rejection
from tokenbook.proxy.credentials import AuthorizedRequest
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.relay import Relay, TranslatingRelay
from tokenbook.proxy.upstream import Upstream
from tokenbook.translate.routing import ModelRoutes, bearer_key, read_chat, route_request
from tokenbook.wire.request import DETAILED_APIS, UNREAD, decompressed
from tokenbook.wire.routes import endpoint_for


class Onward(NamedTuple):
    account: str
    path: str
    headers: CIMultiDict[str]
    body: bytes
    new_relay: Callable[..., Relay]


class ChatEndpoint:
    def __init__(self, settings: Settings, door: CallRecorder) -> None:
        self._door, self._accounts = door, settings.accounts()
        self._routes = ModelRoutes(door.prices.book, self._accounts)

    def models(self, key: VirtualKey | None) -> dict[str, object]:
        if key is None:
            return self._current_routes().listing()
        return self._current_routes().listing(
            lambda account, model: key.allows_account(account) and key.allows_model(model)
        )

    def onward(self, callers: CIMultiDict[str], body: bytes) -> Onward:
        """Raises Refused for a request that cannot be sent."""
        if encoding := callers.get("content-encoding"):
            body = decompressed(body, encoding)
        plan = route_request(self._current_routes(), read_chat(body))
        headers = CIMultiDict(plan.headers(callers.items(), bearer_key(callers.get)))
        relay = (
            partial(TranslatingRelay, plan.translation, plan.streams) if plan.translation else Relay
        )
        return Onward(plan.account.path_name, plan.path, headers, plan.body, relay)

    def _current_routes(self) -> ModelRoutes:
        if self._routes.book is not self._door.prices.book:
            self._routes = ModelRoutes(self._door.prices.book, self._accounts)
        return self._routes


def too_large(settings: ProxySettings) -> Rejection:
    limit = f"{settings.max_request_mb} MB (max_request_mb under [proxy])"
    return Rejection(413, "request_too_large", f"the request is larger than {limit}.")


def check_journal(door: CallRecorder) -> None:
    if door.journal.is_behind:
        raise Rejection(503, "journal_unwritable", "the journal cannot be written.")


class Forwarding:
    def __init__(
        self,
        door: CallRecorder,
        running: set[Relay],
        settings: ProxySettings,
        exchange: Exchange,
        upstream: Upstream,
        path_and_query: str,
        headers: CIMultiDict[str],
        tags: Tags,
        passage: AuthorizedRequest | None,
        new_relay: Callable[..., Relay] = Relay,
    ) -> None:
        self._door, self._running, self._settings = door, running, settings
        self._exchange, self._upstream, self._address = exchange, upstream, path_and_query
        if passage:
            headers, tags = passage.headers(headers), passage.tags.over(tags)
        self._headers, self._tags, self._passage = headers, tags, passage
        path, _, self._query = path_and_query.partition("?")
        self._endpoint = endpoint_for(upstream.target.provider.name, exchange.method, path)
        self._new_relay, self._asked, self._withhold_usage = new_relay, UNREAD, False

    def send(self, body: bytes | None) -> None:
        if body is None:
            raise too_large(self._settings)
        endpoint, passage = self._endpoint, self._passage
        # Counting a PDF's pages, or checking a large body, would stall every stream.
        if (endpoint and endpoint.api in DETAILED_APIS) or (
            passage and passage.is_slow_to_check(self._headers, body)
        ):
            self._exchange.connection.server.spawn(self._exchange, self._send_slowly(body))
        else:
            self._relay(self._examined(body))

    async def _send_slowly(self, body: bytes) -> None:
        body = await asyncio.to_thread(self._examined, body)
        if not self._exchange.is_over:
            self._relay(body)

    def _examined(self, body: bytes) -> bytes:
        """The body to send."""
        headers = self._headers
        if self._passage:
            body = self._passage.checked(headers, body)
        if endpoint := self._endpoint:
            encoding, given = headers.get("content-encoding"), self._exchange.headers
            self._asked, amended = inspect_request(
                self._upstream.target, endpoint, body, encoding, given
            )
            if amended:
                body, self._withhold_usage = amended, True
                headers.popall("content-encoding", None)
        return body

    def _relay(self, body: bytes) -> None:
        exchange, upstream, passage = self._exchange, self._upstream, self._passage
        key, lent_key = (passage.key.name, passage.lent_key) if passage else (None, None)
        head = upstream.head(exchange.method, self._address, self._headers, len(body))
        call, outlives_caller = None, False
        if endpoint := self._endpoint:
            # A poll has no start record to fail on, and its results would pile up in memory.
            if exchange.method == "GET":
                check_journal(self._door)
            asked = self._asked
            streams = endpoint.streams or asked.stream is True
            finishes = not streams or self._settings.abandoned_streams == "finish"
            outlives_caller = finishes and endpoint.creates
            sent = upstream.target, endpoint, asked, self._headers, self._query, self._tags, body
            call = self._door.begin_call(*sent, False, key)
        relay = self._new_relay(
            exchange, upstream, call, self._withhold_usage, outlives_caller, self._running
        )
        relay.start(head, body, lent_key)
