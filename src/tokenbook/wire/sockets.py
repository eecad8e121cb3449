"""The interface for finding the calls in a WebSocket. Each format implements its own protocol."""

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from tokenbook.wire.decoding import BAD_JSON
from tokenbook.wire.request import RequestFields
from tokenbook.wire.usage_reader import UsageReader


class SocketCall(Protocol):
    """One call inside a WebSocket, which metering records."""

    def read(self, message: bytes) -> None:
        """Take a message that belongs to this call."""

    def end(self) -> None: ...

    def decline(self, status: int, message: bytes) -> None:
        """End the call as rejected by the provider."""


# Starts the record of a call, given the name of its API, its reader and its request.
BeginCall = Callable[[str, type[UsageReader] | None, RequestFields], SocketCall]


class SocketProtocol:
    """Follows the messages of one WebSocket, and begins and ends a call for each response.

    Messages that cannot be understood are skipped. A call that is left open has missing usage.
    """

    def __init__(self, begin: BeginCall, model: str | None) -> None:
        self._begin = begin
        self._model = model

    def opened(self) -> None:
        """Called when the provider has accepted the connection."""

    def from_caller(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._sent(message)

    def from_provider(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._received(message)

    def _sent(self, message: bytes) -> None:
        """Begin the call that this message asks for, before the message is sent."""

    def _received(self, message: bytes) -> None:
        """Pass a message from the provider to the call that it belongs to."""


class UnknownSocket(SocketProtocol):
    """A protocol that cannot be read. The whole connection is one call of unknown cost."""

    def opened(self) -> None:
        self._begin("unknown", None, RequestFields(self._model))
