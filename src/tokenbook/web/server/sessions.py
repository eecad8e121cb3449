"""Who has signed in, and who keeps guessing. Both are forgotten when the process ends."""

import math
import secrets
from time import monotonic
from typing import TypeVar

from tokenbook.model.errors import Rejection

SESSION_SECONDS = 24 * 3600
GUESSES, GUESS_SECONDS = 10, 60
MOST_REMEMBERED = 10_000

V = TypeVar("V")


def _remember(table: dict[str, V], name: str, value: V) -> None:
    table.pop(name, None)
    table[name] = value
    if len(table) > MOST_REMEMBERED:
        del table[next(iter(table))]


class Sessions:
    def __init__(self) -> None:
        self._by_token: dict[str, tuple[str, float]] = {}

    def begin(self, key_hash: str) -> str:
        token = secrets.token_urlsafe(32)
        _remember(self._by_token, token, (key_hash, monotonic() + SESSION_SECONDS))
        return token

    def key_hash(self, token: str) -> str | None:
        key_hash, ends = self._by_token.get(token, (None, 0))
        return key_hash if key_hash and monotonic() < ends else None

    def end(self, token: str) -> None:
        self._by_token.pop(token, None)


class Guesses:
    def __init__(self) -> None:
        self._wrong_at: dict[str, list[float]] = {}

    def check(self, address: str) -> None:
        """Comes before the key is looked at, or the answer would still tell a right guess."""
        times = self._wrong_at.get(address, [])
        if (
            len(times) == GUESSES
            and (wait := math.ceil(times[0] + GUESS_SECONDS - monotonic())) > 0
        ):
            message = f"too many wrong keys. Try again in {wait} seconds."
            raise Rejection(429, "too_many_guesses", message, wait)

    def note_wrong(self, address: str) -> None:
        times = [*self._wrong_at.get(address, []), monotonic()]
        _remember(self._wrong_at, address, times[-GUESSES:])
