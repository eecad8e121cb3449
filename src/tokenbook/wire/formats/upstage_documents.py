"""Upstage's Document Parse and OCR, which are billed by the page."""

from typing import Any

import msgspec

from tokenbook.core.usage import Item, Usage
from tokenbook.wire.counts import Count, InvalidCounts, NoCounts
from tokenbook.wire.decoding import ABSENT, decode, present
from tokenbook.wire.format import Format


class _Reply(msgspec.Struct, rename="camel", gc=False):
    model: Any = None
    model_version: Any = None
    usage: msgspec.Raw = ABSENT
    num_billed_pages: msgspec.Raw = ABSENT


class _Pages(msgspec.Struct, rename="camel", gc=False):
    pages: Count | None = None
    num_billed_pages: Count | None = None
    # Page numbers, not counts.
    standard: list[int] | None = None
    enhanced: list[int] | None = None


_REPLY = msgspec.json.Decoder(_Reply)
_PAGES = msgspec.json.Decoder(_Pages, strict=False)


class Documents(Format):
    streams = False

    def read_whole(self, body: bytes) -> None:
        reply = decode(_REPLY, body)
        self.model = reply.model or reply.model_version
        self.raw_usage = present(reply.usage)
        if self.raw_usage is None and (billed := present(reply.num_billed_pages)):
            self.raw_usage = b'{"numBilledPages":%b}' % billed  # OCR has no usage object.
        self.complete = True

    def usage(self, raw_usage: bytes) -> Usage:
        counts = _PAGES.decode(raw_usage)
        pages = counts.num_billed_pages if counts.pages is None else counts.pages
        enhanced = len(counts.enhanced or ())
        listed = enhanced + len(counts.standard or ())
        if pages is None and not listed:
            raise NoCounts
        pages = listed if pages is None else pages
        if listed > pages:
            raise InvalidCounts(f"{listed} pages by mode cannot be part of {pages} pages")
        by_kind = {"page": pages - enhanced, "page_enhanced": enhanced}
        return Usage(
            tuple(Item(kind, count) for kind, count in by_kind.items() if count),
            assumption="pages of unstated mode are taken as standard"
            if 0 < listed < pages
            else None,
        )
