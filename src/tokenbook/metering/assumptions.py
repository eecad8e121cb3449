"""Marks a cost that rests on something which only the request could have told."""

from msgspec.structs import replace

from tokenbook.model.call import Call
from tokenbook.pricing.book import PriceBook

_GLOBAL = "the region is not known, and the global endpoint's price is taken"


def mark_estimated(book: PriceBook, call: Call, assumption: str) -> Call:
    return book.reprice(
        replace(call, assumption="; ".join(filter(None, (call.assumption, assumption))))
    )


def with_unknown_region_marked(book: PriceBook, call: Call) -> Call:
    """On Vertex a regional endpoint is the usual one, and costs more for recent models."""
    if call.provider != "vertex" or call.region:
        return call
    regional = book.reprice(replace(call, region="us-central1"))
    return call if regional.cost_nanos == call.cost_nanos else mark_estimated(book, call, _GLOBAL)
