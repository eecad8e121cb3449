"""Reads what a tracked program sent. Only its account of the call is kept: never a price."""

from operator import attrgetter

import msgspec
from msgspec.structs import replace

from tokenbook.keys.key import PREFIX, SECRET
from tokenbook.metering.tags import tags_from
from tokenbook.model.call import BILLED, FIRST_RESULT, STARTED, TOKEN_FIELDS, Call
from tokenbook.model.errors import InputError
from tokenbook.model.money import EXACT_JSON
from tokenbook.model.periods import DAY_MS, call_time_ms
from tokenbook.model.usage import Ceiling
from tokenbook.providers.registry import PROVIDERS
from tokenbook.remote.attribute import tags_of, with_tags
from tokenbook.wire.decoding import BAD_JSON

MAX_RECORD_BYTES = 2**18
MAX_TEXT_LENGTH = 2048
MAX_LINES = 256
# Storage is counted in token-seconds. Below these, the ledger's sums stay within 64 bits.
MAX_COUNT, MAX_QUANTITY = 10**10, 10**14
MAX_CALL_NANOS = 10_000 * 10**9

_SOURCES = ("track", "record")
_STATE_A_PRICE = ("openrouter", "xai", "perplexity", "venice")
_RECORD = msgspec.json.Decoder(Call)
_counts = attrgetter(*TOKEN_FIELDS, "latency_ms", "first_token_ms", "attempt", "status", "revision")
_times = attrgetter("time_ms", "price_time_ms", "expires_ms")
# fmt: off
_texts = attrgetter(
    "id", "provider", "account", "api", "endpoint", "client", "model", "response_id", "request_id",
    "error", "finish_reason", "tier", "region", "usage_note", "assumption", "asked_model",
    "completion_window", "mode",
)
# fmt: on


def vetted(raw: msgspec.Raw, time_ms: int) -> Call:
    """Raises InputError. The record has yet to be stamped and priced."""
    if len(raw) > MAX_RECORD_BYTES:
        raise InputError(f"it is larger than {MAX_RECORD_BYTES // 1024} KB")
    sent = bytes(raw)
    try:
        # Not refused: a tag may be an end user's text, who could then keep calls off the book.
        record = _RECORD.decode(
            SECRET.sub("[key]", sent.decode()) if PREFIX.encode() in sent else sent
        )
        if record.raw_usage_json is not None:
            EXACT_JSON.decode(record.raw_usage_json)
    except (*BAD_JSON, ArithmeticError):
        raise InputError(
            "it is not a call's record. Give the program the server's version"
        ) from None
    _check(record, time_ms)
    may_state = record.provider in _STATE_A_PRICE or record.provider not in PROVIDERS
    return replace(
        with_tags(record, tags_from(tags_of(record).as_dict())),
        recorded_ms=time_ms,
        # The rates of any other day might be lower.
        price_time_ms=record.price_time_ms and record.time_ms,
        stated_nanos=record.stated_nanos if may_state else None,
        billing=BILLED,
        repriced=0,
        prefixes=None,
    )


def _check(record: Call, time_ms: int) -> None:
    lines = record.charges
    is_start = record.revision == STARTED and record.usage_status == "pending" and not lines
    if record.source not in _SOURCES or not (is_start or record.revision >= FIRST_RESULT):
        raise InputError("it is not of a tracked call")
    if any(ms is not None and call_time_ms(ms) != ms for ms in _times(record)):
        raise InputError("its time is not that of a call")
    if record.time_ms > time_ms + DAY_MS:
        raise InputError("its time is in the future. Set the program's clock")
    texts = (*_texts(record), *(text for line in lines for text in (line.model, line.kind)))
    if any(text and (len(text) > MAX_TEXT_LENGTH or "\0" in text) for text in texts):
        raise InputError("a name in it is too long, or not text")
    if not (
        len(lines) <= MAX_LINES
        and _are_within(MAX_COUNT, *_counts(record), *(line.context_tokens for line in lines))
        and _are_within(MAX_QUANTITY, *(line.quantity for line in lines))
        and _are_within(MAX_CALL_NANOS, record.stated_nanos)
    ):
        raise InputError("a count in it is negative or too large")


def check_ceiling(ceiling: Ceiling) -> None:
    counts = (n for bound in ceiling.bounds for n in (bound.quantity, bound.context_tokens))
    if not _are_within(MAX_QUANTITY**2, *counts):
        raise InputError("a count in it is negative or too large")


def _are_within(most: int, *numbers: int | None) -> bool:
    return all(number is None or 0 <= number <= most for number in numbers)
