"""What a wire format must do: say which events matter, read them, and do its own sums."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar

import msgspec

from tokenbook.model.usage import Usage, UsageStatus
from tokenbook.wire.counts import InvalidCounts, NoCounts
from tokenbook.wire.decoding import BAD_JSON, short_name
from tokenbook.wire.framing import Framing
from tokenbook.wire.request import UNREAD, RequestFields
from tokenbook.wire.stated_cost import stated_cost


class ResponseContext(msgspec.Struct, frozen=True, gc=False):
    """What is known of a reply apart from its body."""

    provider: str = "openai"
    path: str = ""
    request: RequestFields = UNREAD
    # Must answer to lower-case names.
    headers: Mapping[str, str] = {}


# As `expires_ms`: at the time of this request, which a reader does not know.
ENDS_NOW = -1


class UsageReader(ABC):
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
    parts: "list[NestedResult] | None" = None

    def __init__(self, scene: ResponseContext) -> None:
        self.context = scene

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


MAX_USAGE_BYTES = 2**20
NO_USAGE = Usage()


class UsageResult(msgspec.Struct, frozen=True, gc=False):
    """What a reply has said so far."""

    usage_status: UsageStatus
    note: str | None = None
    usage: Usage = NO_USAGE
    raw_usage: str | None = None
    model: str | None = None
    response_id: str | None = None
    tier: str | None = None
    region: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    created: object = None
    expires_ms: int | None = None
    stated_nanos: int | None = None
    assumption: str | None = None


class NestedResult(msgspec.Struct, frozen=True, gc=False):
    """A reply that was found inside another."""

    api: str
    reading: UsageResult


def usage_result(known: UsageReader, damage: str | None = None) -> UsageResult:
    status, note, usage, raw_usage = _judge(known, damage)
    stated = assumption = None
    if raw_usage and (known.raw_cost or "cost" in raw_usage):
        with suppress(ArithmeticError, *BAD_JSON):
            stated, assumption = stated_cost(
                known.context.provider, known.raw_usage, known.raw_cost
            )
        if stated is not None and status == "missing":
            # A price with no counts, as for an image, is all the usage that there is.
            status, note = ("final", None) if known.complete else ("partial", note)
    return UsageResult(
        status,
        note,
        usage,
        raw_usage,
        short_name(known.model),
        short_name(known.response_id),
        known.tier,
        known.region,
        short_name(known.finish_reason),
        known.error,
        known.created,
        known.expires_ms,
        stated,
        assumption or (usage.assumption if stated is None else None),
    )


def _why_absent(known: UsageReader) -> str:
    return known.no_usage_note if known.complete else "the stream ended before its usage"


def _judge(
    known: UsageReader, damage: str | None
) -> tuple[UsageStatus, str | None, Usage, str | None]:
    if known.running:
        return "pending", known.pending_note, NO_USAGE, None
    if known.raw_usage is None:
        return "missing", damage or _why_absent(known), NO_USAGE, None
    if len(known.raw_usage) > MAX_USAGE_BYTES:
        return "invalid", "the usage object is too large to be true", NO_USAGE, None
    raw_usage = None
    try:
        raw_usage = msgspec.json.format(known.raw_usage, indent=-1).decode()
        usage = known.usage(known.raw_usage)
    except NoCounts:
        return "missing", damage or _why_absent(known), NO_USAGE, raw_usage
    except InvalidCounts as error:
        return "invalid", str(error), error.unaffected, raw_usage
    except BAD_JSON as error:
        return "invalid", str(error), NO_USAGE, raw_usage
    unfinished = None if known.complete else "the stream ended before its last counts"
    doubt = damage or unfinished or usage.lower_bound_reason
    return "partial" if doubt else "final", doubt, usage, raw_usage
