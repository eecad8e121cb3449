"""Whose a key is, and the header that takes it there. No message here quotes one."""

from collections.abc import Callable

from tokenbook.config.settings import Account
from tokenbook.providers.registry import PROVIDERS, identify_host
from tokenbook.translate.routing.refused import Refused
from tokenbook.wire.request import KEY_HEADERS

# Access tokens, which both providers take as a bearer and not as a key.
_TOKENS = ("ya29.", "sk-ant-oat")
_OWNERS = {prefix: p.name for p in PROVIDERS.values() for prefix in p.key_prefixes}
_OWNERS["ya29."] = "gemini"
_PREFIXES = tuple(_OWNERS)
# OpenAI's older keys begin with a bare `sk-`, as others' do, but hold its name in base64.
_OPENAI_MARK = "T3BlbkFJ"
KEYLESS = "ollama"


def bearer_key(get_header: Callable[[str], str | None]) -> str | None:
    given = next(filter(None, map(get_header, reversed(KEY_HEADERS))), "")
    return given.rpartition(" ")[2] or None


def owner_of(key: str) -> str | None:
    """The provider that issued a key, where its form tells."""
    if key.startswith(_PREFIXES):
        return next(_OWNERS[prefix] for prefix in _PREFIXES if key.startswith(prefix))
    return "openai" if _OPENAI_MARK in key else None


def key_headers(key: str | None, account: Account) -> list[tuple[str, str]]:
    """Changing the model and not the key must not hand one provider's key to another."""
    if not key:
        return []
    provider = account.provider
    if not (key.isascii() and key.isprintable()):  # An HTTP library's own error would quote it.
        raise bad_key(
            f"the key for {provider.name} has a character that no key has. Copy it again."
        )
    if (owner := owner_of(key)) and owner != provider.name:
        # A host that we do not know may be a gateway, which takes any provider's key.
        reached = identify_host((account.base_url or "").partition("//")[2].partition("/")[0])[0]
        if reached and reached.name == KEYLESS:
            return []
        if reached and reached.name != owner:
            raise bad_key(
                f"the key is {owner}'s and the request is for {reached.name}, so nothing was "
                f"sent. Use a key for {reached.name}."
            )
    name = None if key.startswith(_TOKENS) else provider.key_header
    return [(name, key) if name else ("authorization", f"Bearer {key}")]


def bad_key(message: str) -> Refused:
    return Refused(401, "invalid_api_key", message)
