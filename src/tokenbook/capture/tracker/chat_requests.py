"""Where the in-process client sends each of the SDK's requests, and with which key."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbook.capture.base_urls import BASE_URL_VARIABLES
from tokenbook.capture.chat.dispatch import Dispatch, Refused, bearer_key, dispatch, read_chat
from tokenbook.capture.chat.models import ModelRoutes
from tokenbook.capture.tracker import switch
from tokenbook.capture.tracker.attempt import Attempt, attempt_for
from tokenbook.capture.tracker.clients.httpx_calls import READERS
from tokenbook.capture.tracker.process import books_of
from tokenbook.core.errors import InputError, SettingsError, suggest
from tokenbook.core.settings import Account
from tokenbook.translate.exchange import Translation
from tokenbook.wire.request import decompressed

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
        self._home, self._keys = switch.home_in_use(), dict(keys)
        self._routes: dict[str | None, ModelRoutes] = {}
        books = books_of(self._home)
        if not books.has_settings:  # They say where keys go, so the defaults are no stand-in.
            books.prices.refresh()
            raise SettingsError(f"The settings in {self._home} have just changed. Try again.")
        names = [account.path_name for account in books.prices.book.settings.accounts()]
        for name, key in self._keys.items():
            if name not in names:
                raise InputError(
                    f"keys: there is no provider {name[:20]!r}. {suggest(name, names)}"
                )
            if not (isinstance(key, str) and key):
                raise InputError(f"keys[{name!r}] is empty, or is not text.")

    def native(self, httpx: ModuleType, request: Any) -> Any:
        """What to send, or else the response to give without sending."""
        address = str(request.url).partition("?")[0]
        if request.method == "GET" and address == f"{_OPENAI_URL}/models":
            body = msgspec.json.encode(self._routes_from(_OPENAI_URL).listing())
            return httpx.Response(200, headers=_JSON, content=body, request=request)
        if not (request.method == "POST" and address.endswith(_CHAT_PATH)):
            return Native(request, attempt_for(self._home, READERS, request))
        own_url = address.removesuffix(_CHAT_PATH)
        try:
            body = decompressed(request.read(), request.headers.get("content-encoding"))
            plan = dispatch(self._routes_from(own_url), read_chat(body))
            is_own = (plan.account.path_name, plan.account.base_url) == ("openai", own_url)
            headers = request.headers.multi_items()
            if (
                is_own and "openai" not in self._keys
            ):  # It may be Azure's, with a header of its own.
                headers = [pair for pair in headers if pair[0] not in _OF_THE_OLD_BODY]
            else:
                headers = plan.headers(
                    headers, self._key_for(plan, bearer_key(request.headers.get))
                )
        except Refused as refusal:
            return httpx.Response(
                refusal.status, headers=_JSON, content=refusal.body, request=request
            )
        url = request.url if is_own else f"{plan.account.base_url}{plan.path}"
        sent = httpx.Request(
            "POST", url, headers=headers, content=plan.body, extensions=request.extensions
        )
        attempt = attempt_for(self._home, READERS, sent, None, None if is_own else plan.account)
        return Native(sent, attempt, plan.translation, plan.streams)

    def _routes_from(self, own_url: str) -> ModelRoutes:
        """A base URL that the program gave its client serves OpenAI's models and unknown ones."""
        book = books_of(self._home).prices.book
        routes = self._routes.get(own_url)
        if routes is None or routes.book is not book:
            accounts = [_where_set(account, own_url) for account in book.settings.accounts()]
            default = None if own_url == _OPENAI_URL else "openai"
            routes = self._routes[own_url] = ModelRoutes(book, accounts, default)
        return routes

    def _key_for(self, plan: Dispatch, bearer: str | None) -> str | None:
        name = plan.account.path_name
        if name in self._keys:
            return self._keys[name]
        if plan.account.provider.name == "openai":
            return bearer
        # The SDK took its key from OpenAI's variable, so the provider's own variable is meant.
        if bearer == os.environ.get("OPENAI_API_KEY"):
            variables = [f"{name}_API_KEY".upper(), *["GOOGLE_API_KEY"] * (name == "gemini")]
            return next(filter(None, map(os.environ.get, variables)), bearer)
        return bearer


def _where_set(account: Account, own_url: str) -> Account:
    name = account.path_name
    if name == "openai":
        is_moved = account.settings.base_url and own_url == _OPENAI_URL
        return account if is_moved else replace(account, base_url=own_url)
    variables = (v.name for v in BASE_URL_VARIABLES if v.provider == name and v.path is not None)
    url = next(filter(None, map(os.environ.get, variables)), None)
    is_set = account.settings.base_url or not url
    return account if is_set else replace(account, base_url=(url or "").rstrip("/"))
