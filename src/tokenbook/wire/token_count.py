"""Estimates the tokens in a text without a tokenizer, in a few passes that all run in C.

Tokenizers first split text into words, groups of digits and runs of punctuation, and most of those
pieces are one token. So the estimate counts pieces, and adds to them where a piece is long.
"""

import json
import string
from contextlib import suppress


def _classes() -> bytes:
    """Map each byte of UTF-8 to a letter that names its class."""
    table = bytearray(b"." * 256)
    for members, name in (
        (string.ascii_lowercase.encode(), b"a"),
        (string.ascii_uppercase.encode(), b"A"),
        (string.digits.encode(), b"0"),
        (b" \t", b" "),
        (b"\r\n", b"n"),
        (range(0x80, 0xC0), b"c"),  # The later bytes of a character.
        (range(0xC0, 0xE3), b"2"),  # Accented letters, other alphabets and symbols.
        (range(0xE3, 0xF0), b"3"),  # Chinese, Japanese and Korean.
        (range(0xF0, 0x100), b"4"),  # Emoji.
    ):
        for byte in members:
            table[byte] = name[0]
    return bytes(table)


# Each class has a number, of four bits. 0 stands for what comes before the text.
_NUMBERS = bytes.maketrans(b"aA0 nc234.", bytes(range(1, 11)))
_CLASSES = _classes().translate(_NUMBERS)
# A long text is judged by this many pieces of it.
_SAMPLES, _SAMPLE_BYTES = 64, 256
# The hundredths of a token that each sequence of classes adds.
_WEIGHTS = (
    (b" a", 100), (b" A", 100), (b"na", 100), (b"nA", 100), (b"0a", 100), (b"0A", 100),
    (b".a", 80), (b".A", 100), (b"aA", 100), (b"a" * 8, 30), (b"a" * 16, 300), (b"AAA", 30),
    (b" 0", 180), (b"n0", 100), (b".0", 100), (b"a0", 100), (b"A0", 100), (b"000", 100),
    (b" .", 100), (b"n.", 100), (b"a.", 60), (b"A.", 90), (b"0.", 100), (b"c.", 100), (b"...", 70),
    (b"an", 100), (b"0n", 100), (b"n ", 100), (b"2", 35), (b"3", 75), (b"4", 150),
)  # fmt: skip
_BY_NUMBERS = {classes.translate(_NUMBERS): weight for classes, weight in _WEIGHTS}
_RUN_WEIGHTS = [(run, weight) for run, weight in _BY_NUMBERS.items() if len(run) > 2]
_PAIR_WEIGHTS = bytes(
    _BY_NUMBERS.get(pair, 0) + _BY_NUMBERS.get(pair[1:], 0)
    for pair in (bytes(divmod(both, 16)) for both in range(256))
)
_WEIGHTLESS_PAIRS = bytes(both for both in range(256) if not _PAIR_WEIGHTS[both])


def sample_pieces(text: bytes) -> bytes:
    """Return a short text whole, and evenly spread pieces of a long one."""
    if len(text) <= 2 * _SAMPLES * _SAMPLE_BYTES:
        return text
    starts = range(0, len(text), len(text) // _SAMPLES)
    return b"".join([text[start : start + _SAMPLE_BYTES] for start in starts])


def estimate_tokens(text: bytes) -> int:
    """Return the likely number of tokens in UTF-8 text."""
    sample = sample_pieces(text)
    return -(-token_hundredths(b" " + sample) * len(text) // (100 * len(sample))) if text else 0


def token_hundredths(text: bytes) -> int:
    """Like `estimate_tokens`, in hundredths. The first byte is only context for the second."""
    classes = text.translate(_CLASSES)
    # Put each byte's class beside the one before it, so that one pass weighs every pair.
    number = int.from_bytes(classes)
    pairs = (number | number >> 4).to_bytes(len(text))
    hundredths = sum(pairs.translate(_PAIR_WEIGHTS, _WEIGHTLESS_PAIRS))
    for run, weight in _RUN_WEIGHTS:
        hundredths += weight * classes.count(run)
    return hundredths


def unescaped(text: bytes) -> bytes:
    """Convert the inside of a JSON string to UTF-8."""
    if b"\\" in text:
        with suppress(ValueError):
            decoded: str = json.loads(b'"%b"' % text, strict=False)
            return decoded.encode(errors="replace")
    return text
