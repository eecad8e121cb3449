"""Finds the most tokens that a prompt can have, in one pass over the body and with no tokenizer."""

import hashlib
import re
import string

import msgspec

from tokenbook.providers.images import ImageRule
from tokenbook.wire.body import Outline, sample_bytes
from tokenbook.wire.features import feature_of, find_feature
from tokenbook.wire.media import Media, read_media
from tokenbook.wire.token_count import sample_pieces

_MIN_FILE_BYTES = 64
_LETTERS = (string.ascii_letters + " ").encode()
_NOT_ASCII = bytes(range(128, 256))
# Gemini's counts, which are the highest. A page has its text and an image of itself.
_AUDIO_TOKENS_PER_SECOND, _VIDEO_TOKENS_PER_SECOND, _PAGE_TEXT_TOKENS = 32, 320, 3000
_PAGE_PIXELS = (1275, 1650)
# An image of unknown size must fit the budget as the most expensive of these.
_USUAL_PIXELS = ((2048, 768), (2048, 2048))
# A plain `url` names a file only inside one of these. Agents' tool calls are full of other links.
_IN_FILE_PART = re.compile(rb'"(?:\w+_url|source|file)"\s*:\s*\{[^{}]*$')
# What the object around a file, or the key or the type before that, says of it.
_IS_IMAGE = re.compile(rb'"(?:(?:input_)?image(?:_url|s)?"|image/)')
_DETAIL = re.compile(rb'"detail"\s*:\s*"(\w+)"')
_NEXT_STRING = re.compile(rb'"\s*,\s*"')
_NEARBY_BYTES = 160
# Unlike other links, these always lead to the same content.
_UPLOADED_FILE = re.compile(rb"https://generativelanguage\.googleapis\.com/\w+/files/")


class PromptBound(msgspec.Struct, gc=False):
    """A generous count of the tokens in a prompt."""

    text_tokens: int = 0
    # The files whose size the request shows, and what others may cost beyond a usual size.
    file_tokens: int = 0
    guessed_tokens: int = 0
    # What identifies each input whose size the request does not show, with the most tokens that it
    # can have. None means that only the context window limits it.
    stored: list[tuple[bytes, int | None]] = []
    # Whether one of those is a link, whose content may change.
    has_links: bool = False
    # How often each feature was found.
    features: dict[str, int] = {}

    @property
    def tokens(self) -> int:
        return self.text_tokens + self.file_tokens


def prompt_bound(whole: bytes, images: ImageRule, outline: Outline | None = None) -> PromptBound:
    """With an outline of the body, only that is searched."""
    bound, outline = PromptBound(), outline or Outline(whole)
    body = outline.json
    features, texts, text_from = bound.features, [], 0
    match = find_feature(body)
    while match:
        feature, at = feature_of(match), match.end()
        features[feature] = features.get(feature, 0) + 1
        if feature == "item":
            bound.stored.append((_own_object(body, at, at), None))
        is_file, is_list = feature == "file", match[0].startswith(b'"images')
        while is_file:
            end = max(body.find(b'"', at), at)
            if _add_file(bound, body, match, at, end, images):
                texts.append(body[text_from:at])
                text_from = at = end
            following = _NEXT_STRING.match(body, end) if is_list else None
            is_file, at = bool(following), following.end() if following else at
        match = find_feature(body, at)
    text = b"".join((*texts, body[text_from:], *outline.plain)) if texts else whole
    bound.text_tokens = _text_tokens(text)
    return bound


def _own_object(body: bytes, start: int, end: int) -> bytes:
    """The nearby fields of the object that holds this span, without the span."""
    before = body[max(start - _NEARBY_BYTES, 0) : start].rpartition(b"{")[2]
    return before + body[end : end + _NEARBY_BYTES].partition(b"}")[0]


def _add_file(
    bound: PromptBound, body: bytes, key: re.Match[bytes], at: int, end: int, images: ImageRule
) -> bool:
    """Add the file in this string to `bound`. Return False if the string turns out to be text."""
    start, before = body[at : min(end, at + 200)], body[max(at - _NEARBY_BYTES, 0) : at]
    is_link = b"://" in start or b":\\/\\/" in start
    if is_link and key[0].startswith(b'"url') and not _IN_FILE_PART.search(before):
        return False
    if is_link or key[0].startswith(b'"file_id'):
        media, identity = Media("other"), body[at:end]
    elif start.startswith(b"data:") or (end - at >= _MIN_FILE_BYTES and b" " not in start):
        encoded = memoryview(body)[at + start.find(b",") + 1 : end]
        # Hashing all of a large file would take too long.
        media, identity = read_media(encoded), sample_bytes(encoded) + b"%d" % len(encoded)
    else:
        return False
    own = _own_object(body, at, end)
    label = start[:30].replace(b"data:", b'"') + before.rpartition(b"}")[2] + key[0] + own
    if media.kind == "image" or (media.kind in ("other", "text") and _IS_IMAGE.search(label)):
        detail = found[1].decode() if (found := _DETAIL.search(own)) else ""
        most = images.tokens(media.pixels, detail)
        usual = most if media.pixels else max(images.tokens(s, detail) for s in _USUAL_PIXELS)
        bound.file_tokens += usual
        bound.guessed_tokens += most - usual
        return True
    if media.kind not in ("pdf", "text"):
        bound.features.setdefault("audio", 1)
    if media.extent is None:
        bound.stored.append((identity, None))
        bound.has_links |= is_link and not _UPLOADED_FILE.match(start)
    elif media.kind == "video":
        bound.file_tokens += media.extent * _VIDEO_TOKENS_PER_SECOND
    else:
        # These are usually far below their bound, so an earlier call's count is better.
        page = _PAGE_TEXT_TOKENS + images.tokens(_PAGE_PIXELS)
        each = {"pdf": page, "audio": _AUDIO_TOKENS_PER_SECOND}.get(media.kind, 1)
        bound.stored.append((identity, media.extent * each))
    return True


def fingerprint(identities: list[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(identities), digest_size=10).hexdigest()


def _text_tokens(text: bytes) -> int:
    """Count a token per three letters or spaces, per two non-ASCII bytes, and per other byte."""
    # Python's `json` writes non-ASCII text as escapes. Any that the sample misses only count more.
    if b"\\u" in sample_pieces(text) and text.isascii():
        text = text.decode("raw_unicode_escape", "replace").encode(errors="surrogatepass")
    # Every byte is counted, since a sample of a table could fall on one column.
    others = text.translate(None, _LETTERS)
    symbols = len(others if others.isascii() else others.translate(None, _NOT_ASCII))
    sixths = 2 * (len(text) - len(others)) + 3 * (len(others) - symbols) + 6 * symbols
    return -(-sixths // 6)
