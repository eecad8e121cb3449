"""An exchange is one recorded request and its reply. This turns one into calls."""

import base64
import hashlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from tokenbook.capture.capture import Capture, start_record
from tokenbook.capture.tags import UNTAGGED, tags_from
from tokenbook.core.call import DEFAULT_ACCOUNT, Call
from tokenbook.core.errors import InputError
from tokenbook.core.home import default_home
from tokenbook.core.periods import now_ms, to_ms
from tokenbook.core.providers import PROVIDERS, identify_host
from tokenbook.core.settings import Settings
from tokenbook.core.settings_file import SETTINGS_FILE, load_settings
from tokenbook.pricing.book import PriceBook
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.request import UNREAD, Request, key_fingerprint, read_request
from tokenbook.wire.routes import Endpoint, endpoint_for

_EARLIEST_MS, _LATEST_MS = (to_ms(datetime(year, 1, 1, tzinfo=UTC)) for year in (2015, 2200))
_REQUEST_FIELDS = Request.__struct_fields__


class Exchange(msgspec.Struct, gc=False):
    url: str
    status: Annotated[int, msgspec.Meta(ge=100, le=599)]
    method: str = "POST"
    request: Any = None
    headers: dict[str, Any] | None = None
    body: str | dict[str, Any] | list[Any] | None = None
    body_base64: str | None = None
    time: Any = None
    tags: dict[str, Any] | None = None


_EXCHANGE = msgspec.json.Decoder(Exchange, strict=False)


def parse_exchange(given: str | bytes | Mapping[str, Any]) -> Exchange:
    try:
        if isinstance(given, str | bytes):
            return decode(_EXCHANGE, given.encode() if isinstance(given, str) else given)
        return msgspec.convert(given, Exchange, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not an exchange: {error}") from None
    except UnicodeError:
        raise InputError("this is not UTF-8 text; save the file again as UTF-8") from None
    except BAD_JSON as error:
        raise InputError(f"this is not one whole JSON object: {error}") from None


class ExchangeMeter:
    def __init__(self, settings: Settings) -> None:
        self.book = PriceBook(settings.prices)
        self._base_urls = {name: settings.base_url(name) + "/" for name in settings.providers}
        self._locate = lru_cache(maxsize=1024)(self._find_target)

    def records(self, exchange: Exchange, occurrences: Counter[str] | None = None) -> list[Call]:
        """`occurrences` tells apart equal lines of one file that have no reply id."""
        address, _, query = exchange.url.strip().partition("?")
        provider, region, endpoint = self._locate(exchange.method.strip().upper(), address)
        if endpoint is None:
            return []
        request = _request(exchange.request)
        headers = {name.lower(): str(value) for name, value in (exchange.headers or {}).items()}
        body = _body(exchange)
        if exchange.body is not None:
            headers.pop("content-encoding", None)  # Text has been decompressed already.
        capture = Capture(self.book, endpoint, request)
        capture.begin_reply(exchange.status, headers, withhold_usage=False)
        created = None
        if reader := capture.reader:
            reader.feed(body)
            reader.close(cut=False)
            created = reader.format.created
        reading = capture.reading()

        time_ms = _time_ms(exchange.time, headers.get("date"), created)
        tags = tags_from(exchange.tags) if exchange.tags else UNTAGGED
        identity: list[object] = [provider, endpoint.path, exchange.status, time_ms, tags]
        if not reading.response_id:
            identity += [exchange.request, headers]
        digest = _digest(identity, body)
        if not reading.response_id and occurrences is not None:
            occurrences[digest] += 1
            digest = (
                digest if occurrences[digest] == 1 else _digest([digest, occurrences[digest]], b"")
            )
        call_id = digest if time_ms is None else f"{time_ms:011x}{digest[:13]}"

        key = key_fingerprint(None, query) if query else None
        when = time_ms or now_ms()
        start = start_record(
            call_id, when, "import", provider, endpoint, request, tags, region=region, key=key
        )
        record = capture.result(start if time_ms else replace(start, price_time_ms=None), reading)
        return [record] if record else []

    def _find_target(self, method: str, address: str) -> tuple[str, str | None, Endpoint | None]:
        try:
            url = urlsplit(address)
            host = url.hostname
        except ValueError:
            host = None
        if not host:
            raise InputError("`url` has no host; write it like https://api.openai.com/v1/responses")
        known, region = identify_host(host)
        path = url.path
        configured = [name for name, base in self._base_urls.items() if address.startswith(base)]
        first, _, rest = path.lstrip("/").partition("/")
        if known:
            provider = known.name
        elif len(configured) == 1:
            provider = configured[0]
        elif host in ("localhost", "127.0.0.1", "::1") and first in PROVIDERS:
            provider, path = first, f"/{rest}"  # Recorded on its way to our own proxy.
        else:
            provider = host
        return provider, region, endpoint_for(provider, method, path)


def _request(given: object) -> Request:
    if isinstance(given, dict):
        return Request(*map(given.get, _REQUEST_FIELDS))
    return read_request(given.encode(errors="replace")) if isinstance(given, str) else UNREAD


def _body(exchange: Exchange) -> bytes:
    if isinstance(exchange.body, str):
        return exchange.body.encode(errors="replace")
    if exchange.body is not None:
        return _encode(exchange.body)
    try:
        return base64.b64decode(exchange.body_base64 or "")
    except ValueError:
        raise InputError("`body_base64` is not base64") from None


def _encode(value: object, order: Any = None) -> bytes:
    try:
        return msgspec.json.encode(value, order=order)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise InputError(f"the exchange holds something that is not JSON: {error}") from None


def _digest(identity: list[object], body: bytes) -> str:
    # Of the content, not the line, so that a file saved again by another tool adds nothing.
    return hashlib.sha256(_encode(identity, "deterministic") + body).hexdigest()[:24]


def _time_ms(stated: object, date_header: str | None, created: object) -> int | None:
    if stated is not None and stated != "":
        return _parse_time(stated)
    if date_header:
        with suppress(ValueError):
            moment = parsedate_to_datetime(date_header)
            return _parse_time(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    if created:
        with suppress(InputError):
            return _parse_time(created)
    return None


def _parse_time(value: object) -> int:
    moment = value
    if isinstance(value, str):
        with suppress(ValueError):
            moment = datetime.fromisoformat(value.strip())
    time_ms = None
    if isinstance(moment, datetime):
        if moment.tzinfo is None:
            raise InputError(f"`time` {value!r} has no time zone; add Z for UTC, or such as +09:00")
        time_ms = to_ms(moment)
    elif isinstance(moment, int | float) and 0 < moment < _LATEST_MS:
        # No time in range is valid both as seconds and as milliseconds.
        time_ms = round(moment if moment >= _EARLIEST_MS else moment * 1000)
    if time_ms is None or not _EARLIEST_MS <= time_ms < _LATEST_MS:
        shown = repr(value)[:40]
        raise InputError(
            f"`time` {shown} is not a time of a call; write it like 2026-12-20T12:00:00Z"
        )
    return time_ms


@lru_cache(maxsize=4)
def _meter_of(home: Path, settings_stamp: tuple[int, int] | None) -> ExchangeMeter:
    return ExchangeMeter(load_settings(home))


def meter(exchange: str | bytes | Mapping[str, Any]) -> list[Call]:
    """Price one exchange, given as a mapping or as JSON text, and store nothing.

    The list is empty for a request that is never billed. Raises TokenbookError for input that is
    not an exchange; a reply that cannot be read gives a call that says so.
    """
    home = default_home()
    try:
        stat = (home / SETTINGS_FILE).stat()
        stamp = stat.st_mtime_ns, stat.st_size
    except OSError:
        stamp = None
    records = _meter_of(home, stamp).records(parse_exchange(exchange))
    return [replace(record, account=DEFAULT_ACCOUNT) for record in records]
