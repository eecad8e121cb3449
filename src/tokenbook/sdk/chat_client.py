"""`tokenbook.http_client`: lets OpenAI's SDK call every provider, with no server in between."""

import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from msgspec.structs import replace

from tokenbook.config.settings import Account
from tokenbook.metering.admission import rejection_response
from tokenbook.metering.own_proxies import is_own_proxy
from tokenbook.metering.request_tags import with_request_tags
from tokenbook.model.errors import InputError, Rejection, SettingsError, suggest
from tokenbook.providers.registry import BASE_URL_VARIABLES, key_issuer
from tokenbook.sdk import instrument
from tokenbook.sdk.hooks.httpx_calls import READERS, asend_tracked, build_rejection, send_tracked
from tokenbook.sdk.process import CallSink, tracker_state
from tokenbook.translate import routing
from tokenbook.translate.response import StreamTranslator
from tokenbook.translate.routing import ChatRejected, ModelRoutes, NoSuchModel, bearer_key
from tokenbook.translate.translation import Translation
from tokenbook.wire.request import decompressed, read_request

_USER_HEADER = "x-tokenbook-user"
_OPENAI_URL = "https://api.openai.com/v1"
_CHAT_PATH = "/chat/completions"
_BODY_HEADERS = ("content-length", "content-encoding", "transfer-encoding")


class ChatKeys:
    """Chooses which of the program's API keys to send to each account."""

    def __init__(self, explicit: Mapping[str, str], accounts: list[Account], home: Path) -> None:
        self._home = home
        self.explicit: dict[str, str] = {}
        names = [account.path_name for account in accounts]
        for name, key in explicit.items():
            if name not in names:
                hint = suggest(name, names)
                raise InputError(f"keys: there is no provider {name[:20]!r}. {hint}")
            if not (isinstance(key, str) and key.strip()):
                raise InputError(f"keys[{name!r}] is empty, or is not text.")
            self.explicit[name] = key.strip()  # A key read from a file ends in a newline.

    def key_for(self, account: Account, sdk_key: str | None, client_url: str | None) -> str | None:
        """`client_url` is the base URL that the program gave the SDK, if it gave one."""
        name, provider = account.path_name, account.provider
        if name in self.explicit:
            return self.explicit[name]
        host = self._key_host(client_url) if client_url and name != "openai" else None
        # The SDK's key was meant for the SDK's host, or for OpenAI if it is from OpenAI's variable.
        is_same_host = host is not None and host == urlsplit(account.base_url or "").netloc
        is_from_variable = sdk_key == os.environ.get("OPENAI_API_KEY")
        is_for_provider = is_same_host or key_issuer(sdk_key or "") == provider
        if host is None and provider.name == "openai":
            return sdk_key
        if (host is None or is_for_provider) and not is_from_variable:
            return sdk_key
        variable = f"{name}_API_KEY".upper().replace("-", "_")
        others = provider.auth.other_key_variables if name == provider.name else ()
        for each in (variable, *others):
            if key := os.environ.get(each, "").strip():
                return key
        if is_for_provider or not sdk_key:
            return sdk_key
        if provider.may_need_no_key:
            return None  # A self-hosted server may not need a key.
        origin = "from OPENAI_API_KEY" if is_from_variable else "for its own base_url"
        raise routing.invalid_key(
            f"the client's key is {origin}, so nothing was sent to {name}. "
            f"Set {variable}, or give the HTTP client keys={{{name!r}: ...}}."
        )

    def _key_host(self, client_url: str) -> str | None:
        """Return the host that the SDK's key was meant for. A tokenbook proxy does not count."""
        url = urlsplit(client_url)
        is_proxy = url.port and is_own_proxy(self._home, url.hostname or "", url.port)
        return None if is_proxy else url.netloc


class ProviderRequest(NamedTuple):
    """An SDK's request, rewritten for the provider that will serve it."""

    request: Any
    # The account to record the call under, if its URL does not imply it.
    account: Account | None
    translation: Translation | None = None
    streams: bool = False
    redirects: int = 0

    def needs_full_body(self, response: Any) -> bool:
        return self.translation is not None and not (self.streams and response.status_code == 200)


class ChatRouter:
    """Decides where each of the SDK's requests goes, and under which account it is recorded."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self.home = instrument.tracked_home()
        self._routes: dict[str | None, ModelRoutes] = {}
        state = tracker_state(self.home)
        if not state.has_settings:  # The settings decide where keys go, so defaults are not safe.
            state.prices.refresh()
            raise SettingsError(f"The settings in {self.home} have just changed. Try again.")
        self._keys = ChatKeys(keys, state.prices.book.settings.accounts(), self.home)

    def route(self, httpx: ModuleType, request: Any) -> Any:
        """Return a ProviderRequest, or a response to give the SDK without sending anything."""
        address = str(request.url).partition("?")[0]
        try:
            if request.method == "POST" and address.endswith(_CHAT_PATH):
                return self._route_chat(httpx, request, address.removesuffix(_CHAT_PATH))
            if not address.startswith(f"{_OPENAI_URL}/"):
                return ProviderRequest(request, None)
            if (request.method, address) != ("GET", f"{_OPENAI_URL}/models"):
                return self._route_to_openai(httpx, request)
            listing = self._model_routes(_OPENAI_URL).listing()
            return httpx.Response(200, json=listing, request=request)
        except ChatRejected as rejection:
            return build_rejection(httpx, request, rejection_response(rejection, "openai"))

    def _route_chat(self, httpx: ModuleType, request: Any, client_url: str) -> ProviderRequest:
        body = decompressed(request.read(), request.headers.get("content-encoding"))
        plan = routing.route_request(self._model_routes(client_url), routing.read_chat(body))
        account, headers = plan.account, request.headers.multi_items()
        is_client_url = (account.path_name, account.base_url) == ("openai", client_url)
        chosen_url = None if client_url == _OPENAI_URL else client_url
        if is_client_url and chosen_url and "openai" not in self._keys.explicit:
            # Keep the SDK's own key header, which is not the usual one on every host.
            headers = [pair for pair in headers if pair[0] not in _BODY_HEADERS]
        else:
            key = self._keys.key_for(account, bearer_key(request.headers.get), chosen_url)
            headers = plan.headers(headers, key)
        user = plan.translation.user if plan.translation else None
        if user and _USER_HEADER not in request.headers:
            # The tracker removes this header. It overrides other tags, so they are applied here.
            tags = with_request_tags(CallSink(tracker_state(self.home)).tags, request.headers, user)
            headers.append((_USER_HEADER, quote(tags.user or "", safe="")))
        url = request.url if is_client_url else f"{account.base_url}{plan.path}"
        sent = httpx.Request(
            "POST", url, headers=headers, content=plan.body, extensions=request.extensions
        )
        override = None if is_client_url else account
        return ProviderRequest(sent, override, plan.translation, plan.streams)

    def _route_to_openai(self, httpx: ModuleType, request: Any) -> ProviderRequest:
        """Send a request that is not a chat to OpenAI, with the same URL and key as a chat."""
        routes = self._model_routes(_OPENAI_URL)
        _reject_other_providers_models(routes, request)
        account = routes.accounts["openai"]
        key = self._keys.key_for(account, bearer_key(request.headers.get), None)
        base = (account.base_url or "").removesuffix("/v1")
        url = httpx.URL(f"{base}/v1{str(request.url).removeprefix(_OPENAI_URL)}")
        headers = request.headers.copy()
        headers.update([*routing.key_headers(key, account), ("host", url.netloc.decode())])
        options = {"headers": headers, "stream": request.stream, "extensions": request.extensions}
        sent = httpx.Request(request.method, url, **options)
        override = None if account.base_url == _OPENAI_URL else account
        return ProviderRequest(sent, override)

    def _model_routes(self, client_url: str) -> ModelRoutes:
        """Return the routes. A custom `client_url` serves OpenAI's models and unknown ones."""
        book = tracker_state(self.home).prices.book
        routes = self._routes.get(client_url)
        if routes is None or routes.book is not book:
            accounts = [_with_effective_url(a, client_url) for a in book.settings.accounts()]
            default = None if client_url == _OPENAI_URL else "openai"
            routes = self._routes[client_url] = ModelRoutes(book, accounts, default)
        return routes


def _reject_other_providers_models(routes: ModelRoutes, request: Any) -> None:
    """Keep another provider's prompt and key from reaching OpenAI through the Responses API."""
    body = READERS.body(request)
    model = read_request(body).model if isinstance(body, bytes) else body.get("model")
    try:
        account = routes.route(model)[0] if isinstance(model, str) else None
    except NoSuchModel:
        return
    if account and account.provider.name != "openai":
        fix = "Use `chat.completions`, or your framework's model class for it."
        message = f"only Chat Completions can reach {account.path_name}, so nothing was sent. {fix}"
        raise ChatRejected(400, "untranslatable", message, "model")


def _with_effective_url(account: Account, client_url: str) -> Account:
    name = account.path_name
    if name == "openai":
        has_custom_url = account.settings.base_url and client_url == _OPENAI_URL
        return account if has_custom_url else replace(account, base_url=client_url)
    variables = (v.name for v in BASE_URL_VARIABLES if v.provider == name and v.path is not None)
    url = next(filter(None, map(os.environ.get, variables)), None)
    if url and not account.settings.base_url:
        return replace(account, base_url=url.rstrip("/"))
    return account


class _TranslatedStream:
    """Translates a provider's stream into OpenAI's events, for sync and async clients."""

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
    return type("Events", (_TranslatedStream, httpx.SyncByteStream, httpx.AsyncByteStream), {})


def _is_followed(client: Any, request: Any, native: ProviderRequest, response: Any) -> bool:
    """The SDK follows a redirect itself, unless its request went to another URL."""
    sent = native.request
    if not (response.has_redirect_location and client.follow_redirects):
        return False
    return sent.url != request.url and isinstance(READERS.body(sent), bytes)


def _redirected(httpx: ModuleType, request: Any, native: ProviderRequest, response: Any) -> Any:
    """Return the request that follows a redirect, by the proxy's rules, or an error response."""
    # These are slow to import, and redirects are rare.
    from multidict import CIMultiDict
    from yarl import URL

    from tokenbook.proxy.redirects import Hop

    sent = native.request
    headers = CIMultiDict(sent.headers.multi_items())
    for name in ("host", "content-length"):
        headers.popall(name, None)
    last = Hop(sent.method, URL(str(sent.url), encoded=True), headers, native.redirects)
    from_sdk = CIMultiDict(request.headers.multi_items())
    try:
        hop = last.follow(response.status_code, response.headers["location"], from_sdk)
    except Rejection as rejection:
        return build_rejection(httpx, request, rejection_response(rejection, "openai"))
    body = READERS.body(sent) if hop.method == sent.method else None
    options = {"headers": [*hop.headers.items()], "content": body, "extensions": sent.extensions}
    following = httpx.Request(hop.method, str(hop.url), **options)
    return native._replace(request=following, redirects=hop.redirects)


def _response_for_sdk(
    httpx: ModuleType, request: Any, native: ProviderRequest, response: Any
) -> Any:
    """Return the response to the SDK's original request, translated if necessary."""
    translation = native.translation
    if translation is None:
        if native.request.url != request.url and response.is_redirect:
            # The SDK would follow it from its original URL, with its original key.
            response.headers.pop("location", None)
        response.request = request
        return response
    if not native.needs_full_body(response):
        headers = routing.stream_headers(translation, response.headers)
        events = _events_type(httpx)(response, translation.stream())
        return httpx.Response(200, headers=headers, stream=events, request=request)
    received = response.status_code, response.headers, response.content
    status, headers, body = routing.whole_response(translation, *received)
    translated = httpx.Response(status, headers=headers, content=body, request=request)
    translated.elapsed = response.elapsed
    return translated


class _SyncSender:
    def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, super()._send_single_request  # type: ignore[misc]
        native = self.tokenbook_router.route(httpx, request)
        while isinstance(native, ProviderRequest):
            response = send_tracked(
                httpx, send, self, native.request, self.tokenbook_router.home, native.account
            )
            is_followed = _is_followed(self, request, native, response)
            if is_followed or native.needs_full_body(response):
                with closing(response):
                    response.read()
            if not is_followed:
                return _response_for_sdk(httpx, request, native, response)
            native = _redirected(httpx, request, native, response)
        return native


class _AsyncSender:
    async def _send_single_request(self: Any, request: Any) -> Any:
        httpx, send = self._tokenbook_httpx, super()._send_single_request  # type: ignore[misc]
        native = self.tokenbook_router.route(httpx, request)
        while isinstance(native, ProviderRequest):
            response = await asend_tracked(
                httpx, send, self, native.request, self.tokenbook_router.home, native.account
            )
            is_followed = _is_followed(self, request, native, response)
            if is_followed or native.needs_full_body(response):
                async with aclosing(response):
                    await response.aread()
            if not is_followed:
                return _response_for_sdk(httpx, request, native, response)
            native = _redirected(httpx, request, native, response)
        return native


@cache
def _client_type(sender: type, sdk_name: str) -> type:
    """Subclass the SDK's own HTTP client. The SDK is not imported until this is called."""
    base = getattr(import_module("openai"), sdk_name)
    # This is httpx2, or httpx under an older SDK.
    packages = (cls.__module__.partition(".")[0] for cls in base.__mro__)
    httpx = sys.modules[next(name for name in packages if name.startswith("httpx"))]
    return type(sdk_name.removeprefix("Default"), (sender, base), {"_tokenbook_httpx": httpx})


def _create_client(cls: Any, keys: Mapping[str, str] | None, options: dict[str, Any]) -> Any:
    router = ChatRouter(keys or {})
    client = cls(**options)
    client.tokenbook_router = router
    return client


def http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """Return a client for `openai.OpenAI(http_client=...)` that routes chats by their model.

    Calls are recorded. `keys` has an API key for each provider or account. Other keywords go to the
    HTTP client.
    """
    return _create_client(_client_type(_SyncSender, "DefaultHttpxClient"), keys, options)


def async_http_client(*, keys: Mapping[str, str] | None = None, **options: Any) -> Any:
    """Like `http_client`, for `openai.AsyncOpenAI`."""
    return _create_client(_client_type(_AsyncSender, "DefaultAsyncHttpxClient"), keys, options)
