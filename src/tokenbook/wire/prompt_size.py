"""How many tokens a request's prompt is likely to be at most, without a tokenizer."""

import re
import string

import msgspec

from tokenbook.config.sections import HoldSettings

IMAGE_TOKENS = 5000
_SAMPLE_BYTES = 2048
_SHORTEST_FILE = 64
_FILE_BYTES_A_TOKEN = 100
# The providers' own instructions: those that some always add, and those that come with tools.
_PREAMBLE_TOKENS, _TOOL_PREAMBLE_TOKENS = 250, 1000
_LETTERS = (string.ascii_letters + " ").encode()
_NOT_ASCII = bytes(range(128, 256))
_IMAGE_STARTS = (b"data:image", b"iVBOR", b"/9j/", b"_9j_", b"R0lGO")

# A quote inside a text is escaped, so only the request's own structure can match.
_SIGNS = re.compile(
    rb""""(?<!\\")(?:
        (?P<file>(?:(?:image_|file_|document_)?url|(?:file_?)?[dD]ata|bytes|file_id|(?:file_?)?[uU]ri)
            "\s*:\s*")
        | (?P<state>(?:previous_(?:response|interaction)_id|conversation|cached_?[cC]ontent
            |encrypted_content)"\s*:\s*["{])
        | (?P<cache>cache(?:_control|Point)")
        | (?P<long_cache>ttl"\s*:\s*"1h")
        | (?P<audio>(?:input_)?audio["/])
        | (?P<search>(?:web_search|google_?[sS]earch)\w*")
        | (?P<server_tool>(?:file_?[sS]earch|web_fetch|url_?[cC]ontext|mcp|advisor|image_generation
            |code_?(?:interpreter|[eE]xecution)|tool_search|computer)\w*")
        | (?P<tools>tool(?:s|Config)"\s*:\s*[\[{]\s*[{"])
    )""",
    re.VERBOSE,
)
# A plain `url` is a file's only inside one of these. Agents' tool calls are full of other links.
_IN_FILE_PART = re.compile(rb'"(?:\w+_url|source|file)"\s*:\s*\{[^{}]*$')
_IN_IMAGE_PART = re.compile(rb'"image(?:_url)?"[^{}]*\{[^{}]*$|"image_url"\s*:\s*"$')
_LOOK_BACK_BYTES = 120


class PromptSize(msgspec.Struct, gc=False):
    # What the request itself carries.
    tokens: int
    # What it only refers to, or has the provider fetch.
    unseen_tokens: int
    # The names of the groups of _SIGNS that were found.
    signs: set[str | None]


def prompt_size(body: bytes, guesses: HoldSettings) -> PromptSize:
    size = PromptSize(0, _PREAMBLE_TOKENS if body else guesses.unseen_input_tokens, set())
    text_from = 0
    texts = []
    found = _SIGNS.search(body)
    while found:
        size.signs.add(found.lastgroup)
        at = found.end()
        if found.lastgroup == "file":
            end = max(body.find(b'"', at), at)
            before = body[max(at - _LOOK_BACK_BYTES, 0) : at]
            start = body[at : min(end, at + 200)]
            is_link = found[0].startswith(b'"url') and b"://" in start
            is_text = is_link and not _IN_FILE_PART.search(before)
            if not is_text and _count_file(size, before, start, end - at, guesses):
                texts.append(body[text_from:at])
                text_from = at = end
        found = _SIGNS.search(body, at)
    size.tokens += _text_tokens(b"".join((*texts, body[text_from:])) if texts else body)
    size.tokens += _TOOL_PREAMBLE_TOKENS * ("tools" in size.signs)
    fetches = not size.signs.isdisjoint(("search", "server_tool"))
    size.unseen_tokens += guesses.unseen_input_tokens * (fetches + ("state" in size.signs))
    return size


def _count_file(
    size: PromptSize, before: bytes, start: bytes, length: int, guesses: HoldSettings
) -> bool:
    """False if the value turns out to be text."""
    is_reference = b"://" in start or b'"file_id"' in before[-16:]
    if not is_reference and (length < _SHORTEST_FILE or b" " in start):
        return False
    if start.startswith(_IMAGE_STARTS) or _IN_IMAGE_PART.search(before):
        size.tokens += IMAGE_TOKENS
    else:
        size.unseen_tokens += guesses.unseen_input_tokens + length // _FILE_BYTES_A_TOKEN
    return True


def _text_tokens(text: bytes) -> int:
    """A token for three letters or spaces, for two bytes of other scripts, and for other signs."""
    sample = _sample_of(text)
    # Python's own JSON spells other scripts as escapes. A few are not worth a pass over the text.
    if sample.count(b"\\") * 20 > len(sample) and text.isascii():
        text = text.decode("raw_unicode_escape", "replace").encode(errors="surrogatepass")
        sample = _sample_of(text)
    others = sample.translate(None, _LETTERS)
    signs = len(others.translate(None, _NOT_ASCII))
    sixths = 2 * (len(sample) - len(others)) + 3 * (len(others) - signs) + 6 * signs
    return -(-sixths * len(text) // (6 * len(sample))) if text else 0


def _sample_of(text: bytes) -> bytes:
    return text[:: len(text) // _SAMPLE_BYTES | 1]
