"""Takes credentials and encoded media out of text that is about to be stored."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

REDACTED = "[redacted]"
# Anything shorter would match ordinary words.
_SHORTEST_SECRET = 8
_SECRET_NAME = (
    r"(?:authorization|api[_-]?keys?|(?:access|secret|private)[_-]?key|secret|password|passwd"
    r"|credentials?|cookie|token)"
)
_IS_SECRET_NAME = re.compile(rf"{_SECRET_NAME}$|^(extra_)?headers$", re.IGNORECASE)
# Each match keeps its first group. The quotes of JSON inside JSON have backslashes.
_SECRETS = (
    re.compile(rf'({_SECRET_NAME}\\*"\s?:\s?\\*")[^"\\]+', re.IGNORECASE),
    re.compile(r"(Bearer )[\w.~+/=-]{16,}"),
    re.compile(r"(://)[^\s/:@\"]{1,200}:[^\s/@\"]{1,200}(?=@)"),
    re.compile(
        r"([?&][\w-]{0,30}(?:key|token|secret|signature|sig|credential)=)[^\s&\"\\]+", re.IGNORECASE
    ),
    re.compile(
        r"((?<![A-Za-z0-9])|\\n)(?:(?:sk|xai|xox[abp])-|AIza|A[KS]IA|ya29\.|gsk_|gh[opsu]_|tbk_)"
        r"[\w*-]{16,}",
        re.ASCII,
    ),
)
_ENCODED = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{512,}=*")


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The values that a request's JSON names as credentials, so that an echo of one is known."""
    if isinstance(value, dict):
        for name, inner in value.items():
            # In a schema such a name leads to a description, not to a value.
            if name != "properties":
                yield from secrets_in(inner, is_secret or bool(_IS_SECRET_NAME.search(name)))
    elif isinstance(value, list):
        for inner in value:
            yield from secrets_in(inner, is_secret)
    elif is_secret and isinstance(value, str):
        yield value


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        bare = {secret.rpartition(" ")[2] for secret in secrets}
        self._known = sorted((s for s in bare if len(s) >= _SHORTEST_SECRET), key=len, reverse=True)

    def cleared(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, REDACTED)
        for pattern in _SECRETS:
            text = pattern.sub(rf"\1{REDACTED}", text)
        return _ENCODED.sub(_without_encoded, text)


def _without_encoded(found: re.Match[str]) -> str:
    # A long run of a few letters is text, such as a gene or a model that repeats itself.
    return "[encoded data]" if len(set(found[0][:2048])) > 30 else found[0]
