"""Hashes the prefixes of prompts, to find prompts that begin alike without storing any of them.

`Call.prefixes` holds the prompt's size in bytes, and then one hash for each of `PREFIX_LENGTHS`
that the prompt reaches. Each hash covers all the bytes up to that length.
"""

from bisect import bisect_right
from hashlib import blake2s
from itertools import pairwise

from msgspec import Raw
from xxhash import xxh3_64_digest

SECRET_BYTES = 32
_WIDTH = 4
# From about the 1,024 tokens below which providers seldom cache, to 16 MB. With three to each
# doubling, an estimate between two lengths is within 12% of the true one.
PREFIX_LENGTHS = tuple(round(3328 * 2 ** (step / 3)) for step in range(38))
MIN_PROMPT_BYTES = PREFIX_LENGTHS[0]
_SEGMENT_LENGTHS = tuple(end - start for start, end in pairwise((0, *PREFIX_LENGTHS)))
# Past this a prompt is mostly inline media, whose bytes say nothing of its tokens.
_MAX_BYTES_PER_TOKEN = 12
# Below this the provider has added input of its own, such as search results or a linked file.
_MIN_BYTES_PER_TOKEN = 2
_USUAL_BYTES_PER_TOKEN = 4


class PrefixHasher:
    """Hashes prefixes with a secret key, so that a stored hash cannot confirm a guessed prompt."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = blake2s(key=secret, digest_size=_WIDTH)
        self._keyed.update(b"prefixes")  # Processes the key's block once, not for every prompt.

    def hash_prompt(self, *parts: bytes | Raw) -> bytes | None:
        """Return the value of `Call.prefixes`, or None if the prompt is too short to be cached.

        The prompt is the parts in order. They are not joined, since a copy costs more than a hash.
        """
        size = sum(map(len, parts))
        if size < MIN_PROMPT_BYTES:
            return None
        # The fast hash only shortens the text. Everything stored comes from the keyed one.
        chain, views = self._keyed.copy(), iter([memoryview(part) for part in parts])
        view, field = next(views), min(size, 2**32 - 1).to_bytes(_WIDTH)
        for length in _SEGMENT_LENGTHS[: bisect_right(PREFIX_LENGTHS, size)]:
            segment: bytes | memoryview = view[:length]
            view = view[length:]
            while missing := length - len(segment):
                view = next(views)
                segment, view = b"".join((segment, view[:missing])), view[missing:]
            chain.update(xxh3_64_digest(segment))
            field += chain.digest()
        return field


def prompt_size(field: bytes) -> int:
    return int.from_bytes(field[:_WIDTH])


def prefix_hashes(field: bytes) -> list[bytes]:
    """Shortest first. Two prompts with equal hashes at `i` share `PREFIX_LENGTHS[i]` bytes."""
    offsets = range(_WIDTH, len(field), _WIDTH)[: len(PREFIX_LENGTHS)]
    return [field[at : at + _WIDTH] for at in offsets]


def shared_tokens(field: bytes, shared_hashes: int, input_tokens: int) -> int:
    """Estimate how many of a call's input tokens are in the prefix that its first hashes cover."""
    size = prompt_size(field)
    if not shared_hashes or not MIN_PROMPT_BYTES <= size <= input_tokens * _MAX_BYTES_PER_TOKEN:
        return 0
    if size < input_tokens * _MIN_BYTES_PER_TOKEN:
        input_tokens = size // _USUAL_BYTES_PER_TOKEN
    low = min(PREFIX_LENGTHS[shared_hashes - 1], size)
    high = min((*PREFIX_LENGTHS[shared_hashes : shared_hashes + 1], size))
    # The harmonic mean has the same relative error at both ends of the range.
    return input_tokens * 2 * low * high // ((low + high) * size)
