"""`tokenbook.meter`: one exchange to priced calls, under the user's settings."""

import base64
import json
import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from tokenbook.config.home import HOME_VARIABLE, default_home
from tokenbook.config.logs import ErrorLogger
from tokenbook.config.settings import Settings
from tokenbook.metering.finished import (
    FinishedCall,
    digest,
    meter_finished,
    number_repeats,
    timed_id,
)
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.request_info import resolve_url
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import UNTAGGED, parse_tags
from tokenbook.model.call import DEFAULT_ACCOUNT, Call
from tokenbook.model.errors import InputError, LedgerError
from tokenbook.model.periods import parse_call_time_ms
from tokenbook.model.usage import SETTLED
from tokenbook.pricing.book import PriceBook
from tokenbook.pricing.current import CurrentPrices
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.request import (
    UNREAD,
    RequestFields,
    RequestWithPrompt,
    key_fingerprint,
    parse_page_count,
    read_form_or_json,
)
from tokenbook.wire.spec import ApiSpec


class RecordedExchange(msgspec.Struct, gc=False):
    url: str
    status: Annotated[int, msgspec.Meta(ge=100, le=599)]
    method: str = "POST"
    request: Any = None
    headers: dict[str, Any] | None = None
    body: str | dict[str, Any] | list[Any] | None = None
    body_base64: str | None = None
    time: Any = None
    tags: dict[str, Any] | None = None
    pages: Any = None


_EXCHANGE = msgspec.json.Decoder(RecordedExchange, strict=False)


def parse_exchange(given: str | bytes | Mapping[str, Any]) -> RecordedExchange:
    try:
        if isinstance(given, (str, bytes)):
            return decode(_EXCHANGE, given.encode() if isinstance(given, str) else given)
        return msgspec.convert(given, RecordedExchange, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not an exchange: {error}") from None
    except UnicodeError:
        raise InputError("this is not UTF-8 text; save the file again as UTF-8") from None
    except BAD_JSON as error:
        raise InputError(f"this is not one whole JSON object: {error}") from None


class ExchangeMeter:
    def __init__(
        self, book: PriceBook, fallback_account: str | None = None, home: Path | None = None
    ) -> None:
        """With no `fallback_account`, a record that cannot know its account says so.

        With no `home`, nothing is kept of a prompt.
        """
        self.book, self._fallback_account, self._home = book, fallback_account, home
        self._complaint = ErrorLogger(logging.getLogger(__name__))
        self._locate = lru_cache(maxsize=1024)(partial(resolve_url, book.settings.accounts()))

    def records(
        self, exchange: RecordedExchange, occurrences: Counter[str] | None = None
    ) -> list[Call]:
        """`occurrences` tells apart equal lines of one file that have no reply id."""
        address, _, query = exchange.url.partition("?")
        target = self._locate(exchange.method, address)
        endpoint = target.endpoint
        if endpoint is None:
            return []
        headers = {name.lower(): str(value) for name, value in (exchange.headers or {}).items()}
        body = _body(exchange)
        if exchange.body is not None:
            headers.pop("content-encoding", None)  # Text has been decompressed already.
        request = _request(exchange, endpoint.spec)
        meter = ResponseMeter(self.book, target.provider, endpoint, request)
        usage = meter.read_whole(exchange.status, headers, body)

        time_ms: int | None
        if exchange.time is not None and exchange.time != "":
            time_ms, meter.trusts_reply_time = _parse_time(exchange.time), False
        else:
            time_ms = _header_time(headers["date"]) if "date" in headers else None
            time_ms = time_ms or parse_call_time_ms(usage.created)
        tags = parse_tags(exchange.tags) if exchange.tags else UNTAGGED
        # Of the content, not the line, so that a file saved again by another tool adds nothing.
        identity = target.provider.name, endpoint.path, exchange.status, time_ms, tags
        if target.provider.unique_id(usage.response_id, is_live=False):
            # The merge finds a reply that has an id; this need only differ for another record.
            said = usage.response_id, usage.raw_usage, usage.usage_status, usage.expires_ms
            name = digest(_encode((identity, said)))
        else:
            content = _encode((identity, exchange.request, headers), "deterministic")
            name = number_repeats(digest(content + body), occurrences, time_ms)
        call = FinishedCall(timed_id(name, time_ms), "import", meter, usage, time_ms, tags)
        call.account, call.region = target.account or self._fallback_account, target.region
        call.key = key_fingerprint(None, query) if query else None
        home, settings = self._home, self.book.settings.bodies
        if not (home and endpoint.creates and endpoint.spec.prompt):
            return meter_finished(self.book, call)

        sent = _request_bytes(exchange.request, endpoint.spec)
        if isinstance(prompted := endpoint.spec.read_request(sent), RequestWithPrompt):
            call.prefixes = prompt_storage(home).prefixes(prompted, settings)
        records = meter_finished(self.book, call)
        if settings.stores(tags.feature):
            from tokenbook.metering.transcripts import BodyRecording

            recording = BodyRecording(home, settings, endpoint, sent, {}, query)
            recording.add(body)
            with self._complaint.catching(LedgerError):  # The call is recorded anyway.
                recording.store(records[0], meter)
        return records


def _request(exchange: RecordedExchange, spec: ApiSpec) -> RequestFields:
    given = exchange.request
    if isinstance(given, dict):
        request = spec.request_from_dict(given)
    elif isinstance(given, str):
        request = spec.request_from_dict(read_form_or_json(given.encode(errors="replace")))
    else:
        request = UNREAD
    return (
        request
        if exchange.pages is None
        else replace(request, pages=parse_page_count(exchange.pages))
    )


def _request_bytes(request: Any, spec: ApiSpec) -> bytes:
    """An object has lost its spelling. It gets that of the provider's own Python SDK."""
    if isinstance(request, str):
        return request.encode(errors="replace")
    if not isinstance(request, dict):
        return b""
    if spec.sends_spaced_json:
        with suppress(RecursionError):
            return json.dumps(request).encode()
    return _encode(request)


def _body(exchange: RecordedExchange) -> bytes:
    if isinstance(exchange.body, str):
        return exchange.body.encode(errors="replace")
    if exchange.body is not None:
        return _encode(exchange.body)
    if exchange.body_base64 is None and exchange.status < 300:
        raise InputError('there is no `body` or `body_base64`; write an empty one as ""')
    try:
        return base64.b64decode(exchange.body_base64 or "")
    except ValueError:
        raise InputError("`body_base64` is not base64") from None


def _encode(value: object, order: Any = None) -> bytes:
    try:
        return msgspec.json.encode(value, order=order)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the exchange holds something that is not JSON: {error}") from None


def _header_time(date_header: str) -> int | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(date_header)
        return parse_call_time_ms(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    return None


def _parse_time(value: object) -> int:
    time_ms = parse_call_time_ms(value)
    if time_ms is None:
        raise InputError(
            f"`time` {repr(value)[:40]} is not a call's time with its time zone; "
            "write it like 2026-12-20T12:00:00Z or 2026-12-20T21:00:00+09:00"
        )
    return time_ms


# Looking at the files is a quarter of a call's time. A loop of calls with gaps too short to have
# written a file in looks only now and then, for other programs' edits.
_TOO_SHORT_TO_WRITE_SECONDS = 10e-6
_RECHECK_SECONDS = 0.1


class _HomeMeter:
    def __init__(self) -> None:
        self._prices = CurrentPrices(default_home(), Settings())
        self._meter = ExchangeMeter(self._prices.book, DEFAULT_ACCOUNT)
        self._looked_at = self._finished_at = float("-inf")

    def calls(self, exchange: str | bytes | Mapping[str, Any]) -> list[Call]:
        now = perf_counter()
        in_a_loop = now - self._finished_at < _TOO_SHORT_TO_WRITE_SECONDS
        if not in_a_loop or now - self._looked_at > _RECHECK_SECONDS:
            if self._prices.refresh() is not self._meter.book:
                self._meter = ExchangeMeter(self._prices.book, DEFAULT_ACCOUNT)
            self._looked_at = now
        records = self._meter.records(parse_exchange(exchange))
        self._finished_at = perf_counter()
        if len(records) == 1 and records[0].creates:
            return records
        return [record for record in records if record.usage_status != SETTLED]


@lru_cache(maxsize=4)
def _meter_for_home(home_variable: str | None) -> _HomeMeter:
    return _HomeMeter()


def meter(exchange: str | bytes | Mapping[str, Any]) -> list[Call]:
    """Price one exchange, given as a mapping or as JSON text, and store nothing.

    The list is empty for a request that is never billed. Raises TokenbookError for input that is
    not an exchange; a reply that cannot be read gives a call that says so.
    """
    return _meter_for_home(os.environ.get(HOME_VARIABLE)).calls(exchange)
