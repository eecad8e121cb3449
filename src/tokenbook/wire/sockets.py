"""Finds the calls inside a WebSocket conversation. No I/O: the door opens and ends each one."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from tokenbook.providers.registry import OPENAI_HOSTS
from tokenbook.wire.decoding import ABSENT, BAD_JSON, decode
from tokenbook.wire.formats.gemini_other import LiveTurnReader
from tokenbook.wire.formats.openai_realtime import LiveSessionReader, RealtimeReader
from tokenbook.wire.formats.openai_responses import TERMINAL_EVENTS, ResponsesReader
from tokenbook.wire.request import RequestFields, read_request
from tokenbook.wire.usage_reader import UsageReader


class SocketCall(Protocol):
    def read(self, message: bytes) -> None:
        """Take a message that belongs to this call."""

    def end(self) -> None: ...

    def decline(self, status: int, message: bytes) -> None:
        """End it as turned down by the provider."""


class Opener(Protocol):
    def __call__(
        self, api: str, wire_format: type[UsageReader] | None, request: RequestFields
    ) -> SocketCall: ...


class _Named(msgspec.Struct, gc=False):
    id: Any = None


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    stream_id: str | None = None
    response_id: Any = None
    event_id: Any = None
    item_id: Any = None
    error: Any = None
    status: Any = None
    response: _Named | None = None
    session: dict[str, Any] | None = None
    event: msgspec.Raw = ABSENT


_EVENT = msgspec.json.Decoder(_Event)


class SocketProtocol(ABC):
    """What is not JSON, or not understood, is passed over; calls left open are then `missing`."""

    def __init__(self, begin: Opener, model: str | None) -> None:
        self._begin = begin
        self._model = model

    def opened(self) -> None:  # noqa: B027
        """Learn that the provider has accepted the connection."""

    def from_caller(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._sent(message)

    def from_provider(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._received(message)

    def _sent(self, message: bytes) -> None:  # noqa: B027
        """Open the call that this message asks for, before it is sent."""

    @abstractmethod
    def _received(self, message: bytes) -> None: ...


class UnknownSocket(SocketProtocol):
    def opened(self) -> None:
        self._begin("unknown", None, RequestFields(self._model))

    def _received(self, message: bytes) -> None:
        """Nothing can be read, so the whole conversation is one call of unknown cost."""


class ResponsesSocket(SocketProtocol):
    """Many responses, interleaved across lanes."""

    _api = "responses"
    _format: type[UsageReader] = ResponsesReader
    _terminal_events: tuple[str, ...] = TERMINAL_EVENTS

    def __init__(self, begin: Opener, model: str | None) -> None:
        super().__init__(begin, model)
        # Each lane's requests that have no response yet, with the caller's ids for them.
        self._asked: defaultdict[str | None, deque[tuple[object, SocketCall]]] = defaultdict(deque)
        self._running: dict[str, SocketCall] = {}
        self._latest_in_lane: dict[str | None, str] = {}

    def _sent(self, message: bytes) -> None:
        if (
            b'"response.create"' in message
            and (event := decode(_EVENT, message)).type == "response.create"
        ):
            self._asked[event.stream_id].append((event.event_id, self._open(read_request(message))))

    def _open(self, request: RequestFields) -> SocketCall:
        request = msgspec.structs.replace(request, model=request.model or self._model)
        return self._begin(self._api, self._format, request)

    def _received(self, message: bytes) -> None:
        self._route(decode(_EVENT, message), message)

    def _route(self, event: _Event, message: bytes) -> None:
        if event.type == "error":
            self._fail(event, message)
            return
        asked = self._asked.get(event.stream_id)
        named = event.response.id if event.response else event.response_id
        reply_id = str(named or self._latest_in_lane.get(event.stream_id))
        if event.response and reply_id not in self._running:
            # In Realtime the server starts responses of its own, when the caller stops speaking.
            self._running[reply_id] = asked.popleft()[1] if asked else self._open(RequestFields())
            self._latest_in_lane[event.stream_id] = reply_id
        if turn := self._running.get(reply_id):
            turn.read(message)
            if event.type in self._terminal_events:
                self._running.pop(reply_id).end()

    def _fail(self, event: _Event, message: bytes) -> None:
        """An error names no response. It turns down a request, or ends the lane's running one."""
        asked = self._asked.get(event.stream_id)
        running = self._latest_in_lane.get(event.stream_id)
        status = event.status if type(event.status) is int and 100 <= event.status < 600 else None
        if asked and (running not in self._running or (status or 500) < 500):
            asked.popleft()[1].decline(status or 400, message)
        elif running in self._running:
            turn = self._running.pop(running)
            turn.read(message)
            turn.end()


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class RealtimeSocket(ResponsesSocket):
    _api = "realtime"
    _format = RealtimeReader
    _terminal_events = ("response.done",)

    def __init__(self, begin: Opener, model: str | None) -> None:
        super().__init__(begin, model)
        self._transcriber: Any = None
        self._transcribing: dict[str, SocketCall] = {}

    def _route(self, event: _Event, message: bytes) -> None:
        if session := event.session:
            self._model = session.get("model") or self._model
            self._transcriber = _dig(session, "audio", "input", "transcription", "model") or _dig(
                session, "input_audio_transcription", "model"
            )
        elif event.type == "input_audio_buffer.committed" and self._transcriber:
            self._transcribing[str(event.item_id)] = self._open_transcription()
        elif event.type.endswith("input_audio_transcription.completed"):
            turn = self._transcribing.pop(str(event.item_id), None) or self._open_transcription()
            turn.read(message)
            turn.end()
        elif event.type.endswith("input_audio_transcription.failed"):
            if failed := self._transcribing.pop(str(event.item_id), None):
                failed.decline(400, message)
        else:
            super()._route(event, message)

    def _open_transcription(self) -> SocketCall:
        return self._begin("transcription", RealtimeReader, RequestFields(self._transcriber))

    def _fail(self, event: _Event, message: bytes) -> None:
        """Here an error can answer any event of the caller's, and never ends a response."""
        cause = _dig(event.error, "event_id")
        subject = f"{_dig(event.error, 'code')} {_dig(event.error, 'param')}"
        is_about_a_request = "has_active_response" in subject or " response" in subject
        asked = self._asked[event.stream_id]
        for request in asked:
            if request[0] == cause and (cause or is_about_a_request):
                asked.remove(request)
                request[1].decline(400, message)
                return


class LiveSocket(ResponsesSocket):
    """One session billed by time, and the responses that it delegates."""

    def opened(self) -> None:
        self._session = self._begin("live", LiveSessionReader, RequestFields(self._model))

    def _sent(self, message: bytes) -> None:
        """Only the server starts a delegated response."""

    def _received(self, message: bytes) -> None:
        event = decode(_EVENT, message)
        if event.type == "response.event":
            super()._received(bytes(event.event))
        elif event.type in ("session.started", "session.usage.updated", "session.closed"):
            self._session.read(message)
            if event.type == "session.closed":
                self._session.end()


class _GeminiMessage(msgspec.Struct, rename="camel", gc=False):
    setup: dict[str, Any] | None = None
    client_content: dict[str, Any] | None = None
    snake_content: dict[str, Any] | None = msgspec.field(default=None, name="client_content")


_GEMINI_MESSAGE = msgspec.json.Decoder(_GeminiMessage)


class GeminiLiveSocket(SocketProtocol):
    """A call is one turn, up to its usage."""

    _turn: SocketCall | None = None

    def _sent(self, message: bytes) -> None:
        sent = decode(_GEMINI_MESSAGE, message)
        self._model = _dig(sent.setup, "model") or self._model
        content = sent.client_content or sent.snake_content
        if _dig(content, "turnComplete") or _dig(content, "turn_complete"):
            self._current()

    def _received(self, message: bytes) -> None:
        has_usage = b'"usageMetadata"' in message
        if has_usage or b'"modelTurn"' in message or b'"toolCall"' in message:
            turn = self._current()
            turn.read(message)
            if has_usage:
                self._turn = None
                turn.end()

    def _current(self) -> SocketCall:
        self._turn = self._turn or self._begin("live", LiveTurnReader, RequestFields(self._model))
        return self._turn


def socket_protocol_for(provider: str, path: str) -> type[SocketProtocol]:
    if path.endswith("/responses"):
        return ResponsesSocket
    # Other hosts copy these two protocols, but bill by what no event shows, such as minutes.
    if provider in OPENAI_HOSTS:
        if path.endswith("/realtime"):
            return RealtimeSocket
        if "/live/sessions" in path:
            return LiveSocket
    return GeminiLiveSocket if "BidiGenerateContent" in path else UnknownSocket
