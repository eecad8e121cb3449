"""An OpenAI chat request, made into the request that its model's provider takes. No I/O."""

from collections.abc import Iterable

import msgspec

from tokenbook.config.settings import Account
from tokenbook.translate.exchange import (
    ChatRequest,
    Translation,
    Untranslatable,
    for_compatible_host,
    read_request,
    translated,
)
from tokenbook.translate.routing.keys import key_headers
from tokenbook.translate.routing.models import ModelRoutes, NoSuchModel
from tokenbook.translate.routing.refused import Refused
from tokenbook.wire.request import KEY_HEADERS

# They describe the body that is replaced, or are OpenAI's alone.
_REPLACED = frozenset({*KEY_HEADERS, "host", "content-length", "content-type", "content-encoding"})
_NOT_FOR_OTHERS = ("openai-", "cookie", "transfer-encoding")
_NOT_TRANSLATED = ("accept", *_NOT_FOR_OTHERS)


class Dispatch(msgspec.Struct, frozen=True, gc=False):
    account: Account
    # Under the account's base URL, with the query.
    path: str
    body: bytes
    streams: bool
    # None for a host that takes OpenAI's shape as it is.
    translation: Translation | None

    def headers(self, callers: Iterable[tuple[str, str]], key: str | None) -> list[tuple[str, str]]:
        """The caller's headers that still hold, and the key in the form that the provider wants."""
        dropped: tuple[str, ...] = _NOT_TRANSLATED if self.translation else _NOT_FOR_OTHERS
        if self.account.provider.name == "openai":
            dropped = ("transfer-encoding",)
        own = self.translation.headers if self.translation else {"content-type": "application/json"}
        headers = [
            (name, value)
            for name, value in callers
            if not (
                (lower := name.lower()) in _REPLACED or lower in own or lower.startswith(dropped)
            )
        ]
        return [*headers, *own.items(), *key_headers(key, self.account)]


def read_chat(body: bytes) -> ChatRequest:
    try:
        return read_request(body)
    except Untranslatable as error:
        raise _refusal(error) from None


def dispatch(routes: ModelRoutes, request: ChatRequest) -> Dispatch:
    try:
        account, model = routes.route(request.model)
        name = account.provider.name
        if name in ("gemini", "anthropic"):
            native = translated(request, "gemini" if name == "gemini" else "anthropic", model)
            return Dispatch(account, native.path, native.body, request.stream, native)
        body = for_compatible_host(request, model, cache_markers=name == "openrouter")
    except NoSuchModel as error:
        raise Refused(404, "model_not_found", str(error), "model") from None
    except Untranslatable as error:
        raise _refusal(error) from None
    path = account.provider.chat_path or ""
    # People often give a host's base URL as its own documents do, with the version.
    if (account.base_url or "").endswith(version := path.removesuffix("/chat/completions")):
        path = path.removeprefix(version)
    return Dispatch(account, path, body, request.stream, None)


def _refusal(error: Untranslatable) -> Refused:
    return Refused(400, "untranslatable", str(error), error.param)
