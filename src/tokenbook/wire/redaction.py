"""Takes credentials and encoded media out of text that is about to be stored."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

REDACTED = "[redacted]"
# Anything shorter would match ordinary words.
_SHORTEST_SECRET = 8
_MOST_SECRETS = 200
_SECRET_NAME = (
    r"(?:authorization|api[_-]?keys?|(?:access|secret|private)[_-]?key|secret|password|passwd"
    r"|credentials?|cookie|token)"
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$|^(extra_)?headers$", re.IGNORECASE)
# A conversation is cleared by pattern, and in a schema a name leads only to a description.
_HOLD_NO_SETTING = ("messages", "input", "contents", "properties")
# The quotes of JSON inside JSON have backslashes.
_JSON_VALUE = re.compile(r'"\s?:\s?\\*"(?=([^"\\]+))')
_SECRET_BEFORE_VALUE = re.compile(rf"{_SECRET_NAME}\\*$", re.IGNORECASE)
# Each begins with plain text, which is found many times faster than a choice of texts.
_KEYS = [
    re.compile(rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=\\n{start}))[\w*-]{{16,}}", re.ASCII)
    for start in (
        "sk-", "xai-", "xox[abp]-", "AIza", "AKIA", "ASIA", r"ya29\.", "gsk_", "gh[opsu]_", "tbk_",
        "github_pat_",
    )
]  # fmt: skip
_PARAMETER = r"[\w-]{0,30}(?i:key|token|secret|signature|sig|credential)="
# Each match keeps its first group.
_AFTER_A_SIGN = [
    re.compile(r"(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)[A-Za-z0-9+/=\s\\]+"),
    re.compile(r"(://)[^\s/:@\"]{1,200}:[^\s/@\"]{1,200}(?=@)"),
    *(re.compile(rf"(\{sign}{_PARAMETER})[^\s&\"\\]+") for sign in "?&"),
]
_ENCODED = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{512,}=*")


def find_secrets(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The values that a request's JSON names as credentials, so that an echo of one is known."""
    if isinstance(value, dict):
        for name, inner in value.items():
            if name not in _HOLD_NO_SETTING:
                yield from find_secrets(inner, is_secret or bool(_IS_SECRET_NAME.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from find_secrets(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        bare = {secret.rpartition(" ")[2] for secret in islice(secrets, _MOST_SECRETS)}
        self._known = sorted((s for s in bare if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)

    def redact(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        for key in _KEYS:
            text = key.sub(REDACTED, text)
        for pattern in _AFTER_A_SIGN:
            text = pattern.sub(rf"\1{REDACTED}", text)
        text = _without_named_values(text)
        # Most text has no word so long, and is spared the slowest pattern.
        is_plain = all(" " in text[at : at + 256] for at in range(0, len(text) - 255, 256))
        return text if is_plain else _ENCODED.sub(_without_encoded, text)


def _without_named_values(text: str) -> str:
    kept, start = [], 0
    for found in _JSON_VALUE.finditer(text):
        if _SECRET_BEFORE_VALUE.search(text, max(found.start() - 24, 0), found.start()):
            kept.append(text[start : found.end()])
            start = found.end(1)
    return REDACTED.join([*kept, text[start:]])


def _without_encoded(found: re.Match[str]) -> str:
    # A long run of a few letters is text, such as a gene or a model that repeats itself.
    return "[encoded data]" if len(set(found[0][:2048])) > 30 else found[0]
