"""Turns OpenTelemetry GenAI spans into priced records."""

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
from tokenbook.providers.registry import identify_host
from tokenbook.wire.decoding import error_name, normalize_tier, short_name
from tokenbook.wire.formats.span_usage import SpanUsageReader, usage_json
from tokenbook.wire.otlp import Attributes, Span
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import Endpoint, api_named
from tokenbook.wire.usage_reader import ResponseContext, UsageResult

MAX_OPEN_SPANS = 50_000
_NO_TIER = "the span names no tier, so the standard one is assumed"
_NO_EXTRAS = "a span may not show tool fees, speed or region"
_NO_ID = "the span has no response id, so it cannot be matched with the same call seen live"


class _InnerCall(msgspec.Struct, frozen=True, gc=False):
    response_id: str | None
    # The output count, since libraries disagree on what input includes. None if there is no usage.
    tokens: int | None


def inner_first(spans: list[Span]) -> list[Span]:
    """Sort spans so that each comes before its parent."""
    by_key = {(span.trace_id, span.span_id): span for span in spans}
    order: TopologicalSorter[tuple[str, str]] = TopologicalSorter(dict.fromkeys(by_key, ()))
    for key, span in by_key.items():
        order.add((span.trace_id, span.parent_id), key)
    try:
        return [by_key[key] for key in order.static_order() if key in by_key]
    except CycleError:
        raise InputError("a span is its own ancestor") from None


class SpanNesting:
    """Distinguishes a call from a span that only repeats the calls inside it.

    A framework and the SDK under it may each make a span for one call. An inner span ends, and is
    sent, no later than its parent, so a span's inner calls are known by the time it arrives.
    """

    def __init__(self) -> None:
        # The calls inside each span, keyed by span id so that a redelivery changes nothing.
        self._inside: OrderedDict[tuple[str, str], dict[str, _InnerCall]] = OrderedDict()

    def should_record(self, span: Span, call: Call | None) -> bool:
        """Return whether to record `call`. Pass every span, inner ones first."""
        inside = self._inside.get((span.trace_id, span.span_id), {})
        outer = call and _InnerCall(call.response_id, call.output_tokens or call.input_tokens)
        if outer and not _repeats(outer, list(inside.values())):
            self._add_to_parent(span, inside | {span.span_id: outer})
            return True
        self._add_to_parent(span, inside)
        # Two spans with one response id merge into one row, and the outer may know more.
        response_ids = [each.response_id for each in inside.values()]
        return bool(outer and outer.response_id and response_ids == [outer.response_id])

    def _add_to_parent(self, span: Span, calls: dict[str, _InnerCall]) -> None:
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
    if outer.response_id and any(each.response_id == outer.response_id for each in counted):
        return True
    tokens = [each.tokens or 0 for each in counted]
    # An outer span may sum its inner calls, or report the last of several attempts.
    return bool(tokens) and outer.tokens in (sum(tokens), tokens[-1])


class SpanProblems(msgspec.Struct):
    """What to report to the sender about spans that were not fully accepted."""

    rejected: int = 0
    message: str = ""


class SpanMeter:
    """Turns batches of spans into priced records. It is not thread-safe."""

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
        problems: SpanProblems,
    ) -> Iterator[Call]:
        valid = []
        for span in spans:
            if span.trace_id.strip("0") and span.span_id.strip("0"):
                valid.append(span)
            elif named.span_api(span.attributes):
                problems.rejected += 1
                problems.message = "a span needs a trace id and a span id"
        for span in inner_first(valid):
            call = None
            if api := named.span_api(span.attributes):
                finished = self._parse(span, api, _tags_or_untagged(span, problems))
                (call,) = meter_finished(book, finished)
            is_new = self._nesting.should_record(span, call)
            # A call to this proxy is already recorded, with or without a response id.
            if call and is_new and not is_this_server(*_address(span.attributes)):
                yield call

    def _parse(self, span: Span, api: str, tags: Tags) -> FinishedCall:
        attributes = span.attributes
        provider, region = self._identify_provider(attributes)
        tier = text(attributes, named.REQUESTED_TIER)
        request = RequestFields(text(attributes, named.REQUESTED_MODEL), service_tier=tier)
        meter = ResponseMeter(provider, Endpoint(api_named(api), "", None), request)
        status = number(attributes, named.STATUS)
        if status and 100 <= status < 600:
            meter.begin_response(status, {"x-request-id": text(attributes, named.REQUEST_ID) or ""})
        usage = _read_usage(span, api, provider, request)
        if usage.raw_usage is None and meter.reader:  # The provider rejected the request.
            usage = replace(meter.usage_result(), error=usage.error or "error")
        time_ms = parse_call_time_ms(span.start_ns // 10**6)
        resends = number(attributes, named.RESENDS)
        first_chunk = attributes.get(named.SECONDS_TO_FIRST_CHUNK)
        return FinishedCall(
            timed_id(digest(f"{span.trace_id} {span.span_id}".encode()), time_ms),
            time_ms,
            "otel",
            tags,
            meter=meter,
            usage=usage,
            region=self._regions.get(provider.name) or region,
            client=short_name(span.scope),
            attempt=resends and resends + 1,
            latency_ms=_duration_ms((span.end_ns - span.start_ns) // 10**6) if time_ms else None,
            first_token_ms=_duration_ms(first_chunk * 1000) if type(first_chunk) is float else None,
            is_second_hand=True,
        )

    def _identify_provider(self, attributes: Attributes) -> tuple[Provider, str | None]:
        """Prefer the host to the provider's name, which often only names the SDK's vendor."""
        host, port = _address(attributes)
        provider, region = identify_host(host, port) if host else (None, None)
        configured = self._configured.get((host, port or 443), ())
        if len(configured) == 1:
            (provider,) = configured
        return provider or named.span_provider(text(attributes, named.PROVIDER)), region


def _read_usage(span: Span, api: str, provider: Provider, request: RequestFields) -> UsageResult:
    attributes = span.attributes
    reader = SpanUsageReader(ResponseContext(provider), api, span.scope)
    uses_requested_model = provider.quirks.prices_by_requested_model and request.model
    reader.model = None if uses_requested_model else text(attributes, named.SERVED_MODEL)
    reader.response_id = text(attributes, named.RESPONSE_ID)
    reader.tier = normalize_tier(text(attributes, named.SERVED_TIER))
    reader.finish_reason = text(attributes, named.FINISH_REASON)
    if span.has_failed:
        class_name = (text(attributes, named.ERROR) or "").rpartition(".")[2]
        reader.error = error_name({"type": class_name})
    if usage := usage_json(attributes):
        reader.read_whole(usage)
    result = reader.result()
    if not result.usage.items:
        return result
    assumptions = [result.assumption]
    if not reader.is_embedding:
        assumptions += [None if reader.tier or request.tier else _NO_TIER, _NO_EXTRAS]
    return replace(
        result,
        assumption="; ".join(filter(None, assumptions)) or None,
        note=result.note or (None if result.response_id else _NO_ID),
    )


def _address(attributes: Attributes) -> tuple[str, int | None]:
    return (text(attributes, named.HOST) or "").lower(), number(attributes, named.PORT)


def _duration_ms(value: float) -> int | None:
    return round(value) if 0 <= value < 30 * DAY_MS else None


def _tags_or_untagged(span: Span, problems: SpanProblems) -> Tags:
    try:
        return named.span_tags(span)
    except InputError as error:  # The call was still paid for, so record it.
        problems.message = problems.message or f"a call is recorded untagged: {error}"
        return UNTAGGED
