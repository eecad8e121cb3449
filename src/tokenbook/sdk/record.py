"""`tokenbook.record`: books a reply that the program already has."""

from datetime import datetime

from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.merge import merge
from tokenbook.sdk import instrument
from tokenbook.sdk.given import records_of
from tokenbook.sdk.process import Bookkeeper, books_of
from tokenbook.sdk.program_tags import tags_of_program


def record(
    response: object,
    *,
    provider: str | None = None,
    model: str | None = None,
    batch: bool = False,
    pages: int | None = None,
    time: datetime | str | None = None,
    **tags: object,
) -> Call | None:
    """Book an SDK's response, its usage object, or a dict of either. Other keywords are tags.

    Returns None only for a failed result of a batch, which is not billed.
    Raises TokenbookError, naming the keyword to pass, if something cannot be known without it.
    """
    for name in tags.keys() & {"tier", "service_tier"}:
        raise InputError(
            f"{name}= would only be a tag, and would not change the price. Pass the whole "
            f"response, which names its tier, or use tokenbook.tags({name}=...) for a tag"
        )
    books = books_of(instrument.own_home())
    keeper = Bookkeeper(books)
    records = records_of(
        books.prices.book,
        response,
        tags_of_program(tags).over(keeper.tags),
        provider=provider,
        model=model,
        batch=batch,
        pages=pages,
        time=time,
    )
    if len(records) > 1:
        raise InputError("this is a whole batch job; record each of its results, with batch=True")
    if not records:
        return None
    keeper.append(records[0])
    return merge(map(books.as_booked, records), books.prices.reprice)[0].call
