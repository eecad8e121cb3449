"""`/v1/chat/completions` and `/v1/models`: what the proxy sends on, and to which account."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from multidict import CIMultiDict

from tokenbook.config.settings import Settings
from tokenbook.keys.key import VirtualKey
from tokenbook.metering.recorder import CallRecorder
from tokenbook.proxy.relay import Relay
from tokenbook.proxy.translating_relay import TranslatingRelay
from tokenbook.translate.routing import ModelRoutes, bearer_key, read_chat, route_request
from tokenbook.wire.request import decompressed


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
