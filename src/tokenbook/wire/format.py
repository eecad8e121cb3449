"""What a wire format must do: say which events matter, read them, and do its own sums."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

import msgspec

from tokenbook.model.usage import Usage
from tokenbook.wire.counts import NoCounts
from tokenbook.wire.framing import Framing
from tokenbook.wire.request import UNREAD, Request

if TYPE_CHECKING:
    from tokenbook.wire.reading import Part


class ResponseContext(msgspec.Struct, frozen=True, gc=False):
    """What is known of a reply apart from its body."""

    provider: str = "openai"
    path: str = ""
    request: Request = UNREAD
    # Must answer to lower-case names.
    headers: Mapping[str, str] = {}


# As `expires_ms`: at the time of this request, which a reader does not know.
ENDS_NOW = -1


class Format(ABC):
    """The state of one reply. The attributes are what has been learned of it so far."""

    # Set where the reply's first byte does not tell.
    framing: type[Framing] | None = None
    # False where there is no terminal event to wait for.
    streams: ClassVar[bool] = True
    # The sign of an event with running counts: of those in a row, only the last is decoded.
    running_counts: ClassVar[bytes | None] = None

    model: str | None = None
    response_id: str | None = None
    created: object = None
    tier: str | None = None
    region: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    raw_usage: bytes | None = None
    # A price that the host states outside its usage object.
    raw_cost: bytes | None = None
    expires_ms: int | None = None
    has_output = False
    # The counts are the provider's last word.
    complete = False
    # The stream's terminal event has come, be it a success or a failure.
    ended = False
    # A job that goes on at the provider, whatever becomes of this reply.
    running = False
    # The event just read holds usage and nothing for the caller.
    usage_only = False
    # Why there is no usage, if the reply is whole and has none.
    no_usage_note = "the reply has no usage"
    pending_note = "the job has not finished"
    # Other replies found inside this one and not yet taken, as in a batch's results.
    parts: "list[Part] | None" = None

    def __init__(self, scene: ResponseContext) -> None:
        self.scene = scene

    def matters(self, block: bytes) -> object:
        """Whether any of these events can change what is known. Runs on every chunk."""
        return True

    @abstractmethod
    def read_whole(self, body: bytes) -> None:
        """Read a reply that is one JSON document."""

    def read_event(self, data: bytes) -> None:
        """Read one event of a stream."""
        self.read_whole(data)

    def read_end(self, cut: bool) -> None:  # noqa: B027
        """Learn that no more will come, and whether that is because the reply was cut."""

    def usage(self, raw_usage: bytes) -> Usage:
        """Do the sums. May raise InvalidCounts, NoCounts or msgspec's ValidationError."""
        raise NoCounts
