"""An OpenAI chat request, made into the request that its model's provider takes. No I/O."""

from collections.abc import Callable, Iterable

import msgspec

from tokenbook.capture.chat.models import ModelRoutes, NoSuchModel
from tokenbook.core.providers import PROVIDERS, identify_host
from tokenbook.core.settings import Account
from tokenbook.translate.exchange import (
    ChatRequest,
    Translation,
    Untranslatable,
    for_compatible_host,
    read_request,
    translated,
)
from tokenbook.wire.error_shapes import error_body
from tokenbook.wire.request import KEY_HEADERS

# They describe the body that is replaced, or are OpenAI's alone.
_REPLACED = frozenset({*KEY_HEADERS, "host", "content-length", "content-type", "content-encoding"})
_NOT_TRANSLATED = ("accept", "openai-", "cookie", "transfer-encoding")
# Access tokens, which both providers take as a bearer and not as a key.
_TOKENS = ("ya29.", "sk-ant-oat")


class Refused(Exception):
    """The request is answered here, in OpenAI's shape, and never sent."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body("openai", status, code, message, param)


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
        dropped: tuple[str, ...] = (
            _NOT_TRANSLATED if self.translation else ("openai-", "transfer-encoding")
        )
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
        headers += own.items()
        if key:
            _check_owner(key, self.account)
            key_header = None if key.startswith(_TOKENS) else self.account.provider.key_header
            headers.append((key_header, key) if key_header else ("authorization", f"Bearer {key}"))
        return headers


def bearer_key(get_header: Callable[[str], str | None]) -> str | None:
    given = next(filter(None, map(get_header, reversed(KEY_HEADERS))), "")
    return given.rpartition(" ")[2] or None


def _check_owner(key: str, account: Account) -> None:
    """Changing the model and not the key must not hand one provider's key to another."""
    for owner in PROVIDERS.values():
        if owner.key_prefixes and key.startswith(owner.key_prefixes):
            host = (account.base_url or "").partition("//")[2].partition("/")[0]
            reached = None if owner == account.provider else identify_host(host)[0]
            if reached and reached != owner:
                message = (
                    f"the key is {owner.name}'s and the model is {reached.name}'s, so nothing was "
                    f"sent. Use a key for {reached.name}."
                )
                raise Refused(401, "invalid_api_key", message)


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
