"""The life of one call, from its request to its priced record. Every door goes through here."""

import hashlib
from collections.abc import Mapping

from msgspec.structs import replace

from tokenbook.metering.tags import Tags
from tokenbook.model.call import FIRST_RESULT, SUBSCRIPTION, Call
from tokenbook.model.periods import DAY_MS, now_ms, parse_call_time_ms
from tokenbook.model.usage import STANDARD_TIER, UsageStatus
from tokenbook.pricing.book import PriceBook, PricingInput, call_terms
from tokenbook.providers.profile import Provider
from tokenbook.providers.registry import REQUEST_ID_HEADERS, SERVED_TIER_HEADERS
from tokenbook.wire.decoding import normalize_tier, short_name
from tokenbook.wire.framing import Framing
from tokenbook.wire.request import RequestFields
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.usage_reader import ENDS_NOW, ErrorReader, ResponseContext, UsageResult

# With these the provider may have done the work, and billed it, though no reply came.
_UNANSWERED_STATUSES = (408, 502, 504)
# The longest that a provider keeps a batch's results.
_RESULTS_KEPT_MS = 42 * DAY_MS
_PRICED_AS_FETCHED = "the result has no date, and the price changed shortly before its download"


class ResponseMeter:
    """Follows one reply. Nothing in a reply makes it raise; the record is marked instead."""

    reader: ResponseReader | None = None
    status: int | None = None
    # Why the reply is incomplete, as a name for the row's `error`.
    failure: str | None = None
    was_sent = True
    # Whether a fetched reply is dated by its own timestamp, not by the request that fetched it.
    trusts_reply_time = True
    request_id: str | None = None
    reply_encoding: str | None = None
    _header_tier: str | None = None

    def __init__(
        self, book: PriceBook, provider: Provider, endpoint: Endpoint, request: RequestFields
    ) -> None:
        self._book = book
        self._provider = provider
        self._endpoint = endpoint
        self._request = request

    def start_record(
        self,
        call_id: str,
        time_ms: int,
        source: str,
        tags: Tags,
        *,
        account: str | None = None,
        region: str | None = None,
        key: str | None = None,
        client: str | None = None,
        attempt: int | None = None,
        writer: str | None = None,
        prefixes: bytes | None = None,
    ) -> Call:
        """All that is known of a call before it is sent."""
        endpoint, request = self._endpoint, self._request
        asked = Call(
            id=call_id,
            time_ms=time_ms,
            recorded_ms=time_ms if writer else now_ms(),
            price_time_ms=time_ms,
            source=source,
            provider=self._provider.name,
            account=account,
            api=endpoint.spec.name,
            endpoint=endpoint.path,
            creates=endpoint.creates,
            model=endpoint.model or request.model_name,
            region=endpoint.region or region,
            completion_window=request.completion_window,
            mode=request.mode,
        )
        return replace(
            asked,
            key=key,
            client=client,
            attempt=attempt,
            feature=tags.feature,
            user=tags.user,
            session=tags.session,
            tags=tags.others,
            writer=writer,
            prefixes=prefixes,
        )

    def begin_reply(
        self,
        status: int,
        headers: Mapping[str, str],
        withhold_usage: bool = False,
        framing: type[Framing] | None = None,
    ) -> None:
        """`headers` must answer to lower-case names."""
        self.status = status
        for name in REQUEST_ID_HEADERS:
            if name in headers:
                self.request_id = short_name(headers[name])
                break
        for name in SERVED_TIER_HEADERS:
            self._header_tier = headers.get(name, self._header_tier)
        succeeded = 200 <= status < 300
        if reader_type := self._endpoint.reader if succeeded else ErrorReader:
            usage_reader = reader_type(
                ResponseContext(self._provider, self._endpoint.path, self._request, headers)
            )
            if framing:
                usage_reader.framing = framing
            encoding = self.reply_encoding = headers.get("content-encoding")
            self.reader = ResponseReader(usage_reader, encoding, withhold_usage and succeeded)

    def read_whole(self, status: int, headers: Mapping[str, str], body: bytes) -> UsageResult:
        """Read a response that has already ended, and return its usage."""
        self.begin_reply(status, headers)
        if reader := self.reader:
            reader.feed(body)
            reader.close(cut=self.failure is not None)
        return self.reading()

    def reading(self) -> UsageResult:
        status = self.status
        if not self.was_sent:
            return UsageResult("none", "the request was never sent")
        if status is None:
            return UsageResult("missing", "no reply came")
        if self.reader is None:
            return UsageResult("missing", "tokenbook cannot read this endpoint's usage")
        if 200 <= status < 300:
            return self.reader.result()
        unanswered = status in _UNANSWERED_STATUSES
        usage_status: UsageStatus = "missing" if unanswered else "none"
        note = f"the answer was {status}, and the call may have run" if unanswered else None
        return UsageResult(usage_status, note, error=self.reader.usage_reader.error or "error")

    def take_parts(self, start: Call) -> list[Call]:
        """Records for the replies that have been found inside this one since the last time."""
        found = self.reader.usage_reader.nested if self.reader else None
        if not found:
            return []
        records = []
        for part in found:
            reading = part.result
            # The same on every download, so that a second one is a replay of the first.
            identity = (
                start.provider,
                start.account,
                reading.response_id,
                reading.usage_status,
                reading.raw_usage,
            )
            part_id = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
            part_start = replace(start, id=part_id, api=part.api, creates=False, model=None)
            record = self.result(part_start, reading)
            if record and not reading.created and self._had_another_price(record):
                record = self.result(part_start, replace(reading, assumption=_PRICED_AS_FETCHED))
            records.append(record)
        found.clear()
        return [record for record in records if record]

    def _had_another_price(self, result: Call) -> bool:
        if not (self.trusts_reply_time and result.price_time_ms and result.cost_nanos):
            return False
        oldest = replace(result, price_time_ms=result.price_time_ms - _RESULTS_KEPT_MS)
        return self._book.reprice(oldest).cost_nanos not in (None, result.cost_nanos)

    def result(
        self,
        start: Call,
        reading: UsageResult,
        revision: int = FIRST_RESULT,
        latency_ms: int | None = None,
        first_token_ms: int | None = None,
    ) -> Call | None:
        """The priced record; None for a fetch that showed no reply, since it is not billed."""
        if not start.creates:
            if not reading.response_id:
                return None
            if self.trusts_reply_time and (created_ms := parse_call_time_ms(reading.created)):
                start = replace(start, time_ms=created_ms, price_time_ms=created_ms)
        usage = reading.usage
        model = reading.model or start.model
        region = reading.region or start.region
        tier = reading.tier or (normalize_tier(self._header_tier) if self._header_tier else None)
        assumption = reading.assumption
        if tier is None and usage.items and reading.stated_nanos is None:
            asked = self._request.tier
            if asked and asked != STANDARD_TIER:
                tier, assumption = asked, "the reply names no tier, so the one asked for is taken"
        bill = PricingInput(
            usage.items,
            reading.usage_status,
            self._endpoint.model if self._endpoint.spec.model_is_in_url else model,
            start.time_ms,
            call_terms(start, tier, region),
            start.key,
            reading.stated_nanos,
            assumption,
            start.price_time_ms is None,
            start.billing == SUBSCRIPTION,
        )
        cost = self._book.cost(bill)
        # In steps, as Python takes a slow path for a call with 15 keywords or more.
        answered = replace(
            start,
            revision=revision,
            writer=None,
            model=model,
            response_id=self._provider.unique_id(reading.response_id, start.source != "import"),
            request_id=self.request_id,
            status=self.status,
            error=reading.error or (None if reading.usage_status == "final" else self.failure),
            finish_reason=reading.finish_reason,
            tier=tier,
            region=region,
            latency_ms=latency_ms,
            first_token_ms=first_token_ms,
        )
        expires_ms = reading.expires_ms
        counted = replace(
            answered,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            usage_status=reading.usage_status,
            usage_note=reading.note,
            raw_usage_json=reading.raw_usage,
            assumption=assumption,
            stated_nanos=reading.stated_nanos,
            expires_ms=start.price_time_ms if expires_ms == ENDS_NOW else expires_ms,
        )
        return replace(
            counted,
            cost_nanos=cost.cost_nanos,
            cost_status=cost.cost_status,
            cost_note=cost.cost_note,
            charges=cost.charges,
            billing=cost.billing,
            list_nanos=cost.list_nanos,
            list_status=cost.list_status,
        )
