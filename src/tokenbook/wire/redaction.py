"""Removes credentials and encoded media from text that is about to be stored."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from tokenbook.providers.registry import PROVIDERS

REDACTED = "[redacted]"
# Anything shorter would match ordinary words.
_MIN_SECRET_LENGTH = 8
_MAX_SECRETS = 200
_SECRET_NAME = (
    r"(?:authorization|api[_-]?keys?|(?:access|secret|private)[_-]?key|secret|password|passwd"
    r"|credentials?|cookie|token)"
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$|^(extra_)?headers$", re.IGNORECASE)
# Not searched by name: a conversation is redacted by pattern, and a schema holds no values.
_NOT_SEARCHED = ("messages", "input", "contents", "properties")
# The quotes of JSON inside JSON have backslashes.
_JSON_VALUE = re.compile(r'"\s?:\s?\\*"(?=([^"\\]+))')
_SECRET_BEFORE_VALUE = re.compile(rf"{_SECRET_NAME}\\*$", re.IGNORECASE)
# A shorter prefix, such as Upstage's `up_`, would match identifiers in source code.
_PROVIDER_PREFIXES = {
    re.escape(prefix)
    for provider in PROVIDERS.values()
    for prefix in provider.auth.key_prefixes
    if len(prefix) >= 4 and not prefix.startswith("sk-")
}
_OTHER_PREFIXES = ("sk-", "tbk_", "xox[abp]-", "AKIA", "ASIA", "gh[opsu]_", "github_pat_")
# Each pattern starts with literal text, which is found many times faster than an alternation.
_KEYS = [
    re.compile(rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=\\n{start}))[\w*-]{{16,}}", re.ASCII)
    for start in (*_OTHER_PREFIXES, *sorted(_PROVIDER_PREFIXES))
]
_PARAMETER = r"[\w-]{0,30}(?i:key|token|secret|signature|sig|credential)="
# Each match keeps its first group.
_AFTER_A_MARKER = [
    re.compile(r"(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[A-Za-z0-9+/=\s\\]+"),
    re.compile(r"(://)[^\s/:@\"]{1,200}:[^\s/@\"]{1,200}(?=@)"),
    *(re.compile(rf"(\{separator}{_PARAMETER})[^\s&\"\\]+") for separator in "?&"),
]
_ENCODED = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{512,}=*")


def find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """Yield the values that a request names as credentials, so that copies can be redacted too."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _NOT_SEARCHED:
                yield from find_secrets(inner, is_secret or bool(_IS_SECRET_NAME.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from find_secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


class Redactor:
    """Redacts the given secrets, and anything else that looks like a credential."""

    def __init__(self, secrets: Iterable[str]) -> None:
        bare = {secret.rpartition(" ")[2] for secret in islice(secrets, _MAX_SECRETS)}
        self._known = [secret for secret in bare if len(secret) >= _MIN_SECRET_LENGTH]
        self._known.sort(key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        for key in _KEYS:
            text = key.sub(REDACTED, text)
        for pattern in _AFTER_A_MARKER:
            text = pattern.sub(rf"\1{REDACTED}", text)
        text = _without_named_values(text)
        # Most text has no word so long, so it can skip the slowest pattern.
        is_plain = all(" " in text[at : at + 256] for at in range(0, len(text) - 255, 256))
        return text if is_plain else _ENCODED.sub(_without_encoded, text)


def _without_named_values(text: str) -> str:
    kept, start = [], 0
    for match in _JSON_VALUE.finditer(text):
        if _SECRET_BEFORE_VALUE.search(text, max(match.start() - 24, 0), match.start()):
            kept.append(text[start : match.end()])
            start = match.end(1)
    return REDACTED.join([*kept, text[start:]])


def _without_encoded(match: re.Match[str]) -> str:
    # A long run of a few distinct letters is text, such as a gene or a model repeating itself.
    return "[encoded data]" if len(set(match[0][:2048])) > 30 else match[0]
