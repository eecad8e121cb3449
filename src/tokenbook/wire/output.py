"""Measures the output that a response has shown, for a call whose usage has not arrived.

Events are only collected as they pass, and are measured in bulk when they fill a buffer or when
someone asks. So an ordinary stream, which is short and ends with its usage, is never measured.
"""

import re
from functools import cached_property
from itertools import compress

import msgspec

from tokenbook.wire.token_count import token_hundredths, unescaped

_BUFFER_BYTES = 96 * 1024
# Speech is 24 kHz, 16-bit PCM, or 64,000 characters of base64 a second, and 20 tokens a second.
_AUDIO_CHARACTERS_PER_TOKEN = 3200
# A hosted tool's result may be encrypted, and may be a whole file, so only its length is used.
_FETCHED_CHARACTERS_PER_TOKEN, _MAX_FETCHED_CHARACTERS = 4, 100_000
_TEXT = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_NEVER = "(?!)"


def _nested(depth: int) -> str:
    """Return a pattern for a JSON object or array that is nested at most this deeply."""
    inner = f"|{_nested(depth - 1)}" if depth > 1 else ""
    return rf'[\[{{](?:[^"\[\]{{}}]++|"{_TEXT}"{inner})*+[\]}}]'


def keys(names: str) -> str:
    """Return a pattern for any of these JSON keys, from after its opening quote to its value."""
    return rf'(?:{"|".join(names.split())})"\s*:\s*'


class OutputFields(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """Where a format has its output. Each is a pattern for what lies between a quote and a value.

    A quote inside a string is escaped, so only the response's own structure can match. The defaults
    fit every API's whole responses and most streams, because their keys do not conflict. Every
    pattern begins with a lower-case letter.
    """

    # These are followed by a string.
    answer: str = keys(
        "content text arguments partial_json refusal transcript input code "
        "completion generation outputText response"
    )
    reasoning: str = keys("reasoning_content reasoning thinking")
    tool_name: str = keys("name")
    audio: str = _NEVER
    # These are followed by an object or an array: a tool's arguments, the result of a hosted
    # tool, and what is neither.
    fetched: str = _NEVER
    arguments: str = keys("args input arguments")
    skipped: str = keys(
        "reasoning_details logprobs annotations citations? search_results executed_tools tools "
        "groundingMetadata error instructions moderation"
    )
    # This matches once for each web search.
    search: str = _NEVER

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        strings = self.audio, self.reasoning, self.tool_name, self.answer
        found = "|".join(f'(?:{prefix})"({_TEXT})' for prefix in strings)
        nested = f"(?:{self.skipped}|({self.arguments})|({self.fetched}))({_nested(8)})"
        # Most quotes end a string, and the lookahead spares trying each key on those.
        return re.compile(f'"(?=[a-z])(?:({self.search})|{found}|{nested})'.encode())


COMMON_FIELDS = OutputFields()


class _TextCount:
    """The tokens of a text that arrives in pieces."""

    def __init__(self) -> None:
        self.tokens = self._hundredths = self._pieces = 0
        self._unfinished = b" "

    def add(self, pieces: list[bytes]) -> None:
        if not pieces:
            return
        self._pieces += len(pieces)
        text = self._unfinished + unescaped(b"".join(pieces))
        # The last word is kept back, so that the count does not depend on where the pieces end.
        cut = text.rfind(b" ", -64)
        cut = len(text) if cut < 0 else cut
        self._hundredths += token_hundredths(text[:cut])
        self._unfinished = text[cut:]
        hundredths = self._hundredths + token_hundredths(self._unfinished)
        # A provider never sends less than a token at a time.
        self.tokens = max(-(-hundredths // 100), self._pieces)


class ShownOutput(msgspec.Struct, frozen=True, gc=False):
    """The tokens that a response has shown, judged by their size."""

    # Text and the arguments of tool calls.
    answer_tokens: int = 0
    reasoning_tokens: int = 0
    audio_tokens: int = 0
    tool_calls: int = 0
    fetched_tokens: int = 0
    searches: int = 0

    @property
    def tokens(self) -> int:
        return self.answer_tokens + self.reasoning_tokens + self.audio_tokens


class OutputMeasure:
    """A running measure of one response's output."""

    _texts: tuple[_TextCount, _TextCount] | None = None
    _audio_characters = _fetched_characters = _searches = _tool_calls = 0

    def __init__(self, fields: OutputFields) -> None:
        self.fields = fields
        self._unmeasured: list[bytes] = []
        # The size of all the events so far. No event shows more tokens than it has bytes.
        self.event_bytes, self._measure_at = 0, _BUFFER_BYTES

    def add(self, events: bytes) -> None:
        """Take whole events. This runs on every chunk."""
        self._unmeasured.append(events)
        self.event_bytes += len(events)
        if self.event_bytes > self._measure_at:
            self.shown()

    def shown(self) -> ShownOutput:
        events, self._unmeasured = self._unmeasured, []
        self._measure_at = self.event_bytes + _BUFFER_BYTES
        answer, reasoning = self._texts = self._texts or (_TextCount(), _TextCount())
        if found := self.fields.pattern.findall(b"\n".join(events)):
            searches, audio, thoughts, names, texts, are_arguments, are_fetched, nested = zip(
                *found, strict=True
            )
            self._searches += len(searches) - searches.count(b"")
            self._tool_calls += len(names) - names.count(b"")
            self._audio_characters += sum(map(len, audio))
            for result in compress(nested, are_fetched):
                self._fetched_characters += min(len(result), _MAX_FETCHED_CHARACTERS)
            reasoning.add([*filter(None, thoughts)])
            answer.add([*filter(None, texts), *(b" " + name for name in filter(None, names))])
            answer.add([_as_string(a) for a in compress(nested, are_arguments) if len(a) > 2])
        return ShownOutput(
            answer.tokens,
            reasoning.tokens,
            -(-self._audio_characters // _AUDIO_CHARACTERS_PER_TOKEN),
            self._tool_calls,
            self._fetched_characters // _FETCHED_CHARACTERS_PER_TOKEN,
            self._searches,
        )


def _as_string(value: bytes) -> bytes:
    """Rewrite a JSON object as the inside of a string, without the indentation that Gemini adds."""
    return b" " + b" ".join(value.split()).replace(b'\\"', b"'").replace(b'"', b"'")
