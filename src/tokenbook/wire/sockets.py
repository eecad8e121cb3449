"""The interface for finding the calls in a WebSocket. Each format implements its own protocol."""

from abc import ABC, abstractmethod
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


class BeginCall(Protocol):
    """Starts the record of a call, given the name of its API."""

    def __call__(
        self, api: str, reader: type[UsageReader] | None, request: RequestFields
    ) -> SocketCall: ...


class SocketProtocol(ABC):
    """Follows the messages of one WebSocket, and begins and ends a call for each response.

    Messages that cannot be understood are skipped. A call that is left open has missing usage.
    """

    def __init__(self, begin: BeginCall, model: str | None) -> None:
        self._begin = begin
        self._model = model

    def opened(self) -> None:  # noqa: B027
        """Called when the provider has accepted the connection."""

    def from_caller(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._sent(message)

    def from_provider(self, message: bytes) -> None:
        with suppress(*BAD_JSON):
            self._received(message)

    def _sent(self, message: bytes) -> None:  # noqa: B027
        """Begin the call that this message asks for, before the message is sent."""

    @abstractmethod
    def _received(self, message: bytes) -> None: ...


class UnknownSocket(SocketProtocol):
    """A protocol that cannot be read. The whole connection is one call of unknown cost."""

    def opened(self) -> None:
        self._begin("unknown", None, RequestFields(self._model))

    def _received(self, message: bytes) -> None:
        pass
