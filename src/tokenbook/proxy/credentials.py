"""A request that came with a key of ours: checked, and given the provider's key in its place."""

import os

from multidict import CIMultiDict

from tokenbook.config.settings import Account
from tokenbook.keys.authorizer import RequestAuthorizer
from tokenbook.keys.paths import WEBSOCKET
from tokenbook.keys.store import Keyring
from tokenbook.model.errors import Rejection
from tokenbook.providers.registry import PROVIDERS
from tokenbook.proxy.auth import SUBPROTOCOLS, Caller
from tokenbook.translate.routing import KEYLESS, key_headers
from tokenbook.wire.request import KEY_HEADERS, decompressed

# A larger body is checked in a thread, so that streams go on meanwhile.
INLINE_BYTES = 2**18
# Any other header might choose an organisation, a method or a path, so it is dropped.
_KEPT = (
    "accept", "content-type", "content-encoding", "user-agent", "anthropic-version",
    "anthropic-beta", "openai-beta", "openai-safety-identifier", "x-stainless-", "x-app",
    "x-goog-api-client", "x-goog-upload-", "x-server-timeout", "x-vertex-ai-llm-", "sec-websocket-",
    "x-amzn-bedrock-", "x-client-request-id", "idempotency-key", "traceparent", "tracestate",
    "http-referer", "x-title", "range", "last-event-id",
)  # fmt: skip
_PROJECT_HEADERS = ("openai-project", "anthropic-workspace-id", "x-goog-user-project")
_PROJECT_SUBPROTOCOLS = ("openai-organization.", "openai-project.", "openai-insecure-api-key.")


class AuthorizedRequest:
    """Raises Denied for what the key does not allow."""

    def __init__(
        self, keyring: Keyring, caller: Caller, account: Account, method: str, path_and_query: str
    ) -> None:
        self._keyring = keyring
        self.key, self._caller, self._account = caller.key, caller, account
        self.tags, self._path = caller.tags, path_and_query
        # A host of the user's own may ask for no key, and so take any as good enough.
        name = account.provider.name
        self._may_be_keyless = name == KEYLESS or name not in PROVIDERS
        self._is_confined = self._may_be_keyless or not caller.has_own_key
        self._permit = RequestAuthorizer(caller.key, account, self._is_confined)
        self._permit.check_url(method, path_and_query)
        self.lent_key = None if caller.has_own_key else self._provider_key()
        self._is_socket = method == WEBSOCKET

    def headers(self, callers: CIMultiDict[str]) -> CIMultiDict[str]:
        if not self._is_confined:
            return callers
        projects = self._account.settings.projects
        kept = (*_KEPT, *KEY_HEADERS) if self._caller.has_own_key else _KEPT
        headers = CIMultiDict(
            (name, value)
            for name, value in callers.items()
            if name.lower().startswith(kept)
            or (name.lower() in _PROJECT_HEADERS and value in projects)
        )
        if self._is_socket and SUBPROTOCOLS in headers and not self._caller.has_own_key:
            offered = map(str.strip, headers[SUBPROTOCOLS].split(","))
            chosen = (name for name in offered if not name.startswith(_PROJECT_SUBPROTOCOLS))
            headers[SUBPROTOCOLS] = ", ".join(chosen)
        if self.lent_key:
            headers.add(*self._key_header(self.lent_key))
        return headers

    def is_slow_to_check(self, headers: CIMultiDict[str], body: bytes) -> bool:
        is_long = "content-encoding" in headers or len(body) > INLINE_BYTES
        return is_long and self._permit.reads_body

    def checked(self, headers: CIMultiDict[str], body: bytes) -> bytes:
        """The body to send. It and `headers` are made to say only what was checked."""
        if not self._permit.reads_body:
            return body
        encoding = ",".join(headers.popall("content-encoding", ()))
        form_type = headers.get("content-type", "")
        is_form = form_type.lower().startswith("multipart/")
        if body:
            headers["Content-Type"] = form_type if is_form else "application/json"
        content = decompressed(body, encoding) if encoding else body
        if body and not content:
            raise Rejection(400, "unreadable_request", "the request cannot be decompressed.")
        self._permit.check_body(content, form_type if is_form else None)
        return content

    def check_message(self, message: bytes) -> None:
        """A socket can outlast its key."""
        self._keyring.authenticate_hash(self.key.hash, "calls")
        self._permit.check_message(message)

    def _provider_key(self) -> str | None:
        name, variable = self._account.path_name, self._account.settings.key_env
        if variable is None:
            if self._may_be_keyless:
                return None
            raise Rejection(
                403,
                "no_provider_key",
                f"the server has no key for {name}. Set key_env under [providers.{name}], or send "
                "your own as the API key and ours in x-tokenbook-key.",
            )
        if key := os.environ.get(variable, "").strip():
            return key
        message = f"{variable}, the key for {name}, is not set where the server runs."
        raise Rejection(503, "no_provider_key", message)

    def _key_header(self, key: str) -> tuple[str, str]:
        # Empty only for another provider's key at Ollama, which takes none.
        (usual,) = key_headers(key, self._account) or [("authorization", "Bearer none")]
        provider, slot = self._account.provider.name, self._caller.slot
        if provider == "gemini" and "/openai/" in self._path:
            slot = "authorization"
        elif provider == "vertex" and not key.startswith("ya29."):
            slot = "x-goog-api-key"
        elif provider == "azure":
            slot = "x-api-key" if "/anthropic/" in self._path else "api-key"
        elif provider in PROVIDERS or slot is None:
            return usual
        return slot, f"Bearer {key}" if slot == "authorization" else key
