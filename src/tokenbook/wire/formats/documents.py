"""What is billed by the page: Upstage's Parse, OCR, Extract and Classify, and Mistral's OCR."""

from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.model.usage import Usage, UsageItem
from tokenbook.wire.counts import Count, InvalidCounts, NoCounts
from tokenbook.wire.decoding import ABSENT, decode, raw_or_none
from tokenbook.wire.formats.openai_chat import ChatReader
from tokenbook.wire.usage_reader import UsageReader

# Pages whose mode the reply does not give. They are priced by the mode that was asked for.
_ANY_MODE = "page_any_mode"


class _Reply(msgspec.Struct, gc=False):
    model: Any = None
    model_version: Any = msgspec.field(default=None, name="modelVersion")
    usage: msgspec.Raw = ABSENT
    usage_info: msgspec.Raw = ABSENT
    billed_pages: msgspec.Raw = msgspec.field(default=ABSENT, name="numBilledPages")


class _Job(msgspec.Struct, gc=False):
    id: Any = None
    request_id: Any = None
    model: Any = None
    status: Any = None
    total_pages: msgspec.Raw = ABSENT
    completed_pages: msgspec.Raw = ABSENT


class _Pages(msgspec.Struct, gc=False):
    pages: Count | None = None
    billed_pages: Count | None = msgspec.field(default=None, name="numBilledPages")
    pages_processed: Count | None = None
    total_pages: Count | None = None
    completed_pages: Count | None = None
    # Page numbers, not counts.
    standard: list[int] | None = None
    enhanced: list[int] | None = None


_REPLY = msgspec.json.Decoder(_Reply)
_JOB = msgspec.json.Decoder(_Job)
_PAGES = msgspec.json.Decoder(_Pages, strict=False)


def _items(by_kind: dict[str, int]) -> tuple[UsageItem, ...]:
    return tuple(UsageItem(kind, count) for kind, count in by_kind.items() if count)


class DocumentsReader(UsageReader):
    streams = False

    def read_whole(self, body: bytes) -> None:
        reply = decode(_REPLY, body)
        self.model = reply.model or reply.model_version
        self.raw_usage = raw_or_none(reply.usage) or raw_or_none(reply.usage_info)
        if self.raw_usage is None and (billed := raw_or_none(reply.billed_pages)):
            self.raw_usage = b'{"numBilledPages":%b}' % billed  # Upstage's OCR has no usage object.
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _PAGES.decode(raw_usage)
        standard, enhanced = len(counts.standard or ()), len(counts.enhanced or ())
        listed = standard + enhanced
        stated = counts.pages, counts.billed_pages, counts.pages_processed, listed or None
        pages = next((count for count in stated if count is not None), None)
        if pages is None:
            raise NoCounts
        if listed > pages:
            raise InvalidCounts(f"{listed} pages by mode cannot be part of {pages} pages")
        # Replies from before there were modes list none.
        has_modes = listed or (counts.pages and self.context.request.mode in ("enhanced", "auto"))
        if not has_modes:
            is_annotated = self.context.request.mode == "annotated"
            return Usage(_items({"page_annotated" if is_annotated else "page": pages}))
        return Usage(
            _items({"page": standard, "page_enhanced": enhanced, _ANY_MODE: pages - listed})
        )


class DocumentJobReader(UsageReader):
    """Asynchronous parsing: the submission, and each poll of it."""

    streams = False

    def read_whole(self, body: bytes) -> None:
        job = decode(_JOB, body)
        self.response_id, self.model = job.request_id or job.id, job.model
        self.complete = job.status in ("completed", "failed")
        self.running = not self.complete
        if self.complete:
            self.finish_reason, self.error = (
                job.status,
                "failed" if job.status == "failed" else None,
            )
            counts = {"total_pages": job.total_pages, "completed_pages": job.completed_pages}
            self.raw_usage = msgspec.json.encode(counts)

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _PAGES.decode(raw_usage)
        pages = counts.completed_pages
        if pages is None and not self.error:
            pages = counts.total_pages
        if pages is None:
            raise NoCounts
        assumption = "the finished pages of a failed job are taken to be billed"
        return Usage(_items({_ANY_MODE: pages}), assumption=assumption if self.error else None)


class ExtractionReader(ChatReader):
    """Its reply is shaped like chat and counts tokens, but it is billed by the page."""

    def usage(self, raw_usage: bytes) -> Usage:
        tokens = super().usage(raw_usage)
        if pages := self.context.request.pages:
            return replace(tokens, items=_items({_ANY_MODE: pages}), lower_bound_reason=None)
        unproved = "the upload's pages could not be counted; send them in x-tokenbook-pages"
        return replace(tokens, items=_items({"uncounted_document": 1}), lower_bound_reason=unproved)
