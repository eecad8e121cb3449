"""`tokenbook.record`: books a reply that the program already has."""

import json
import os
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from numbers import Integral
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbook.metering.finished import mark_estimated
from tokenbook.metering.response_only import (
    CallContext,
    Overrides,
    ResponseOnlyMeter,
    UnknownResponse,
    reject_framework_usage,
)
from tokenbook.metering.tags import Tags
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.merge import merge
from tokenbook.model.periods import now_ms, parse_call_time_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.registry import model_maker
from tokenbook.sdk import instrument
from tokenbook.sdk.process import CallSink, tracker_state
from tokenbook.sdk.tag_scope import parse_program_tags
from tokenbook.wire.decoding import BAD_JSON, EMPTY_OBJECT, LazyObject
from tokenbook.wire.formats.bedrock import CONVERSE, INVOKE_MODEL
from tokenbook.wire.recognition import unwrap_response, wrap_bare_usage

_ONLY_USAGE = "only the usage was given, so a tier or tool fees outside it are not seen"
_HEADER_WRITES = "Bedrock's headers give no lifetime for cache writes, so 5 minutes is taken"


def build_records(
    book: PriceBook,
    response: object,
    tags: Tags,
    *,
    provider: str | None = None,
    model: str | None = None,
    batch: bool = False,
    pages: int | None = None,
    time: object = None,
) -> list[Call]:
    """One record for a reply or its usage. Nothing is stored.

    A batch's failed result gives none. A job with its results inside gives one for each, and one
    with the status `settled` for itself. Raises InputError, naming the keyword to pass if any.
    """
    if not all(isinstance(name, str | None) for name in (provider, model)):
        raise InputError("provider= and model= take names, as text")
    meter = _meter(book, Overrides(provider, model, bool(batch), pages))
    occasion = CallContext(_new_name, tags, _headers(response), _stated_time(time), now_ms())
    try:
        if "x-amzn-bedrock-input-token-count" in occasion.headers and _has_unread_body(response):
            call = meter.record(INVOKE_MODEL, EMPTY_OBJECT, occasion)
            return [mark_estimated(book, call, _HEADER_WRITES) if call.cache_write_tokens else call]
        given = _shape_of(response)
        try:
            return meter.records(given, occasion)
        except UnknownResponse:
            maker, package = model_maker(model or ""), type(response).__module__.partition(".")[0]
            makers = provider, maker.name if maker else None, package
            return [_record_of_usage(meter, given, occasion, makers, response)]
    except (*BAD_JSON, TypeError):
        raise _unreadable(response) from None


@lru_cache(maxsize=32)
def _meter(book: PriceBook, told: Overrides) -> ResponseOnlyMeter:
    return ResponseOnlyMeter(book, "record", told, "{}=")


def _record_of_usage(
    meter: ResponseOnlyMeter,
    given: LazyObject,
    occasion: CallContext,
    makers: tuple[str | None, ...],
    response: object,
) -> Call:
    if given.inner("metadata").inner("usage").has("inputTokens"):  # The end of a Converse stream.
        return meter.record(CONVERSE, given.inner("metadata"), occasion)
    usage = unwrap_response(given)
    found = wrap_bare_usage(usage, makers)
    if found is None:
        raise _unreadable(response)
    call = meter.record(*found, occasion)
    reject_framework_usage(call, usage)
    return replace(call, usage_note=call.usage_note or _ONLY_USAGE)


def _shape_of(response: object) -> LazyObject:
    if isinstance(response, str | bytes):
        return LazyObject(response.encode() if isinstance(response, str) else response)
    fields = _plain(response)
    try:
        return LazyObject(_ENCODER.encode(fields))
    except UnicodeEncodeError:  # An answer that was cut in the middle of an emoji.
        return LazyObject(json.dumps(msgspec.to_builtins(fields, enc_hook=_plain)).encode())


def _plain(value: Any) -> object:
    """An SDK's object as the fields that its reply had. Anything else cannot hold usage."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_unset=True, warnings=False)
    # google-genai gives a name that it does not know as a subclass of str; numpy has its own ints.
    if isinstance(value, str):
        return str.__str__(value)
    return int(value) if isinstance(value, Integral) else None


_ENCODER = msgspec.json.Encoder(enc_hook=_plain, decimal_format="number")


def _headers(response: object) -> dict[str, str]:
    """What the SDK has kept of the reply's headers, less those that describe its bytes."""
    if isinstance(response, Mapping):
        metadata = response.get("ResponseMetadata")
        kept = metadata.get("HTTPHeaders") if isinstance(metadata, Mapping) else None
    elif request_id := getattr(response, "_request_id", None):
        kept = {"x-request-id": request_id}
    else:
        kept = getattr(getattr(response, "sdk_http_response", None), "headers", None)
    pairs = kept.items() if isinstance(kept, Mapping) else ()
    lowered = {str(name).lower(): str(value) for name, value in pairs}
    return {name: value for name, value in lowered.items() if not name.startswith("content-")}


def _has_unread_body(response: object) -> bool:
    """InvokeModel's body can be read only once, and that is for the program to do."""
    return isinstance(response, Mapping) and "body" in response


def _stated_time(time: object) -> int | None:
    time_ms = parse_call_time_ms(time)
    if time is not None and time_ms is None:
        raise InputError(
            f"time={repr(time)[:60]} is not a call's time with its time zone; "
            "pass a datetime that has one, text like 2026-12-20T12:00:00Z, or Unix time"
        )
    return time_ms


def _new_name() -> str:
    return os.urandom(12).hex()


def _unreadable(response: object) -> InputError:
    return InputError(
        f"this {type(response).__name__} is not a provider's response or its usage. For a stream, "
        "pass its final message; for an HTTP response, its JSON"
    )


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
    books = tracker_state(instrument.tracked_home())
    keeper = CallSink(books)
    records = build_records(
        books.prices.book,
        response,
        parse_program_tags(tags).over(keeper.tags),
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
    return merge(map(books.as_stored, records), books.prices.reprice)[0].call
