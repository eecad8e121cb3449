"""Reads one call's response and builds its records. Live and finished calls both use it."""

import hashlib
import logging
from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from tokenbook.metering.estimates import CallEstimator, SeenResponse
from tokenbook.metering.logins import LoginWatch
from tokenbook.metering.request_info import CALL_ID_HEADER
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import BILLED, FIRST_RESULT, SUBSCRIPTION, Call
from tokenbook.model.periods import DAY_MS, now_ms, parse_call_time_ms
from tokenbook.model.response_ids import looks_random
from tokenbook.model.usage import STANDARD_TIER
from tokenbook.pricing.book import PriceBook, PricingInput, call_terms, priced_model
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import REQUEST_ID_HEADERS, SERVED_TIER_HEADERS
from tokenbook.wire.decoding import normalize_tier, short_name
from tokenbook.wire.failures import ErrorReader
from tokenbook.wire.framing import Framing
from tokenbook.wire.request import RequestFields
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.usage_reader import ENDS_NOW, ResponseContext, UsageResult

_TIER_AS_REQUESTED = "the response names no tier, so the requested one is assumed"
# The longest that a provider keeps a batch's results.
_RESULTS_KEPT_MS = 42 * DAY_MS
_PRICED_AS_FETCHED = "the result has no date, and the price changed shortly before its download"

log = logging.getLogger(__name__)


class StartFields(msgspec.Struct, gc=False):
    """What a source knows about a call, apart from its request and response."""

    id: str
    # None if the input has no time. The call is then priced at today's rates, and says so.
    time_ms: int | None
    source: str
    tags: Tags
    account: str | None = None
    region: str | None = None
    key: str | None = None
    client: str | None = None
    attempt: int | None = None
    prefixes: bytes | None = None
    host_url: str | None = None
    # The counts were copied by another program, not read from the provider's response.
    is_second_hand: bool = False
    billing: str = BILLED
    billing_proven: bool = False


class ResponseMeter:
    """Meters one response. A malformed response never raises; its record says what was wrong."""

    reader: ResponseReader | None = None
    status: int | None = None
    # Why the response is incomplete. It becomes the record's `error`.
    failure: str | None = None
    was_sent = True
    # Whether an earlier host may have done the work, so that no status proves otherwise.
    may_have_run = False
    # Whether a fetched response is dated by its own timestamp, instead of the time of the fetch.
    trusts_response_time = True
    request_id: str | None = None
    response_encoding: str | None = None
    # See `EstimateBasis.silent_ms`.
    silent_ms: int | None = None
    # See `SeenResponse.assumed_tokens`.
    assumed_tokens = 0
    # Set if the request has a login's token, so that a subscription may cover it.
    login: LoginWatch | None = None
    _header_tier: str | None = None
    _proxy_call_id: str | None = None
    # How often each result has occurred in a batch download, if its id may repeat.
    _nested_counts: Counter[str] | None = None

    def __init__(
        self,
        provider: Provider,
        endpoint: Endpoint,
        request: RequestFields,
        estimator: CallEstimator | None = None,
    ) -> None:
        """Without an `estimator`, a call whose usage is incomplete gets no estimate."""
        self._provider, self._endpoint, self._request = provider, endpoint, request
        self._estimator = estimator

    def start_record(self, fields: StartFields, writer: str | None = None) -> Call:
        """Return a record of what is known before the call is sent. A live call has a `writer`."""
        endpoint, request, tags = self._endpoint, self._request, fields.tags
        recorded_ms = (writer and fields.time_ms) or now_ms()
        call = Call(
            id=fields.id,
            time_ms=fields.time_ms or recorded_ms,
            recorded_ms=recorded_ms,
            price_time_ms=fields.time_ms,
            source=fields.source,
            provider=self._provider.name,
            account=fields.account,
            api=endpoint.spec.name,
            endpoint=endpoint.path,
            creates=endpoint.creates,
            model=endpoint.model or request.model_name,
            region=endpoint.region or fields.region,
            host_url=fields.host_url,
            completion_window=request.completion_window,
            mode=request.mode,
        )
        has_caller = fields.key or fields.client or fields.attempt is not None
        is_ordinary = fields.billing == BILLED and not fields.is_second_hand
        if tags is UNTAGGED and is_ordinary and not (has_caller or writer or fields.prefixes):
            return call
        return replace(
            call,
            key=fields.key,
            client=fields.client,
            attempt=fields.attempt,
            feature=tags.feature,
            user=tags.user,
            session=tags.session,
            tags=tags.others,
            writer=writer,
            prefixes=fields.prefixes,
            retold=fields.is_second_hand,
            billing=fields.billing,
            billing_proven=fields.billing_proven,
        )

    def begin_response(
        self,
        status: int,
        headers: Mapping[str, str],
        withhold_usage: bool = False,
        framing: type[Framing] | None = None,
    ) -> None:
        """Take the response's status and headers, which must be searchable by lower-case names."""
        self.status = status
        for name in REQUEST_ID_HEADERS:
            if name in headers:
                self.request_id = short_name(headers[name])
                break
        if CALL_ID_HEADER in headers:
            self._proxy_call_id = short_name(headers[CALL_ID_HEADER])
        for name in SERVED_TIER_HEADERS:
            self._header_tier = headers.get(name, self._header_tier)
        if self.login:
            self.login.read_response(status, headers)
        succeeded = 200 <= status < 300
        if reader_type := self._endpoint.reader if succeeded else ErrorReader:
            context = ResponseContext(self._provider, self._endpoint.path, self._request, headers)
            usage_reader = reader_type(context)
            if framing:
                usage_reader.framing = framing
            encoding = self.response_encoding = headers.get("content-encoding")
            self.reader = ResponseReader(usage_reader, encoding, withhold_usage and succeeded)

    def read_whole(self, status: int, headers: Mapping[str, str], body: bytes) -> UsageResult:
        """Read a response that has already ended, and return its usage."""
        self.begin_response(status, headers)
        if self.reader:
            self.reader.read_all(body, self.failure is not None)
        return self.usage_result()

    def usage_result(self) -> UsageResult:
        """Return the usage that the response has shown so far, or why there is none."""
        status = self.status
        if not self.was_sent:
            return UsageResult("none", "the request was never sent")
        if status is None:
            return UsageResult("missing", "no response arrived")
        if self.reader is None:
            return UsageResult("missing", "tokenbook cannot read this endpoint's usage")
        errors = self.reader.usage_reader
        if type(errors) is not ErrorReader:
            return self.reader.result()
        if errors.proves_no_work(status) and not self.may_have_run:
            return UsageResult("none", error=errors.error or "error")
        note = f"the status was {status}, and the call may have run"
        return UsageResult("missing", note, error=errors.error or "error")

    def take_nested_records(self, book: PriceBook, start: Call) -> list[Call]:
        """Return records for the batch results that have arrived since this was last called."""
        nested = self.reader.usage_reader.nested if self.reader else None
        if not nested:
            return []
        records = [self._nested_record(book, start, each.api, each.result) for each in nested]
        nested.clear()
        return [record for record in records if record]

    def _nested_record(
        self, book: PriceBook, start: Call, api: str, result: UsageResult
    ) -> Call | None:
        # The id is the same on every download, so a second download adds nothing.
        content = result.response_id, result.usage_status, result.raw_usage
        identity = repr((start.provider, start.account, *content))
        nested_id = hashlib.sha256(identity.encode()).hexdigest()[:24]
        start = replace(start, id=nested_id, api=api, creates=False, model=None)
        if result.response_id and not looks_random(result.response_id):
            counts = self._nested_counts = self._nested_counts or Counter()
            counts[nested_id] += 1
            if (number := counts[nested_id]) > 1:
                start = replace(start, id=f"{nested_id[:16]}{number:08x}", variant=str(number))
        record = self.result_record(book, start, result)
        if record and not result.created and self._price_changed_recently(book, record):
            return self.result_record(book, start, replace(result, assumption=_PRICED_AS_FETCHED))
        return record

    def _price_changed_recently(self, book: PriceBook, result: Call) -> bool:
        if not (self.trusts_response_time and result.price_time_ms and result.cost_nanos):
            return False
        oldest = replace(result, price_time_ms=result.price_time_ms - _RESULTS_KEPT_MS)
        return book.reprice(oldest).cost_nanos not in (None, result.cost_nanos)

    def result_record(
        self,
        book: PriceBook,
        start: Call,
        result: UsageResult,
        revision: int = FIRST_RESULT,
        latency_ms: int | None = None,
        first_token_ms: int | None = None,
    ) -> Call | None:
        """Return the priced record, or None for a fetch that returned no model response."""
        if not start.creates:
            if not result.response_id:
                return None
            if self.trusts_response_time and (created_ms := parse_call_time_ms(result.created)):
                start = replace(start, time_ms=created_ms, price_time_ms=created_ms)
        elif self._proxy_call_id and self._proxy_call_id != start.id:
            start = replace(start, proxy_call_id=self._proxy_call_id)
        if self.login:
            start = self.login.with_billing(start)
        usage = result.usage
        model = result.model or start.model
        region = result.region or start.region
        tier = result.tier or (normalize_tier(self._header_tier) if self._header_tier else None)
        assumption = result.assumption
        if tier is None and usage.items and result.stated_nanos is None:
            requested = self._request.tier
            if requested and requested != STANDARD_TIER:
                tier, assumption = requested, _TIER_AS_REQUESTED
        inputs = PricingInput(
            usage.items,
            result.usage_status,
            priced_model(self._endpoint.spec, self._endpoint.model, model),
            start.time_ms,
            call_terms(start, tier, region),
            start.key,
            result.stated_nanos,
            assumption,
            start.price_time_ms is None,
            start.billing == SUBSCRIPTION,
        )
        cost = book.cost(inputs)
        # Built in steps, because Python is slower at calls with 15 or more keywords.
        record = replace(
            start,
            revision=revision,
            writer=None,
            model=model,
            response_id=self._provider.unique_id(result.response_id, start.source != "import"),
            request_id=self.request_id,
            status=self.status,
            error=result.error or (None if result.usage_status == "final" else self.failure),
            finish_reason=result.finish_reason,
            tier=tier,
            region=region,
            latency_ms=latency_ms,
            first_token_ms=first_token_ms,
            assumption=assumption,
            expires_ms=start.price_time_ms if result.expires_ms == ENDS_NOW else result.expires_ms,
        )
        record = replace(
            record,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            usage_status=result.usage_status,
            usage_note=result.note,
            raw_usage_json=result.raw_usage,
            stated_nanos=result.stated_nanos,
            cost_nanos=cost.cost_nanos,
            cost_status=cost.cost_status,
            cost_note=cost.cost_note,
            charges=cost.charges,
        )
        if estimator := self._estimator:
            streams = self._endpoint.streams or self._request.stream is True
            seen = SeenResponse(
                self.reader, streams, self.silent_ms, inputs.model, self.assumed_tokens
            )
            try:
                record = estimator.apply(book, start, record, seen)
            except Exception:  # The usage that did arrive must not be lost.
                log.exception("A call's likely cost could not be estimated.")
        if cost.billing == BILLED and cost.list_nanos is None:
            return record
        return replace(
            record, billing=cost.billing, list_nanos=cost.list_nanos, list_status=cost.list_status
        )
