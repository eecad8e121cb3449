"""Tells which prompts begin alike, without keeping any of them.

`Call.prefixes` is the prompt's size in bytes, then one mark for each of the `PREFIX_LENGTHS`
that the prompt
reaches. A mark stands for all the bytes before its edge.
"""

from bisect import bisect_right
from hashlib import blake2s
from itertools import pairwise

from xxhash import xxh3_64_digest

SECRET_BYTES = 32
_WIDTH = 4
# From about the 1,024 tokens below which providers seldom cache, to 16 MB. With three to each
# doubling, a guess between two edges is within 12% of the truth.
PREFIX_LENGTHS = tuple(round(3328 * 2 ** (step / 3)) for step in range(38))
MIN_PROMPT_BYTES = PREFIX_LENGTHS[0]
_STRETCHES = tuple(slice(*ends) for ends in pairwise((0, *PREFIX_LENGTHS)))
# Past this a prompt is mostly inline media, whose bytes say nothing of its tokens.
_MOST_BYTES_PER_TOKEN = 12
# Below this the provider has added input of its own, such as search results or a linked file.
_FEWEST_BYTES_PER_TOKEN = 2
_USUAL_BYTES_PER_TOKEN = 4


class PrefixHasher:
    def __init__(self, secret: bytes) -> None:
        self._keyed = blake2s(key=secret, digest_size=_WIDTH)
        self._keyed.update(b"prefixes")  # Works off the key's block once, not for every mark.

    def hash_prompt(self, prompt: bytes) -> bytes | None:
        """The field for a prompt; None if it is too short to be cached."""
        size = len(prompt)
        if size < MIN_PROMPT_BYTES:
            return None
        # The fast hash only shortens the text. All that is stored comes from the keyed one.
        chain, view = self._keyed.copy(), memoryview(prompt)
        field = min(size, 2**32 - 1).to_bytes(_WIDTH)
        for stretch in _STRETCHES[: bisect_right(PREFIX_LENGTHS, size)]:
            chain.update(xxh3_64_digest(view[stretch]))
            field += chain.digest()
        return field


def prompt_size(field: bytes) -> int:
    return int.from_bytes(field[:_WIDTH])


def prefix_hashes(field: bytes) -> list[bytes]:
    """Shortest prefix first. Two prompts with an equal mark at `i` share `EDGES[i]` bytes."""
    return [field[at : at + _WIDTH] for at in range(_WIDTH, len(field), _WIDTH)][
        : len(PREFIX_LENGTHS)
    ]


def shared_tokens(field: bytes, shared_marks: int, input_tokens: int) -> int:
    """About how many of a call's input tokens lie in the prefix that its first marks stand for."""
    size = prompt_size(field)
    if not shared_marks or not MIN_PROMPT_BYTES <= size <= input_tokens * _MOST_BYTES_PER_TOKEN:
        return 0
    if size < input_tokens * _FEWEST_BYTES_PER_TOKEN:
        input_tokens = size // _USUAL_BYTES_PER_TOKEN
    least = min(PREFIX_LENGTHS[shared_marks - 1], size)
    most = min((*PREFIX_LENGTHS[shared_marks : shared_marks + 1], size))
    # The harmonic mean is as far, in proportion, from either end.
    return input_tokens * 2 * least * most // ((least + most) * size)
