"""One translated call as bytes in and bytes out, for the proxy and the in-process client."""

from functools import lru_cache
from typing import Literal
from urllib.parse import quote

import msgspec

from tokenbook.translate.anthropic_reply import AnthropicReader
from tokenbook.translate.anthropic_request import API_VERSION, anthropic_body
from tokenbook.translate.compatible import for_compatible_host
from tokenbook.translate.completion import Reader
from tokenbook.translate.errors import FailedReply, Untranslatable
from tokenbook.translate.failures import error_json, failure_of, retry_after, unreadable
from tokenbook.translate.gemini_reply import GeminiReader
from tokenbook.translate.gemini_request import gemini_body
from tokenbook.translate.reading import ChatRequest, read_request
from tokenbook.translate.replies import Stream, completion_of

__all__ = [
    "ChatRequest",
    "Stream",
    "Target",
    "Translation",
    "Untranslatable",
    "for_compatible_host",
    "read_request",
    "retry_after",
    "translated",
]

Target = Literal["gemini", "anthropic"]

# Schema keywords are the user's own words, and a header has little room.
_MAX_DROPPED = 48
_encode = msgspec.json.Encoder().encode


class Translation(msgspec.Struct, frozen=True, gc=False):
    # From the host's root, with the query.
    path: str
    body: bytes
    # All but the key.
    headers: dict[str, str]
    dropped: tuple[str, ...]
    _reader: type[Reader]
    _model: str
    _include_usage: bool

    def reply(self, status: int, body: bytes) -> tuple[int, bytes]:
        """A whole native reply, good or bad, as a status and OpenAI's JSON. Never raises."""
        try:
            if not 200 <= status < 300:
                raise failure_of(status, body)
            return 200, _encode(completion_of(self._reader, body, self._model))
        except FailedReply as failure:
            return failure.status, error_json(failure)
        except RecursionError:
            return 502, error_json(unreadable("is nested too deeply"))

    def stream(self) -> Stream:
        return Stream(self._reader, self._model, self._include_usage)


def translated(request: ChatRequest, target: Target, model: str) -> Translation:
    """`model` is the provider's own name for it."""
    chat = request.chat()
    headers = {"content-type": "application/json"}
    reader: type[Reader]
    if target == "gemini":
        model = model.removeprefix("models/")
        body, dropped = gemini_body(chat, model)
        path, reader = _gemini_path(model, request.stream), GeminiReader
    else:
        body, dropped = anthropic_body(chat, model)
        path, reader = "/v1/messages", AnthropicReader
        headers["anthropic-version"] = API_VERSION
    if not model:
        raise Untranslatable("model", "names a provider but no model. Add one after the slash.")
    names = tuple(dict.fromkeys(dropped))[:_MAX_DROPPED] if dropped else ()
    include_usage = bool(chat.stream_options and chat.stream_options.include_usage)
    return Translation(path, _encode(body), headers, names, reader, model, include_usage)


@lru_cache(maxsize=256)
def _gemini_path(model: str, stream: bool) -> str:
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return f"/v1beta/models/{quote(model, safe='')}:{method}"
