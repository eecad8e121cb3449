"""The verdict on a reply: what it used, and how sure that is."""

from contextlib import suppress

import msgspec

from tokenbook.model.usage import Usage, UsageStatus
from tokenbook.wire.counts import InvalidCounts, NoCounts
from tokenbook.wire.decoding import BAD_JSON
from tokenbook.wire.format import Format
from tokenbook.wire.names import short_name
from tokenbook.wire.stated_cost import stated_cost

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


class Part(msgspec.Struct, frozen=True, gc=False):
    """A reply that was found inside another."""

    api: str
    reading: UsageResult


def reading_of(known: Format, damage: str | None = None) -> UsageResult:
    status, note, usage, raw_usage = _judge(known, damage)
    stated = assumption = None
    if raw_usage and (known.raw_cost or "cost" in raw_usage):
        with suppress(ArithmeticError, *BAD_JSON):
            stated, assumption = stated_cost(known.scene.provider, known.raw_usage, known.raw_cost)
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


def _why_absent(known: Format) -> str:
    return known.no_usage_note if known.complete else "the stream ended before its usage"


def _judge(known: Format, damage: str | None) -> tuple[UsageStatus, str | None, Usage, str | None]:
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
    doubt = damage or unfinished or usage.unproved
    return "partial" if doubt else "final", doubt, usage, raw_usage
