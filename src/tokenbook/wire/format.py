"""What a wire format must do: say which events matter, read them, and do its own sums."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tokenbook.core.usage import STANDARD_TIER, Usage

_TIERS = {
    "auto": None,
    "unspecified": None,
    "default": STANDARD_TIER,
    "on_demand": STANDARD_TIER,
    "provisioned_throughput": "provisioned",
}


def tier_named(spelling: object) -> str | None:
    """One name for a tier, whichever way the provider spells it."""
    if not spelling or not isinstance(spelling, str):
        return None
    name = spelling.lower()
    for prefix in ("service_tier_", "traffic_type_", "on_demand_"):
        name = name.removeprefix(prefix)
    return _TIERS.get(name, name)


def error_name(error: Any) -> str:
    """The kind of an error. Never its message, which can quote a key or a prompt."""
    for field in ("status", "code", "type"):
        name = error.get(field) if isinstance(error, dict) else None
        if isinstance(name, str) and name.isidentifier() and len(name) <= 40:
            return name
    return "error"


class Format(ABC):
    """The state of one reply. The attributes are what has been learned of it so far."""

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
    has_output = False
    # The counts are the provider's last word.
    complete = False
    # The stream's terminal event has come, be it a success or a failure.
    ended = False
    # A job that goes on at the provider, whatever becomes of this reply.
    running = False
    # The event just read holds usage and nothing for the caller.
    usage_only = False

    def matters(self, block: bytes) -> object:
        """Whether any of these events can change what is known. Runs on every chunk."""
        return True

    @abstractmethod
    def read_whole(self, body: bytes) -> None:
        """Read a reply that is one JSON document."""

    def read_event(self, data: bytes) -> None:
        """Read one event of a stream."""
        self.read_whole(data)

    def read_end(self) -> None:  # noqa: B027
        """Learn that the stream was not cut."""

    @abstractmethod
    def usage(self, raw_usage: bytes) -> Usage:
        """Do the sums. May raise InvalidCounts, NoCounts or msgspec's ValidationError."""
