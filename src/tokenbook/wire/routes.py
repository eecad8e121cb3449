"""The table from a provider and a path to the reader of its replies."""

import posixpath
import re
from functools import lru_cache
from urllib.parse import unquote

import msgspec

from tokenbook.wire.decoding import short_name
from tokenbook.wire.format import Format
from tokenbook.wire.formats.anthropic_messages import Messages
from tokenbook.wire.formats.gemini_generate import GenerateContent
from tokenbook.wire.formats.openai_chat import Chat, Embeddings, GoogleChat
from tokenbook.wire.formats.openai_responses import Responses
from tokenbook.wire.formats.upstage_documents import Documents


class Endpoint(msgspec.Struct, frozen=True, gc=False):
    api: str
    path: str
    # None where calls may be billed but their replies cannot be read.
    format: type[Format] | None
    # False for a request that only fetches the reply to an earlier one.
    creates: bool = True
    model: str | None = None
    region: str | None = None
    streams: bool = False

    @property
    def needs_usage_requested(self) -> bool:
        return self.api in ("chat", "completions")


class _Route(msgspec.Struct, frozen=True):
    # Searched for in "METHOD /path". A group named `model` captures the model.
    pattern: str
    api: str
    format: type[Format] | None
    providers: tuple[str, ...] = ()
    creates: bool = True


_GOOGLE = ("gemini", "vertex")
_MODEL = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/]+)"

# The first match wins.
_ROUTES = (
    # Shaped like chat, but billed by the page.
    _Route(r"^POST .*/(information-extraction|document-classification)", "unknown", None),
    _Route(r"^POST .*/chat/completions$", "chat", GoogleChat, _GOOGLE),
    _Route(r"^POST .*/chat/completions$", "chat", Chat),
    _Route(r"^POST .*/completions$", "completions", Chat),
    _Route(r"^POST .*/embeddings$", "embeddings", Embeddings),
    _Route(r"^POST .*/responses(/compact)?$", "responses", Responses),
    _Route(r"^GET .*/responses/[^/]+$", "responses", Responses, creates=False),
    _Route(r"^POST .*/responses/[^/]+/cancel$", "responses", Responses, creates=False),
    _Route(r"^POST .*/v1/messages$", "messages", Messages),
    _Route(rf"^POST .*/anthropic{_MODEL}:(streamR|r)awPredict$", "messages", Messages),
    _Route(rf"^POST .*{_MODEL}:(streamG|g)enerateContent$", "generate_content", GenerateContent),
    _Route(r"^POST .*/(document-digitization|document-ai/[\w-]+)$", "documents", Documents),
)

# Requests that the providers do not bill for.
_FREE = re.compile(
    r"""
    [:/](count_?-?[tT]okens|computeTokens|input_tokens)(:rawPredict)?$
    | [:/](cancel|moderations|client_secrets)$
    | /(files|uploads|vector_stores|conversations|assistants|skills|organizations?)(/|:|$)
    | /chat/completions/[^/]+$
    """,
    re.VERBOSE,
)
_LOCATION = re.compile(r"/locations/(?!global/)([\w-]+)/")


@lru_cache(maxsize=4096)
def endpoint_for(provider: str, method: str, raw_path: str) -> Endpoint | None:
    """What a request is for; None if it is never billed."""
    # Routed as the provider will understand it, however the path is spelled.
    path = posixpath.normpath("/" + unquote(raw_path, errors="replace").lstrip("/"))
    path = path.encode(errors="replace").decode()
    line = f"{method} {path}"
    for route in _ROUTES:
        found = re.search(route.pattern, line)
        if found and (not route.providers or provider in route.providers):
            model = short_name(found.groupdict().get("model"))
            if model == "count-tokens":
                return None
            location = _LOCATION.search(path)
            region = location[1] if location else None
            streams = ":stream" in path
            return Endpoint(route.api, path, route.format, route.creates, model, region, streams)
    if method != "POST" or _FREE.search(path):
        return None
    named = re.search(rf"{_MODEL}:\w+$", path)
    return Endpoint("unknown", path, None, model=short_name(named and named["model"]))
