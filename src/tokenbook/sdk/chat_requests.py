"""Where the in-process client sends each of the SDK's requests."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.model.errors import SettingsError
from tokenbook.providers.base_urls import BASE_URL_VARIABLES
from tokenbook.sdk import instrument
from tokenbook.sdk.attempt import Attempt, attempt_for
from tokenbook.sdk.chat_keys import ChatKeys
from tokenbook.sdk.clients.httpx_calls import READERS
from tokenbook.sdk.process import books_of
from tokenbook.translate.routing import (
    ChatRejected,
    ModelRoutes,
    NoSuchModel,
    bearer_key,
    key_headers,
    read_chat,
    route_request,
)
from tokenbook.translate.translation import Translation
from tokenbook.wire.request import decompressed, read_request

_OPENAI_URL = "https://api.openai.com/v1"
_CHAT_PATH = "/chat/completions"
_OF_THE_OLD_BODY = ("content-length", "content-encoding", "transfer-encoding")
_JSON = {"content-type": "application/json"}


class Native(NamedTuple):
    request: Any
    attempt: Attempt | None
    translation: Translation | None = None
    streams: bool = False


class ChatRequests:
    def __init__(self, keys: Mapping[str, str]) -> None:
        self._home = instrument.own_home()
        self._routes: dict[str | None, ModelRoutes] = {}
        books = books_of(self._home)
        if not books.has_settings:  # They say where keys go, so the defaults are no stand-in.
            books.prices.refresh()
            raise SettingsError(f"The settings in {self._home} have just changed. Try again.")
        self._keys = ChatKeys(keys, books.prices.book.settings.accounts(), self._home)

    def native(self, httpx: ModuleType, request: Any) -> Any:
        """What to send, or else the response to give without sending."""
        address = str(request.url).partition("?")[0]
        try:
            if request.method == "POST" and address.endswith(_CHAT_PATH):
                return self._chat(httpx, request, address.removesuffix(_CHAT_PATH))
            if not address.startswith(f"{_OPENAI_URL}/"):
                return Native(request, attempt_for(self._home, READERS, request))
            if (request.method, address) != ("GET", f"{_OPENAI_URL}/models"):
                return self._for_openai(httpx, request)
            status, body = 200, msgspec.json.encode(self._routes_from(_OPENAI_URL).listing())
        except ChatRejected as refusal:
            status, body = refusal.status, refusal.body
        return httpx.Response(status, headers=_JSON, content=body, request=request)

    def _chat(self, httpx: ModuleType, request: Any, own_url: str) -> Native:
        body = decompressed(request.read(), request.headers.get("content-encoding"))
        plan = route_request(self._routes_from(own_url), read_chat(body))
        account, headers = plan.account, request.headers.multi_items()
        is_own = (account.path_name, account.base_url) == ("openai", own_url)
        chosen_url = None if own_url == _OPENAI_URL else own_url
        if is_own and chosen_url and "openai" not in self._keys.given:
            # It may be Azure's, which takes its key in a header of its own.
            headers = [pair for pair in headers if pair[0] not in _OF_THE_OLD_BODY]
        else:
            key = self._keys.key_for(account, bearer_key(request.headers.get), chosen_url)
            headers = plan.headers(headers, key)
        url = request.url if is_own else f"{account.base_url}{plan.path}"
        sent = httpx.Request(
            "POST", url, headers=headers, content=plan.body, extensions=request.extensions
        )
        attempt = attempt_for(self._home, READERS, sent, None, None if is_own else account)
        return Native(sent, attempt, plan.translation, plan.streams)

    def _for_openai(self, httpx: ModuleType, request: Any) -> Native:
        """Any other request has the address and the key that a chat with OpenAI would."""
        routes = self._routes_from(_OPENAI_URL)
        _check_model_is_openais(routes, request)
        account = routes.accounts["openai"]
        key = self._keys.key_for(account, bearer_key(request.headers.get), None)
        base = (account.base_url or "").removesuffix("/v1")
        url = httpx.URL(f"{base}/v1{str(request.url).removeprefix(_OPENAI_URL)}")
        headers = request.headers.copy()
        headers.update([*key_headers(key, account), ("host", url.netloc.decode())])
        sent = httpx.Request(
            request.method,
            url,
            headers=headers,
            stream=request.stream,
            extensions=request.extensions,
        )
        is_moved = account.base_url != _OPENAI_URL
        return Native(
            sent, attempt_for(self._home, READERS, sent, None, account if is_moved else None)
        )

    def _routes_from(self, own_url: str) -> ModelRoutes:
        """A base URL that the program gave its client serves OpenAI's models and unknown ones."""
        book = books_of(self._home).prices.book
        routes = self._routes.get(own_url)
        if routes is None or routes.book is not book:
            accounts = [_where_set(account, own_url) for account in book.settings.accounts()]
            default = None if own_url == _OPENAI_URL else "openai"
            routes = self._routes[own_url] = ModelRoutes(book, accounts, default)
        return routes


def _check_model_is_openais(routes: ModelRoutes, request: Any) -> None:
    """Frameworks prefer the Responses API, which would take another's prompt and key to OpenAI."""
    body = READERS.body(request)
    model = read_request(body).model if isinstance(body, bytes) else body.get("model")
    try:
        account = routes.route(model)[0] if isinstance(model, str) else None
    except NoSuchModel:
        return
    if account and account.provider.name != "openai":
        message = (
            f"only Chat Completions can reach {account.path_name}, so nothing was sent. "
            "Use `chat.completions`, or your framework's model class for it."
        )
        raise ChatRejected(400, "untranslatable", message, "model")


def _where_set(account: Account, own_url: str) -> Account:
    name = account.path_name
    if name == "openai":
        is_moved = account.settings.base_url and own_url == _OPENAI_URL
        return account if is_moved else replace(account, base_url=own_url)
    variables = (v.name for v in BASE_URL_VARIABLES if v.provider == name and v.path is not None)
    url = next(filter(None, map(os.environ.get, variables)), None)
    is_set = account.settings.base_url or not url
    return account if is_set else replace(account, base_url=(url or "").rstrip("/"))
