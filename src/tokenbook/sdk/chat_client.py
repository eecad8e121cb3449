"""`tokenbook.http_client`: OpenAI's SDK reaches every provider, with no server between."""

import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.metering.own_proxies import is_own_proxy
from tokenbook.model.errors import InputError, SettingsError, suggest
from tokenbook.providers.base_urls import BASE_URL_VARIABLES
from tokenbook.providers.registry import PROVIDERS
from tokenbook.sdk import instrument
from tokenbook.sdk.attempt import Attempt, attempt_for
from tokenbook.sdk.hooks.httpx_calls import READERS, metered_async, metered_sync
from tokenbook.sdk.process import tracker_state
from tokenbook.translate.response import StreamTranslator
from tokenbook.translate.routing import (
    KEYLESS,
    ChatRejected,
    ModelRoutes,
    NoSuchModel,
    bearer_key,
    invalid_key,
    key_headers,
    key_issuer,
    read_chat,
    route_request,
    stream_headers,
    whole_response,
)
from tokenbook.translate.translation import Translation
from tokenbook.wire.request import decompressed, read_request


class ChatKeys:
    def __init__(self, given: Mapping[str, str], accounts: list[Account], home: Path) -> None:
        self._home = home
        self.given: dict[str, str] = {}
        names = [account.path_name for account in accounts]
        for name, key in given.items():
            if name not in names:
                raise InputError(
                    f"keys: there is no provider {name[:20]!r}. {suggest(name, names)}"
                )
            if not (isinstance(key, str) and key.strip()):
                raise InputError(f"keys[{name!r}] is empty, or is not text.")
            self.given[name] = key.strip()  # One read from a file ends in a line break.

    def key_for(self, account: Account, sdk_key: str | None, own_url: str | None) -> str | None:
        """`own_url` is the base URL that the program gave the SDK, if it gave one."""
        name, provider = account.path_name, account.provider.name
        if name in self.given:
            return self.given[name]
        host = self._host_of(own_url) if own_url and name != "openai" else None
        # The SDK's key was meant for the SDK's host, or for OpenAI if it is from OpenAI's variable.
        is_its_host = host is not None and host == urlsplit(account.base_url or "").netloc
        is_from_variable = sdk_key == os.environ.get("OPENAI_API_KEY")
        is_its_own = is_its_host or key_issuer(sdk_key or "") == provider
        if host is None and (provider == "openai" or not is_from_variable):
            return sdk_key
        if is_its_own and not is_from_variable:
            return sdk_key
        variable = f"{name}_API_KEY".upper().replace("-", "_")
        for each in (variable, "GOOGLE_API_KEY") if name == "gemini" else (variable,):
            if key := os.environ.get(each, "").strip():
                return key
        if is_its_own or not sdk_key:
            return sdk_key
        if provider == KEYLESS or provider not in PROVIDERS:
            return None  # A server of the user's own may need none.
        whose = "from OPENAI_API_KEY" if is_from_variable else "for its own base_url"
        raise invalid_key(
            f"the client's key is {whose}, so nothing was sent to {name}. "
            f"Set {variable}, or give the HTTP client keys={{{name!r}: ...}}."
        )

    def _host_of(self, own_url: str) -> str | None:
        """None for our own proxy, which has no key and only stands in for OpenAI."""
        url = urlsplit(own_url)
        is_ours = url.port and is_own_proxy(self._home, url.hostname or "", url.port)
        return None if is_ours else url.netloc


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
        books = tracker_state(self._home)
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
        book = tracker_state(self._home).prices.book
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


class _Events:
    """A native stream as OpenAI's, for either kind of client."""

    def __init__(self, native: Any, stream: StreamTranslator) -> None:
        self._native, self._stream = native, stream

    @property
    def elapsed(self) -> Any:
        return getattr(self._native.stream, "elapsed", None)

    def __iter__(self) -> Iterator[bytes]:
        yield from filter(None, map(self._stream.feed, self._native.iter_bytes()))
        yield self._stream.close(cut=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._native.aiter_bytes():
            if events := self._stream.feed(chunk):
                yield events
        yield self._stream.close(cut=False)

    def close(self) -> None:
        self._native.close()

    async def aclose(self) -> None:
        await self._native.aclose()


@cache
def _events_type(httpx: ModuleType) -> type:
    return type("Events", (_Events, httpx.SyncByteStream, httpx.AsyncByteStream), {})


def _is_read_whole(native: Native, reply: Any) -> bool:
    return native.translation is not None and not (native.streams and reply.status_code == 200)


def _answer(httpx: ModuleType, request: Any, native: Native, reply: Any) -> Any:
    """What the SDK gets for its own request."""
    made = native.translation
    if made is None:
        if native.request.url != request.url and reply.is_redirect:
            # It would be followed from the SDK's own address, and with the SDK's own key.
            reply.headers.pop("location", None)
        reply.request = request
        return reply
    if not _is_read_whole(native, reply):
        headers = stream_headers(made, reply.headers)
        events = _events_type(httpx)(reply, made.stream())
        return httpx.Response(200, headers=headers, stream=events, request=request)
    status, headers, body = whole_response(made, reply.status_code, reply.headers, reply.content)
    answer = httpx.Response(status, headers=headers, content=body, request=request)
    answer.elapsed = reply.elapsed
    return answer


def _library_of(base: type) -> ModuleType:
    """httpx2, or httpx under an older SDK."""
    names = (kind.__module__.partition(".")[0] for kind in base.__mro__)
    return sys.modules[next(name for name in names if name.startswith("httpx"))]


class _Sync:
    def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, self._tokenbook_base._send_single_request
        native = self.tokenbook_requests.native(httpx, request)
        if not isinstance(native, Native):
            return native
        reply = metered_sync(httpx, send, self, native.request, native.attempt)
        if _is_read_whole(native, reply):
            with closing(reply):
                reply.read()
        return _answer(httpx, request, native, reply)


class _Async:
    async def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, self._tokenbook_base._send_single_request
        native = self.tokenbook_requests.native(httpx, request)
        if not isinstance(native, Native):
            return native
        reply = await metered_async(httpx, send, self, native.request, native.attempt)
        if _is_read_whole(native, reply):
            async with aclosing(reply):
                await reply.aread()
        return _answer(httpx, request, native, reply)


@cache
def _client_type(sender: type, sdk_name: str) -> type:
    """The SDK's own client, which is imported only when one is asked for."""
    base = getattr(import_module("openai"), sdk_name)
    known = {"_tokenbook_base": base, "_tokenbook_httpx": _library_of(base)}
    return type(sdk_name.removeprefix("Default"), (sender, base), known)


def http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """For `openai.OpenAI(http_client=...)`: sends each chat to its model's provider, and books it.

    `keys` has an API key for each provider or account. Other keywords are the HTTP client's own.
    """
    return _made(_client_type(_Sync, "DefaultHttpxClient"), keys, options)


def async_http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """As `http_client`, for `openai.AsyncOpenAI`."""
    return _made(_client_type(_Async, "DefaultAsyncHttpxClient"), keys, options)


def _made(kind: Any, keys: Mapping[str, str] | None, options: dict[str, Any]) -> Any:
    requests = ChatRequests(keys or {})
    client = kind(**options)
    client.tokenbook_requests = requests
    return client
