"""Claude Code's transcripts, which copy a reply once for each of its blocks as its counts grow."""

from typing import Any

import msgspec

from tokenbook.importers.agents.log import (
    AgentLog,
    LoggedCall,
    has_counts,
    parse_log_time,
    token_total,
)
from tokenbook.model.errors import InputError
from tokenbook.wire.decoding import ABSENT, decode, short_name
from tokenbook.wire.formats.anthropic_messages import MESSAGES, MessagesReader
from tokenbook.wire.recognition import provider_of_response_id
from tokenbook.wire.routes import Endpoint

_ENDPOINT = Endpoint(MESSAGES, "/v1/messages", MessagesReader)
_WITHOUT_SESSION = ("user", "assistant", "summary", "file-history-snapshot")
# Claude Code's own words, such as an error message, in the form of a reply.
_SYNTHETIC_MODEL = "<synthetic>"
_UNFINISHED = "the log has the reply only from before its end"


class _Entry(msgspec.Struct, rename="camel", gc=False):
    type: Any = None
    session_id: Any = None
    cwd: Any = None
    timestamp: Any = None
    request_id: Any = None
    uuid: Any = None
    message: msgspec.Raw = ABSENT
    data: msgspec.Raw = ABSENT


class _Progress(msgspec.Struct, gc=False):
    message: _Entry | str | None = None


class _Counts(msgspec.Struct, frozen=True, gc=False):
    input_tokens: Any = None
    cache_read_input_tokens: Any = None
    cache_creation_input_tokens: Any = None
    output_tokens: Any = None


class _Response(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    # Null until the stream ends. A log that leaves it out says nothing either way.
    stop_reason: Any = ""
    usage: _Counts | None = None


_PROGRESS = msgspec.json.Decoder(_Progress | None)
_RESPONSE = msgspec.json.Decoder(_Response)


class ClaudeCodeLog(AgentLog):
    agent = "claude-code"
    decoder = msgspec.json.Decoder(_Entry)

    def read_entry(self, entry: _Entry) -> tuple[LoggedCall, ...] | None:
        kind, session = entry.type, entry.session_id
        if not (kind and session):
            is_turn = kind in ("user", "assistant")
            if kind not in _WITHOUT_SESSION or (is_turn and entry.message is ABSENT):
                return None
        # The folder changes as the agent moves about; the first one is the project.
        is_turn = kind == "assistant" or entry.cwd
        if is_turn and (session != self.tags.session or not self.tags.others):
            self.begin_session(session, entry.cwd)
        if kind == "progress":  # It may quote a subagent's entry.
            progress = decode(_PROGRESS, bytes(entry.data))
            if progress and isinstance(progress.message, _Entry):
                entry = progress.message
        if entry.type == "assistant":
            return self._reply(entry)
        # A reply under a name that is not known must not pass for an entry that is no call.
        return None if entry.type != "user" and has_counts(bytes(entry.message)) else ()

    def _reply(self, entry: _Entry) -> tuple[LoggedCall, ...]:
        message = bytes(entry.message)
        reply = decode(_RESPONSE, message)
        if reply.model == _SYNTHETIC_MODEL:
            return ()
        # Not the request's id, which may be missing, or differ on a copy.
        key = short_name(reply.id) or short_name(entry.uuid)
        if not key:
            raise InputError("the reply has no `id`, so its copies cannot be told apart")
        has_ended = reply.stop_reason is not None
        size = token_total(*msgspec.structs.astuple(reply.usage)) if reply.usage else 0
        logged = LoggedCall(
            f"{self.agent} {key}",
            2 * size + has_ended,
            parse_log_time(entry.timestamp),
            self.tags,
            provider_of_response_id(key) or "anthropic",
            _ENDPOINT,
            message,
            request_id=short_name(entry.request_id),
            doubt=None if has_ended else _UNFINISHED,
        )
        return (logged,)
