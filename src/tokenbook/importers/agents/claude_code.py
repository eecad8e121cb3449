"""Reads Claude Code's transcripts, which repeat a response for each block as its counts grow."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tokenbook.importers.agents import log
from tokenbook.importers.agents.hosts import host_named_by
from tokenbook.importers.agents.log import AgentLog, LoggedCall
from tokenbook.metering.coding_agents import CLAUDE_CODE, AgentCall
from tokenbook.model.call import BILLED
from tokenbook.model.errors import InputError
from tokenbook.model.response_ids import looks_random
from tokenbook.wire.decoding import ABSENT, BAD_JSON, decode, dig, raw_or_none, short_name
from tokenbook.wire.formats.anthropic_messages import MESSAGES, MessagesReader
from tokenbook.wire.recognition import provider_of_response_id
from tokenbook.wire.routes import Endpoint

_ENDPOINT = Endpoint(MESSAGES, "/v1/messages", MessagesReader)
_WITHOUT_SESSION = ("user", "assistant", "summary", "file-history-snapshot")
# Claude Code logs its own messages, such as errors, as responses from this model.
_SYNTHETIC_MODEL = "<synthetic>"
_UNFINISHED = "the response was logged before it ended"
# The calls that are no turn of a conversation, such as compactions, are logged as this sub-agent's.
_SIDE_CALLS = "model-calls"
_MAX_OPEN_SIDE_CALLS = 64
_ROUTE = "api-request-route"
_ROUTE_LINE = re.compile(rb'\{"type": ?"%s"[^\n]*' % _ROUTE.encode())


class _Entry(msgspec.Struct, rename="camel", gc=False):
    type: Any = None
    session_id: Any = None
    cwd: Any = None
    timestamp: Any = None
    request_id: Any = None
    uuid: Any = None
    parent_uuid: Any = None
    message: msgspec.Raw = ABSENT
    data: msgspec.Raw = ABSENT
    attachment: msgspec.Raw = ABSENT
    git_branch: Any = None
    agent_id: Any = None
    attribution_agent: Any = None
    requested_model: Any = None
    # Of a route.
    provider: Any = None
    credential: Any = None

    @property
    def proves_billing(self) -> bool:
        """Whether a route is paid by the token, whatever model it serves."""
        is_api_key = self.provider == "anthropic" and self.credential == "key"
        return bool(is_api_key or self.credential == "cloud")


class _Subagent(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The `.meta.json` file beside a sub-agent's transcript."""

    agent_type: Any = None
    parent_agent_id: Any = None


class _Outcome(msgspec.Struct, rename="camel", gc=False):
    request_id: Any = None
    model: Any = None
    is_aborted: Any = None
    usage: msgspec.Raw = ABSENT


class _SideCall(msgspec.Struct, gc=False):
    """A side call has one attachment for its request, and a later one for its outcome."""

    type: Any = None
    sent: Any = None
    came: _Outcome | None = None


class _Progress(msgspec.Struct, rename="camel", gc=False):
    agent_id: Any = None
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


class _LastResponse(msgspec.Struct, frozen=True, gc=False):
    """The response that the latest line was part of."""

    id: str | None
    key: str
    variant: str | None
    # How many calls in a row have had this id.
    number: int
    # Of its latest line.
    uuid: str | None
    request_id: str | None
    input_tokens: int
    # What the user's side has logged since: nothing, only tools' results, or a prompt.
    followed_by: Literal["", "results", "prompt"] = ""


_NO_COUNTS = _Counts()
_PROGRESS = msgspec.json.Decoder(_Progress | None)
_RESPONSE = msgspec.json.Decoder(_Response)
_SIDE_CALL = msgspec.json.Decoder(_SideCall)


class ClaudeCodeLog(AgentLog):
    """Reads one Claude Code transcript."""

    agent = CLAUDE_CODE
    decoder = msgspec.json.Decoder(_Entry)

    last: _LastResponse | None = None
    folder: str | None = None
    subagent: _Subagent = _Subagent()
    # What `tags` were made from. It seldom changes from one entry to the next.
    attributed_to: tuple[Any, ...] = ()
    is_billed: bool = False
    credential: str | None = None
    # The model of each side call that has no outcome yet, by the uuid of its latest entry.
    open_side_calls: dict[str, str | None] = {}

    def note_path(self, path: Path) -> None:
        if not (subagents := next((up for up in path.parents if up.name == "subagents"), None)):
            return
        with suppress(OSError, *BAD_JSON):
            meta = path.with_suffix(log.SUBAGENT_FILE_SUFFIX).read_bytes()
            self.subagent = msgspec.json.decode(meta, type=_Subagent)
        with suppress(OSError, *BAD_JSON):
            main = Path(f"{subagents.parent}.jsonl")
            self.is_billed, self.credential = _common_route(main, main.stat().st_size)

    def read_entry(self, entry: _Entry) -> tuple[LoggedCall, ...] | None:
        kind, session = entry.type, entry.session_id
        if not (kind and session):
            is_turn = kind in ("user", "assistant")
            if kind not in _WITHOUT_SESSION or (is_turn and entry.message is ABSENT):
                return None
        if kind == _ROUTE:
            self.is_billed, self.credential = entry.proves_billing, short_name(entry.credential)
        if kind == "assistant" or entry.cwd:
            # The working directory changes as the agent moves around. The first is the project's.
            if session != self.tags.session or not self.folder:
                self.folder = entry.cwd if isinstance(entry.cwd, str) else None
            if session != self.tags.session:
                self._attribute(entry)
        if kind == "progress":  # It may contain a subagent's entry.
            progress = decode(_PROGRESS, bytes(entry.data))
            if progress and isinstance(inner := progress.message, _Entry):
                ids = {"session_id": session, "agent_id": progress.agent_id or inner.agent_id}
                entry = replace(inner, git_branch=entry.git_branch, **ids)
        elif kind == "attachment" and b'"model_call"' in (attachment := bytes(entry.attachment)):
            return self._read_side_call(entry, decode(_SIDE_CALL, attachment))
        elif self.open_side_calls and (parent := str(entry.parent_uuid)) in self.open_side_calls:
            self.open_side_calls[str(entry.uuid)] = self.open_side_calls.pop(parent)
        if entry.type == "assistant":
            return self._read_response(entry)
        if entry.type == "user" and self.last and self.last.followed_by != "prompt":
            is_result = b'"tool_result"' in bytes(entry.message)
            self.last = replace(self.last, followed_by="results" if is_result else "prompt")
        # An unknown type of entry that has token counts must be reported, not skipped.
        return None if entry.type != "user" and log.has_counts(bytes(entry.message)) else ()

    def _attribute(self, entry: _Entry) -> None:
        folder = self.folder
        names = entry.session_id, entry.git_branch, entry.agent_id, entry.attribution_agent, folder
        if names == self.attributed_to:
            return
        self.attributed_to = names
        call = AgentCall(self.agent, entry.session_id, branch=entry.git_branch)
        if entry.agent_id and entry.agent_id != _SIDE_CALLS:
            kind = self.subagent.agent_type or entry.attribution_agent
            parent = self.subagent.parent_agent_id
            call = replace(call, subagent=entry.agent_id, subagent_type=kind, parent=parent)
        self.begin_session(call, self.folder)

    def _read_side_call(self, entry: _Entry, call: _SideCall) -> tuple[LoggedCall, ...]:
        if call.type != "model_call":
            return ()
        open_calls, model = self.open_side_calls, short_name(dig(call.sent, "model"))
        if not (outcome := call.came):
            if len(open_calls) >= _MAX_OPEN_SIDE_CALLS:
                del open_calls[next(iter(open_calls))]
            open_calls[str(entry.uuid)] = model
            return ()
        model = open_calls.pop(str(entry.parent_uuid), model) or short_name(outcome.model)
        usage, request_id = raw_or_none(outcome.usage), short_name(outcome.request_id)
        if not (usage or outcome.is_aborted):
            return ()  # The provider answered with an error.
        if not (own_id := short_name(entry.uuid) or request_id):
            raise InputError("the call has no `uuid`, so its duplicates cannot be recognised")
        self._attribute(entry)
        logged = LoggedCall(
            log.call_key(self.agent, own_id, None),
            0,
            log.parse_log_time(entry.timestamp),
            self.tags,
            None,
            _ENDPOINT,
            b'{"type":"message","usage":%s}' % (usage or b"null"),
            # Claude Code marks a request for the long context window in the model's name.
            model and model.removesuffix("[1m]"),
            request_id=request_id,
            incomplete_reason=_UNFINISHED if outcome.is_aborted else None,
            billing=BILLED if self.is_billed else None,
            credential=self.credential,
        )
        return (logged,)

    def _read_response(self, entry: _Entry) -> tuple[LoggedCall, ...]:
        message = bytes(entry.message)
        response = decode(_RESPONSE, message)
        if response.model == _SYNTHETIC_MODEL:
            return ()
        counts = response.usage or _NO_COUNTS
        inputs = log.token_total(
            counts.input_tokens, counts.cache_read_input_tokens, counts.cache_creation_input_tokens
        )
        self.last = current = self._identify(entry, response, inputs)
        has_ended = response.stop_reason is not None
        size = inputs + log.token_total(counts.output_tokens)
        model, requested = short_name(response.model), short_name(entry.requested_model) or ""
        if "claude" in requested and host_named_by(requested) == "bedrock":
            model = requested.removesuffix("[1m]")  # Only this id shows a regional price.
        self._attribute(entry)
        logged = LoggedCall(
            current.key,
            2 * size + has_ended,
            log.parse_log_time(entry.timestamp),
            self.tags,
            provider_of_response_id(current.id or ""),
            _ENDPOINT,
            message,
            model,
            request_id=current.request_id,
            incomplete_reason=None if has_ended else _UNFINISHED,
            variant=current.variant,
            billing=BILLED if self.is_billed else None,
            credential=self.credential,
        )
        return (logged,)

    def _identify(self, entry: _Entry, response: _Response, inputs: int) -> _LastResponse:
        """The request id is no use as a key: it may be missing, or differ between copies."""
        own_id, uuid = short_name(response.id), short_name(entry.uuid)
        if not (own_id or uuid):
            raise InputError("the response has no `id`, so its duplicates cannot be recognised")
        line = _LastResponse(own_id, "", None, 1, uuid, short_name(entry.request_id), inputs)
        if (last := self.last) and last.id == own_id:
            if _continues(last, line, short_name(entry.parent_uuid)):
                return replace(line, key=last.key, variant=last.variant, number=last.number)
            line = replace(line, number=last.number + 1)
        # A copy of the line in another log keeps its uuid.
        variant = own_id and log.variant_of(own_id, "msg", line.number, uuid or entry.timestamp)
        return replace(line, key=log.call_key(self.agent, own_id or uuid, variant), variant=variant)


@lru_cache(maxsize=4096)
def _common_route(transcript: Path, size: int) -> tuple[bool, str | None]:
    """Return whether all of a session's routes are billed, and their credential if they share one.

    Only the main transcript has the routes. `size` keeps the cached answer current.
    """
    with transcript.open("rb") as file:
        routes = list(map(ClaudeCodeLog.decoder.decode, set(filter(_ROUTE_LINE.match, file))))
    credentials = {short_name(route.credential) for route in routes}
    is_billed = bool(routes) and all(route.proves_billing for route in routes)
    return is_billed, credentials.pop() if len(credentials) == 1 else None


def _continues(last: _LastResponse, line: _LastResponse, parent_uuid: str | None) -> bool:
    """Whether a line with the same id as the one before is another block of the same response."""
    if line.uuid and line.uuid == last.uuid:
        return True
    has_requests = last.request_id and line.request_id
    differs = (has_requests and last.request_id != line.request_id) or (
        last.input_tokens and line.input_tokens and last.input_tokens != line.input_tokens
    )
    if not (differs or last.followed_by) and line.id:
        return True
    if line.id and looks_random(line.id):
        return not (differs and last.followed_by)
    if differs:
        return False
    if has_requests:
        return True
    if not line.id:
        return bool(parent_uuid) and parent_uuid == last.uuid
    # The results of parallel tool calls are logged between the blocks that made them.
    return last.followed_by != "prompt"
