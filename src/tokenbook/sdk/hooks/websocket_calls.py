"""Hooks the protocol that both of the websockets library's clients share: Realtime and Live."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenbook.metering.websocket import SocketCalls
from tokenbook.model.errors import Rejection
from tokenbook.sdk.diagnostics import log_error
from tokenbook.sdk.outgoing import recognise
from tokenbook.sdk.patches import Method, Patches
from tokenbook.sdk.process import unfinished

_CONTINUATION, _TEXT, _BINARY, _CLOSE = 0, 1, 2, 8
_SWITCHING_PROTOCOLS = 101


class _Socket:
    def __init__(self, calls: SocketCalls) -> None:
        self._calls = calls
        self._sent: list[bytes] = []
        self._received: list[bytes] = []

    def sent(self, frame: Any) -> None:
        self._hear(frame, self._sent, self._calls.from_caller, "caller_left")

    def received(self, events: list[Any]) -> None:
        for event in events:
            if hasattr(event, "opcode"):
                self._hear(event, self._received, self._calls.from_provider, "upstream_broke")
            elif event.status_code == _SWITCHING_PROTOCOLS:
                self._calls.opened()

    def _hear(
        self, frame: Any, parts: list[bytes], read: Callable[[bytes], None], cut: str
    ) -> None:
        if frame.opcode == _CLOSE:
            self._calls.end(cut)
        elif frame.opcode in (_CONTINUATION, _TEXT, _BINARY):
            parts.append(bytes(frame.data))
            if frame.fin:
                message = b"".join(parts)
                parts.clear()
                read(message)

    def broke(self) -> None:
        self._calls.end("upstream_broke")

    def abandon(self) -> None:
        self._calls.end("caller_left")

    __del__ = abandon


def hook(client: ModuleType, patches: Patches) -> None:
    def tell(protocol: Any, event: str, *details: Any) -> None:
        if socket := vars(protocol).get("_tokenbook_socket"):
            try:
                getattr(socket, event)(*details)
            except Rejection:
                raise  # The library closes the connection, and gives this as the cause.
            except Exception as error:
                log_error(error)

    def around_handshake(send: Method) -> Method:
        def tracked(protocol: Any, request: Any) -> None:
            try:
                if patches.home:
                    protocol._tokenbook_socket = _begin(patches.home, protocol.uri, request)
            except Exception as error:
                log_error(error)
            send(protocol, request)

        return tracked

    def around_frame(send: Method) -> Method:
        def tracked(protocol: Any, frame: Any) -> None:
            tell(protocol, "sent", frame)
            send(protocol, frame)

        return tracked

    def around_events(take: Method) -> Method:
        def tracked(protocol: Any) -> Any:
            events = take(protocol)
            tell(protocol, "received", events)
            return events

        return tracked

    def around_eof(receive: Method) -> Method:
        def tracked(protocol: Any) -> None:
            receive(protocol)
            tell(protocol, "broke")

        return tracked

    patches.wrap(client.ClientProtocol, "send_request", around_handshake)
    patches.wrap(client.ClientProtocol, "send_frame", around_frame)
    patches.wrap(client.ClientProtocol, "events_received", around_events)
    patches.wrap(client.ClientProtocol, "receive_eof", around_eof)


def _begin(home: Path, uri: Any, request: Any) -> _Socket | None:

    origin = "https" if uri.secure else "http", uri.host, uri.port
    headers = {name.lower(): value for name, value in request.headers.raw_items()}
    # As a POST, since any POST to a provider has a route, and a socket is as likely to be billed.
    outgoing = recognise(home, "POST", origin, uri.path or "/", dict, headers, is_socket=True)
    if outgoing is None:
        return None
    for name, value in outgoing.header_edits.items():
        if name in request.headers:
            del request.headers[name]
        if value is not None:
            request.headers[name] = value
    if outgoing.route.endpoint is None:
        for spent in outgoing.keeper.listeners if outgoing.is_for_own_proxy else ():
            spent.has_left_process = True  # A socket's calls have no header to tell their ids.
        return None
    door, to = outgoing.keeper.door(), outgoing.route.to
    socket = _Socket(SocketCalls(door, to, request.path, headers, outgoing.tags))
    unfinished.add(socket)
    return socket
