"""The stored prompt and answer of a row, which may be under the id of any record merged into it."""

from collections.abc import Iterable

from tokenbook.ledger.bodies import BodyStore
from tokenbook.model.call import Call
from tokenbook.model.transcript import Transcript
from tokenbook.services.context import AppContext


def read_transcript(books: AppContext, call: Call) -> Transcript | None:
    """None unless one was stored and is within its retention period."""
    bodies = BodyStore(books.home, books.prices.settings.bodies)
    records = books.store.records([call.id]).values()
    return next(filter(None, map(bodies.read, records)), None)


def erase_bodies(books: AppContext, call_ids: Iterable[str]) -> int:
    """How many were deleted. Call it while the rows are there, as they name the merged records."""
    ids = set(call_ids)
    return BodyStore(books.home, books.prices.settings.bodies).erase(
        {*ids, *books.store.records(ids)}
    )
