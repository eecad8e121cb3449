"""Ollama's own API: one object, or one for each piece of the answer."""

import re
from typing import Any

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, token_usage
from tokenbook.wire.decoding import ABSENT, decode, raw_or_none
from tokenbook.wire.framing import JsonObjects
from tokenbook.wire.usage_reader import UsageReader


class _Reply(msgspec.Struct, gc=False):
    model: Any = None
    created_at: Any = None
    done: Any = True  # An embedding is one object, with no such field.
    done_reason: Any = None
    prompt_eval_count: msgspec.Raw = ABSENT
    eval_count: msgspec.Raw = ABSENT
    error: Any = None


_REPLY = msgspec.json.Decoder(_Reply)
_COUNTS = msgspec.json.Decoder(dict[str, Count])
_find_marker = re.compile(rb'"(?:done"\s*:\s*t|error")').search


class OllamaReader(UsageReader):
    framing = JsonObjects

    def matters(self, block: bytes) -> object:
        return not self.has_output or _find_marker(block)

    def read_whole(self, body: bytes) -> None:
        reply = decode(_REPLY, body)
        self.has_output = True
        self.model, self.created = reply.model or self.model, reply.created_at
        if reply.error:
            self.ended, self.error = True, "error"
        elif reply.done:
            self.ended, self.complete, self.finish_reason = True, True, reply.done_reason
            counts = {"prompt_eval_count": reply.prompt_eval_count, "eval_count": reply.eval_count}
            self.raw_usage = msgspec.json.encode(
                {k: v for k, v in counts.items() if raw_or_none(v)}
            )

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _COUNTS.decode(raw_usage)
        prompt = counts.get("prompt_eval_count")
        embeds = prompt is not None and self.context.path.endswith("/embed")
        return token_usage(prompt, {}, 0 if embeds else counts.get("eval_count"), {}, None)
