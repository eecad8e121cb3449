"""Reads one reply as its bytes pass: decompression, then framing, then its format."""

import logging

import msgspec

from tokenbook.core.usage import Usage, UsageStatus
from tokenbook.wire.compression import Decompressor, Undecodable, decompressor_for
from tokenbook.wire.counts import InvalidCounts, NoCounts
from tokenbook.wire.decoding import BAD_JSON, short_name
from tokenbook.wire.format import Format
from tokenbook.wire.framing import Framing, JsonArray, ServerSentEvents

MAX_BODY_BYTES = 256 * 2**20
MAX_USAGE_BYTES = 2**20
NO_USAGE = Usage()

log = logging.getLogger(__name__)


class Reading(msgspec.Struct, frozen=True, gc=False):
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


class ReplyReader:
    """Takes bytes cut anywhere. Bad input is noted for `reading`, never raised."""

    def __init__(
        self, wire_format: Format, content_encoding: str | None = None, withhold_usage: bool = False
    ) -> None:
        self.format = wire_format
        # Counts the events that may have changed the reading.
        self.events_read = 0
        self._framing: Framing | None = None
        self._document: bytearray | None = None
        self._unread_counts: bytes | None = None
        self._damage: str | None = None
        self._gave_up = False
        self._decompressor: Decompressor | None = None
        if content_encoding:
            try:
                self._decompressor = decompressor_for(content_encoding, MAX_BODY_BYTES)
            except Undecodable as error:
                self._give_up(error)
        # If set, what `feed` returns is the decompressed reply, less its usage-only event.
        self.rewrites = withhold_usage and not self._gave_up

    @property
    def is_stream(self) -> bool:
        return self._framing is not None and self.format.streams

    def feed(self, chunk: bytes) -> bytes:
        """Read the next bytes, and return the ones to pass on.

        Raises Undecodable only if it `rewrites` and cannot decompress, leaving nothing to pass on.
        """
        data = chunk
        if self._decompressor and (self.rewrites or not self._gave_up):
            try:
                data = self._decompressor.feed(chunk)
            except Undecodable as error:
                self._give_up(error)
                if self.rewrites:
                    raise
        if not self._gave_up:
            try:
                framing = self._framing
                data = (
                    self._read_block(framing, framing.feed(data)) if framing else self._begin(data)
                )
            except Undecodable as error:
                data = self._give_up(error) + data
        return data if self.rewrites else chunk

    def close(self, cut: bool) -> bytes:
        """Learn that no more will come, and return any bytes that were held back."""
        rest = b""
        if self._document is not None:
            document, self._document = bytes(self._document), None
            self._read(document, whole=True)
        elif self._framing:
            # A last event may lack its blank line; one that was cut short will not decode.
            rest = self._read_block(self._framing, self._framing.rest())
            if not cut:
                self.format.read_end()
        return rest if self.rewrites else b""

    def _begin(self, data: bytes) -> bytes:
        """Until the reply turns out to be a stream, collect it as one document."""
        if self._document is None:
            # Told by content, as replies are often recorded without their content type.
            first = data[:1] if data[:1].strip() else data.lstrip()[:1]
            if not first:
                return data
            if first != b"{":
                framing = self._framing = JsonArray() if first == b"[" else ServerSentEvents()
                return self._read_block(framing, framing.feed(data))
            self._document = bytearray()
        if len(self._document) + len(data) > MAX_BODY_BYTES:
            raise Undecodable("the reply is too large to read")
        self._document += data
        return data

    def _read_block(self, framing: Framing, block: bytes) -> bytes:
        wire_format = self.format
        if not wire_format.matters(block):
            if wire_format.running_counts and wire_format.running_counts in block:
                self._unread_counts = block
            return block
        kept = []
        for event in framing.events(block):
            if not wire_format.matters(event):
                self._read_block(framing, event)
            elif payload := framing.payload(event):
                self._read_latest_counts()
                self._read(payload, whole=False)
                if wire_format.usage_only:
                    continue
            kept.append(event)
        return b"".join(kept) if self.rewrites else block

    def _read_latest_counts(self) -> None:
        block, self._unread_counts = self._unread_counts, None
        if block and self._framing and (sign := self.format.running_counts):
            latest = [event for event in self._framing.events(block) if sign in event][-1]
            self._read(self._framing.payload(latest), whole=False)

    def _read(self, data: bytes, whole: bool) -> None:
        self.events_read += 1
        try:
            if whole:
                self.format.read_whole(data)
            else:
                self.format.read_event(data)
        except BAD_JSON:
            self._damage = "the reply is damaged or cut short"
        except Exception:
            log.exception("A reply could not be read; its call is marked.")
            self._damage = "tokenbook failed to read the reply"

    def _give_up(self, reason: Undecodable) -> bytes:
        self._read_latest_counts()
        held = self._framing.rest() if self._framing else b""
        self._gave_up, self._damage = True, str(reason)
        self._framing = self._document = None
        return held

    def reading(self) -> Reading:
        self._read_latest_counts()
        known = self.format
        status, note, usage, raw_usage = self._judge()
        return Reading(
            status,
            note,
            usage,
            raw_usage,
            short_name(known.model),
            short_name(known.response_id),
            short_name(known.tier),
            known.region,
            short_name(known.finish_reason),
            known.error,
        )

    def _judge(self) -> tuple[UsageStatus, str | None, Usage, str | None]:
        known = self.format
        if known.running:
            return "pending", "the job has not finished", NO_USAGE, None
        absent = self._damage or (
            "the reply has no usage" if known.complete else "the stream ended before its usage"
        )
        if known.raw_usage is None:
            return "missing", absent, NO_USAGE, None
        if len(known.raw_usage) > MAX_USAGE_BYTES:
            return "invalid", "the usage object is too large to be true", NO_USAGE, None
        raw_usage = None
        try:
            raw_usage = msgspec.json.format(known.raw_usage, indent=-1).decode()
            usage = known.usage(known.raw_usage)
        except NoCounts:
            return "missing", absent, NO_USAGE, raw_usage
        except (InvalidCounts, *BAD_JSON) as error:
            return "invalid", str(error), NO_USAGE, raw_usage
        unfinished = None if known.complete else "the stream ended before its last counts"
        doubt = self._damage or unfinished or usage.unproved
        return "partial" if doubt else "final", doubt, usage, raw_usage
