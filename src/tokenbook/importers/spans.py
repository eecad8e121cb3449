"""Turns the spans of model calls into priced records."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter

import msgspec
from msgspec.structs import replace
from yarl import URL

from tokenbook.config.settings import Settings
from tokenbook.importers import span_attributes as named
from tokenbook.importers.span_attributes import number, text
from tokenbook.metering.finished import FinishedCall, digest, meter_finished, timed_id
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.periods import DAY_MS, parse_call_time_ms
from tokenbook.pricing.book import PriceBook
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import identify_host, provider_named
from tokenbook.wire.decoding import error_name, normalize_tier, short_name
from tokenbook.wire.formats.span_usage import SpanUsageReader, usage_json
from tokenbook.wire.otlp import Attributes, Span
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import Endpoint, api_named
from tokenbook.wire.usage_reader import ResponseContext, UsageResult

MAX_OPEN_SPANS = 50_000


class _InnerCall(msgspec.Struct, frozen=True, gc=False):
    reply_id: str | None
    # The output, since libraries differ on what the input includes. None where there is no usage.
    tokens: int | None


def inner_first(spans: list[Span]) -> list[Span]:
    by_key = {(span.trace_id, span.span_id): span for span in spans}
    order: TopologicalSorter[tuple[str, str]] = TopologicalSorter(dict.fromkeys(by_key, ()))
    for key, span in by_key.items():
        order.add((span.trace_id, span.parent_id), key)
    try:
        return [by_key[key] for key in order.static_order() if key in by_key]
    except CycleError:
        raise InputError("a span is its own ancestor") from None


class SpanNesting:
    def __init__(self) -> None:
        # The calls inside each span, by their span ids, so that a second delivery changes nothing.
        self._inside: OrderedDict[tuple[str, str], dict[str, _InnerCall]] = OrderedDict()

    def counts(self, span: Span, call: Call | None) -> bool:
        """Whether `call` is to be recorded. Give it every span, the inner ones first."""
        inside = self._inside.get((span.trace_id, span.span_id), {})
        seen = (
            _InnerCall(call.response_id, call.output_tokens or call.input_tokens) if call else None
        )
        if seen is None or _repeats(seen, list(inside.values())):
            self._tell_parent(span, inside)
            # Two accounts of one reply are merged, and the outer one may know more.
            replies = [each.reply_id for each in inside.values()]
            return bool(seen and seen.reply_id and replies == [seen.reply_id])
        self._tell_parent(span, inside | {span.span_id: seen})
        return True

    def _tell_parent(self, span: Span, calls: dict[str, _InnerCall]) -> None:
        if calls and span.parent_id:
            key = span.trace_id, span.parent_id
            self._inside.setdefault(key, {}).update(calls)
            self._inside.move_to_end(key)
            if len(self._inside) > MAX_OPEN_SPANS:
                self._inside.popitem(last=False)


def _repeats(outer: _InnerCall, inside: list[_InnerCall]) -> bool:
    if outer.tokens is None:
        return bool(inside)
    counted = [each for each in inside if each.tokens is not None]
    if outer.reply_id and any(each.reply_id == outer.reply_id for each in counted):
        return True
    tokens = [each.tokens or 0 for each in counted]
    # It may add up the calls inside it, or give the last of several tries.
    return bool(tokens) and outer.tokens in (sum(tokens), tokens[-1])


_NO_TIER = "the span names no tier, so the standard one is taken"
_NO_EXTRAS = "a span may not show tool fees, speed or region"
_NO_ID = "the span has no reply id, so it would not be joined to the same call seen live"


class SpanProblems:
    """What to tell the sender of an export that was not taken whole."""

    def __init__(self) -> None:
        self.rejected = 0
        self.message = ""


class SpanMeter:
    """For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._nesting = SpanNesting()
        self._regions = {a.path_name: a.settings.region for a in settings.accounts()}
        self._configured: dict[tuple[str | None, int | None], set[Provider]] = {}
        for account in settings.accounts():
            if account.settings.base_url:
                url = URL(account.settings.base_url)
                self._configured.setdefault((url.host, url.port), set()).add(account.provider)

    def records(
        self,
        book: PriceBook,
        spans: list[Span],
        is_this_server: Callable[[str, int | None], bool],
        complaints: SpanProblems,
    ) -> Iterator[Call]:
        known = []
        for span in spans:
            if span.trace_id.strip("0") and span.span_id.strip("0"):
                known.append(span)
            elif named.span_api(span.attributes):
                complaints.rejected += 1
                complaints.message = "a span needs a trace id and a span id"
        for span in inner_first(known):
            call = None
            if api := named.span_api(span.attributes):
                finished = self._parse(book, span, api, _tags_or_untagged(span, complaints))
                (call,) = meter_finished(book, finished)
            # The proxy has a better record of what was sent through it, reply id or not.
            if self._nesting.counts(span, call) and not is_this_server(*_address(span.attributes)):
                assert call is not None
                yield call

    def _parse(self, book: PriceBook, span: Span, api: str, tags: Tags) -> FinishedCall:
        said = span.attributes
        provider, region = self._provider(said)
        asked = RequestFields(
            text(said, named.REQUESTED_MODEL), service_tier=text(said, named.REQUESTED_TIER)
        )
        meter = ResponseMeter(book, provider, Endpoint(api_named(api), "", None), asked)
        status = number(said, named.STATUS)
        if status and 100 <= status < 600:
            meter.begin_reply(status, {"x-request-id": text(said, named.REQUEST_ID) or ""})
        usage = _read_usage(span, api, provider, asked)
        if usage.raw_usage is None and meter.reader:  # The provider rejected the request.
            usage = replace(meter.reading(), error=usage.error or "error")
        time_ms = parse_call_time_ms(span.start_ns // 10**6)
        resends, first_chunk = number(said, named.RESENDS), said.get(named.SECONDS_TO_FIRST_CHUNK)
        return FinishedCall(
            timed_id(digest(f"{span.trace_id} {span.span_id}".encode()), time_ms),
            "otel",
            meter,
            usage,
            time_ms,
            tags,
            region=self._regions.get(provider.name) or region,
            client=short_name(span.scope),
            attempt=resends and resends + 1,
            latency_ms=_duration_ms((span.end_ns - span.start_ns) // 10**6) if time_ms else None,
            first_token_ms=_duration_ms(first_chunk * 1000) if type(first_chunk) is float else None,
            is_second_hand=True,
        )

    def _provider(self, said: Attributes) -> tuple[Provider, str | None]:
        """The host says more than the name, which is often that of the SDK's maker."""
        host, port = _address(said)
        provider, region = identify_host(host, port) if host else (None, None)
        configured = self._configured.get((host, port or 443), ())
        if len(configured) == 1:
            (provider,) = configured
        return provider or provider_named(named.provider_name(text(said, named.PROVIDER))), region


def _read_usage(span: Span, api: str, provider: Provider, asked: RequestFields) -> UsageResult:
    said = span.attributes
    known = SpanUsageReader(ResponseContext(provider), api, span.scope)
    is_priced_as_asked = provider.quirks.prices_by_requested_model and asked.model
    known.model = None if is_priced_as_asked else text(said, named.SERVED_MODEL)
    known.response_id = text(said, named.RESPONSE_ID)
    known.tier = normalize_tier(text(said, named.SERVED_TIER))
    known.finish_reason = text(said, named.FINISH_REASON)
    if span.has_failed:
        known.error = error_name({"type": (text(said, named.ERROR) or "").rpartition(".")[2]})
    if usage := usage_json(said):
        known.read_whole(usage)
    reading = known.result()
    if not reading.usage.items:
        return reading
    assumed = [reading.assumption]
    if api != "embeddings":
        assumed += [None if known.tier or asked.tier else _NO_TIER, _NO_EXTRAS]
    return replace(
        reading,
        assumption="; ".join(filter(None, assumed)) or None,
        note=reading.note or (None if reading.response_id else _NO_ID),
    )


def _address(said: Attributes) -> tuple[str, int | None]:
    return (text(said, named.HOST) or "").lower(), number(said, named.PORT)


def _duration_ms(value: float) -> int | None:
    return round(value) if 0 <= value < 30 * DAY_MS else None


def _tags_or_untagged(span: Span, complaints: SpanProblems) -> Tags:
    try:
        return named.span_tags(span)
    except InputError as error:  # The call was paid for all the same.
        complaints.message = complaints.message or f"a call is recorded untagged: {error}"
        return UNTAGGED
