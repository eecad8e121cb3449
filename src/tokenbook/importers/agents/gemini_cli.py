"""Reads Gemini CLI's chats, which have one line for each change, or in old versions one object."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tokenbook.importers.agents import log
from tokenbook.importers.agents.log import AgentLog, LoggedCall
from tokenbook.metering.coding_agents import GEMINI_CLI, AgentCall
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
    kind: Any = None
    messages: "list[_Entry] | None" = None
    change: "_Entry | None" = msgspec.field(default=None, name="$set")
    # A rewind removes messages, but their calls were still made.
    rewind: Any = msgspec.field(default=None, name="$rewindTo")


class _Tokens(msgspec.Struct, gc=False):
    """The first fields of `GeminiTokenCounts`, in the same order, as the log names them."""

    input: Count | None = None
    cached: Count | None = None
    tool: Count | None = None
    output: Count | None = None
    thoughts: Count | None = None
    total: Count | None = None


_TOKENS = msgspec.json.Decoder(_Tokens, strict=False)
_FIELDS = msgspec.json.Decoder(dict[str, Any])


class _GeminiUsageReader(log.UsageOnlyReader):
    def usage(self, raw_usage: bytes) -> Usage:
        counts = _TOKENS.decode(raw_usage)
        if not counts.input:  # The log has 0 for a count that the API did not return.
            raise NoCounts
        return gemini_usage(GeminiTokenCounts(*msgspec.structs.astuple(counts)))


_ENDPOINT = Endpoint(GENERATE_CONTENT, ":generateContent", _GeminiUsageReader)


class GeminiCliLog(AgentLog):
    """Reads one Gemini CLI chat."""

    agent = GEMINI_CLI
    decoder = msgspec.json.Decoder(_Entry)

    folder: str | None = None
    # Set in a sub-agent's log, which is in a folder named after the session.
    main_session: str | None = None

    def note_path(self, path: Path) -> None:
        """The log has only a hash of the project's folder. A file beside the logs may name it."""
        if not (chats := next((up for up in path.parents if up.name == "chats"), None)):
            return
        self.folder = chats.parent.name.encode(errors="replace").decode()
        with suppress(OSError):
            root = (chats.parent / ".project_root").read_text("utf-8", errors="replace")
            self.folder = root.strip() or self.folder
        if path.parent != chats:
            self.main_session = path.relative_to(chats).parts[0].encode(errors="replace").decode()

    def read_entry(self, entry: _Entry) -> tuple[LoggedCall, ...] | None:
        is_header = entry.project_hash or entry.start_time or entry.messages is not None
        if is_header and entry.session_id:
            call = AgentCall(self.agent, entry.session_id)
            if entry.kind == "subagent" and self.main_session:
                call = AgentCall(self.agent, self.main_session, subagent=entry.session_id)
            self.begin_session(call, self.folder)
        elif not (entry.change or entry.rewind or (entry.id and entry.type in _MESSAGE_TYPES)):
            return None
        if not self.tags.others:
            self.begin_session(AgentCall(self.agent), self.folder)
        calls = []
        for message in (entry.change or entry).messages or (entry,):
            # A message with no counts is either logged again with them, or is not a call.
            if message.type == "gemini" and (tokens := raw_or_none(message.tokens)):
                calls.append(self._logged_call(message, tokens))
        return tuple(calls)

    def _logged_call(self, message: _Entry, tokens: bytes) -> LoggedCall:
        # This id is Gemini CLI's own, not the provider's response id.
        if not (key := short_name(message.id)):
            raise InputError("a message has no `id`, so its duplicates cannot be recognised")
        return LoggedCall(
            f"{self.agent} {key}",
            log.token_total(*_FIELDS.decode(tokens).values()),
            log.parse_log_time(message.timestamp),
            self.tags,
            "gemini",
            _ENDPOINT,
            tokens,
            short_name(message.model),
        )
