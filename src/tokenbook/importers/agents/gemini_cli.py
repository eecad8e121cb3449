"""Gemini CLI's chats: a line for each change to the conversation, or before that one document."""

import os
from typing import Any, Self

import msgspec

from tokenbook.importers.agents.log import (
    AgentLog,
    LoggedCall,
    UsageOnlyFormat,
    parse_log_time,
    token_total,
)
from tokenbook.model.errors import InputError
from tokenbook.model.usage import Usage
from tokenbook.wire.counts import Count, NoCounts
from tokenbook.wire.decoding import ABSENT, raw_or_none, short_name
from tokenbook.wire.formats.gemini_generate import GENERATE_CONTENT, GeminiTokenCounts, gemini_usage
from tokenbook.wire.routes import Endpoint

_MESSAGE_TYPES = ("gemini", "user", "info", "warning", "error")


class _Entry(msgspec.Struct, rename="camel", gc=False):
    id: Any = None
    type: Any = None
    timestamp: Any = None
    model: Any = None
    tokens: msgspec.Raw = ABSENT
    session_id: Any = None
    project_hash: Any = None
    start_time: Any = None
    messages: "list[_Entry] | None" = None
    change: "_Entry | None" = msgspec.field(default=None, name="$set")
    # The calls that a rewind takes back were made all the same.
    rewind: Any = msgspec.field(default=None, name="$rewindTo")


class _Tokens(msgspec.Struct, gc=False):
    input: Count | None = None
    cached: Count | None = None
    tool: Count | None = None
    output: Count | None = None
    thoughts: Count | None = None
    total: Count | None = None


_TOKENS = msgspec.json.Decoder(_Tokens, strict=False)
_FIELDS = msgspec.json.Decoder(dict[str, Any])


class _GeminiCounts(UsageOnlyFormat):
    def usage(self, raw_usage: bytes) -> Usage:
        told = _TOKENS.decode(raw_usage)
        if not told.input:  # The log writes 0 for a count that it was not given.
            raise NoCounts
        return gemini_usage(
            GeminiTokenCounts(
                told.input, told.cached, told.tool, told.output, told.thoughts, told.total
            )
        )


_ENDPOINT = Endpoint(GENERATE_CONTENT, ":generateContent", _GeminiCounts)


class GeminiCliLog(AgentLog):
    agent = "gemini-cli"
    decoder = msgspec.json.Decoder(_Entry)

    folder: str | None = None

    @classmethod
    def at(cls, path: str) -> Self:
        """The log has only a hash of its project, but lies in a folder named after it."""
        folder, found, _ = path.rpartition(f"{os.sep}chats{os.sep}")
        return cls(folder=folder.encode(errors="replace").decode() if found else None)

    def read_entry(self, entry: _Entry) -> tuple[LoggedCall, ...] | None:
        is_header = entry.project_hash or entry.start_time or entry.messages is not None
        if is_header and entry.session_id:
            self.begin_session(entry.session_id, self.folder)
        elif not (entry.change or entry.rewind or (entry.id and entry.type in _MESSAGE_TYPES)):
            return None
        if not self.tags.others:
            self.begin_session(None, self.folder)
        return tuple(
            self._call(message, tokens)
            for message in (entry.change or entry).messages or (entry,)
            # One with no counts is written again when they come, or is not a call of its own.
            if message.type == "gemini" and (tokens := raw_or_none(message.tokens))
        )

    def _call(self, message: _Entry, tokens: bytes) -> LoggedCall:
        # The id is the log's own, not the reply's.
        if not (key := short_name(message.id)):
            raise InputError("a message has no `id`, so its copies cannot be told apart")
        return LoggedCall(
            f"{self.agent} {key}",
            token_total(*_FIELDS.decode(tokens).values()),
            parse_log_time(message.timestamp),
            self.tags,
            "gemini",
            _ENDPOINT,
            tokens,
            short_name(message.model),
        )
