"""Marks a cost that rests on something which only the request could have told."""

import hashlib
from collections import Counter

from msgspec.structs import replace

from tokenbook.model.call import Call
from tokenbook.pricing.book import PriceBook


def digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def number_repeats(name: str, occurrences: Counter[str] | None, time_ms: int | None = None) -> str:
    """Another digest for each time that the same content comes again in one file."""
    if occurrences is None:
        return name
    # Led by the time, so that the counts of one batch lie together on disk.
    content = f"{time_ms or 0:x}{name}"
    times = occurrences[content] = occurrences[content] + 1
    return name if times == 1 else digest(f"{name} {times}".encode())


_GLOBAL = "the region is not known, and the global endpoint's price is taken"


def mark_estimated(book: PriceBook, call: Call, assumption: str) -> Call:
    return book.reprice(
        replace(call, assumption="; ".join(filter(None, (call.assumption, assumption))))
    )


def flag_unknown_region(book: PriceBook, call: Call) -> Call:
    """On Vertex a regional endpoint is the usual one, and costs more for recent models."""
    if call.provider != "vertex" or call.region:
        return call
    regional = book.reprice(replace(call, region="us-central1"))
    return call if regional.cost_nanos == call.cost_nanos else mark_estimated(book, call, _GLOBAL)
