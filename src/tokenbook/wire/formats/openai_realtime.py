"""The replies inside OpenAI's Realtime and Live sockets."""

from typing import Any

import msgspec

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import Count, InvalidCounts, Seconds, whole_seconds
from tokenbook.wire.decoding import ABSENT, decode, raw_or_none
from tokenbook.wire.formats.openai_media import MEDIA_COUNTS, media_usage
from tokenbook.wire.usage_reader import UsageReader


class _Subject(msgspec.Struct, gc=False):
    id: Any = None
    model: Any = None
    status: Any = None
    usage: msgspec.Raw = ABSENT


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    event_id: Any = None
    response: _Subject | None = None
    session: _Subject | None = None
    reason: Any = None
    usage: msgspec.Raw = ABSENT


class _Time(msgspec.Struct, gc=False):
    seconds: Seconds
    paused_seconds: Count | None = None
    video_seconds: Count | None = None


_EVENT = msgspec.json.Decoder(_Event)
_TIME = msgspec.json.Decoder(_Time, strict=False)


class RealtimeReader(UsageReader):
    """One response, or one transcription of the caller's audio."""

    def matters(self, block: bytes) -> object:
        return not self.has_output or b'"response.done"' in block

    def read_whole(self, body: bytes) -> None:
        event = decode(_EVENT, body)
        self.has_output = self.has_output or event.type.endswith(".delta")
        if event.response:
            self.response_id = event.response.id
        if event.type == "response.done" and event.response:
            self.raw_usage, self.finish_reason = (
                raw_or_none(event.response.usage),
                event.response.status,
            )
            self.ended = self.complete = True
        elif event.type.endswith("transcription.completed"):
            self.raw_usage, self.response_id = raw_or_none(event.usage), event.event_id
            self.ended = self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        return media_usage(MEDIA_COUNTS.decode(raw_usage))


class LiveSessionReader(UsageReader):
    """A whole session, billed by time. Its counts are running totals."""

    def read_whole(self, body: bytes) -> None:
        event = decode(_EVENT, body)
        if event.session:
            self.response_id = event.session.id or self.response_id
            self.model = event.session.model or self.model
        self.raw_usage = raw_or_none(event.usage) or self.raw_usage
        if event.type == "session.closed":
            self.finish_reason = event.reason
            self.ended = self.complete = event.usage != ABSENT

    def usage(self, raw_usage: bytes) -> Usage:
        time = _TIME.decode(raw_usage)
        seconds, paused = whole_seconds(time.seconds), time.paused_seconds or 0
        if paused > seconds:
            raise InvalidCounts(f"{paused} paused seconds cannot be part of {seconds} seconds")
        by_kind = {"audio": seconds - paused, "paused_audio": paused, "video": time.video_seconds}
        return Usage(tuple(UsageItem(kind, count) for kind, count in by_kind.items() if count))
