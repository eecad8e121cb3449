"""Ollama's native API, whose response is one JSON object or one for each piece of the answer."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, token_usage
from tokenbook.wire.decoding import ABSENT, LazyObject, decode, raw_or_none
from tokenbook.wire.framing import JsonObjects
from tokenbook.wire.request import PromptLayout
from tokenbook.wire.spec import CERTAIN, NO, ApiSpec, KeyRoute, MeteredRoute, Recognition
from tokenbook.wire.usage_reader import UsageReader


class _Response(msgspec.Struct, gc=False):
    model: Any = None
    created_at: Any = None
    done: Any = True  # An embedding is one object, with no such field.
    done_reason: Any = None
    prompt_eval_count: msgspec.Raw = ABSENT
    eval_count: msgspec.Raw = ABSENT
    error: Any = None


_RESPONSE = msgspec.json.Decoder(_Response)
_COUNTS = msgspec.json.Decoder(dict[str, Count])
_find_marker = re.compile(rb'"(?:done"\s*:\s*t|error")').search


class OllamaReader(UsageReader):
    """Reads a chat, generation or embeddings response."""

    framing = JsonObjects

    def is_relevant(self, events: bytes) -> object:
        return not self.has_output or _find_marker(events)

    def read_whole(self, body: bytes) -> None:
        response = decode(_RESPONSE, body)
        self.has_output = True
        self.model, self.created = response.model or self.model, response.created_at
        if response.error:
            self.ended, self.error = True, "error"
        elif response.done:
            self.ended, self.complete, self.finish_reason = True, True, response.done_reason
            counts = {
                "prompt_eval_count": response.prompt_eval_count,
                "eval_count": response.eval_count,
            }
            self.raw_usage = msgspec.json.encode(
                {k: v for k, v in counts.items() if raw_or_none(v)}
            )

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _COUNTS.decode(raw_usage)
        prompt = counts.get("prompt_eval_count")
        embeds = prompt is not None and self.context.path.endswith("/embed")
        return token_usage(prompt, {}, 0 if embeds else counts.get("eval_count"), {}, None)


def _recognize(response: LazyObject, embeds: bool) -> int:
    has_counts = response.has("prompt_eval_count", "eval_count") and not response.has("usage")
    return CERTAIN if has_counts and response.has("embeddings") == embeds else NO


def _choose_provider(response: LazyObject, *_: object) -> str | None:
    """Only a model on the user's own machine has to be loaded."""
    return "ollama" if response.has("load_duration") else None


OLLAMA = ApiSpec(
    name="ollama",
    reader=OllamaReader,
    maker="ollama",
    hosts=("ollama", "ollama-cloud"),
    routes=(MeteredRoute("POST", r"^/api/(chat|generate)"),),
    free_paths=r"^/api/(show|pull|push|copy|create)$",
    key_routes=(
        KeyRoute("POST", r"/(chat|generate)"),
        KeyRoute("GET", r"/tags", "lookups", runs_model=False),
    ),
    prompt=PromptLayout(
        tools=("tools",), system=("system",), messages=("messages", "input", "prompt")
    ),
    recognition=Recognition(
        response=lambda response: _recognize(response, embeds=False), provider=_choose_provider
    ),
    generates_text=True,
    runs_any_model=True,
)
OLLAMA_EMBEDDINGS = replace(
    OLLAMA,
    routes=(MeteredRoute("POST", r"^/api/embed"),),
    key_routes=(KeyRoute("POST", r"/embed"),),
    recognition=Recognition(
        response=lambda response: _recognize(response, embeds=True),
        provider=_choose_provider,
        path="/api/embed",
    ),
)
