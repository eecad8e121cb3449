"""Reads Claude Code's transcripts, which repeat a response for each block as its counts grow."""

from typing import Any

import msgspec

from tokenbook.importers.agents import log
from tokenbook.importers.agents.log import AgentLog, LoggedCall
from tokenbook.model.errors import InputError
from tokenbook.wire.decoding import ABSENT, decode, short_name
from tokenbook.wire.formats.anthropic_messages import MESSAGES, MessagesReader
from tokenbook.wire.recognition import provider_of_response_id
from tokenbook.wire.routes import Endpoint

_ENDPOINT = Endpoint(MESSAGES, "/v1/messages", MessagesReader)
_WITHOUT_SESSION = ("user", "assistant", "summary", "file-history-snapshot")
# Claude Code logs its own messages, such as errors, as responses from this model.
_SYNTHETIC_MODEL = "<synthetic>"
_UNFINISHED = "the response was logged before it ended"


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
    # Null until the stream ends. If the field is absent, the response is treated as complete.
    stop_reason: Any = ""
    usage: _Counts | None = None


_PROGRESS = msgspec.json.Decoder(_Progress | None)
_RESPONSE = msgspec.json.Decoder(_Response)


class ClaudeCodeLog(AgentLog):
    """Reads one Claude Code transcript."""

    agent = "claude-code"
    decoder = msgspec.json.Decoder(_Entry)

    def read_entry(self, entry: _Entry) -> tuple[LoggedCall, ...] | None:
        kind, session = entry.type, entry.session_id
        if not (kind and session):
            is_turn = kind in ("user", "assistant")
            if kind not in _WITHOUT_SESSION or (is_turn and entry.message is ABSENT):
                return None
        # The working directory changes as the agent moves around. The first one is the project.
        names_session = kind == "assistant" or entry.cwd
        if names_session and (session != self.tags.session or not self.tags.others):
            self.begin_session(session, entry.cwd)
        if kind == "progress":  # It may contain a subagent's entry.
            progress = decode(_PROGRESS, bytes(entry.data))
            if progress and isinstance(progress.message, _Entry):
                entry = progress.message
        if entry.type == "assistant":
            return self._read_response(entry)
        # An unknown type of entry that has token counts must be reported, not skipped.
        return None if entry.type != "user" and log.has_counts(bytes(entry.message)) else ()

    def _read_response(self, entry: _Entry) -> tuple[LoggedCall, ...]:
        message = bytes(entry.message)
        response = decode(_RESPONSE, message)
        if response.model == _SYNTHETIC_MODEL:
            return ()
        # The request id is no use as a key: it may be missing, or differ between copies.
        key = short_name(response.id) or short_name(entry.uuid)
        if not key:
            raise InputError("the response has no `id`, so its duplicates cannot be recognised")
        has_ended = response.stop_reason is not None
        size = log.token_total(*msgspec.structs.astuple(response.usage)) if response.usage else 0
        logged = LoggedCall(
            f"{self.agent} {key}",
            2 * size + has_ended,
            log.parse_log_time(entry.timestamp),
            self.tags,
            provider_of_response_id(key) or "anthropic",
            _ENDPOINT,
            message,
            request_id=short_name(entry.request_id),
            incomplete_reason=None if has_ended else _UNFINISHED,
        )
        return (logged,)
