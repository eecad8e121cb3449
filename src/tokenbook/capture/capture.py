"""The life of one call, from its request to its priced record. Every door goes through here."""

from collections.abc import Mapping

from msgspec.structs import replace

from tokenbook.capture.tags import Tags
from tokenbook.core.call import FIRST_RESULT, Call
from tokenbook.core.periods import now_ms
from tokenbook.core.usage import STANDARD_TIER, UsageStatus
from tokenbook.pricing.book import UNDATED, PriceBook
from tokenbook.pricing.tariff import Terms
from tokenbook.wire.decoding import short_name
from tokenbook.wire.format import tier_named
from tokenbook.wire.formats.failure import Failure
from tokenbook.wire.reply import Reading, ReplyReader
from tokenbook.wire.request import Request
from tokenbook.wire.routes import Endpoint

# With these the provider may have done the work, and billed it, though no reply came.
_UNANSWERED_STATUSES = (408, 502, 504)
_REQUEST_ID_HEADERS = ("x-request-id", "request-id")


def start_record(
    call_id: str,
    time_ms: int,
    source: str,
    provider: str,
    endpoint: Endpoint,
    request: Request,
    tags: Tags,
    *,
    account: str | None = None,
    region: str | None = None,
    key: str | None = None,
    client: str | None = None,
    attempt: int | None = None,
    writer: str | None = None,
) -> Call:
    """All that is known of a call before it is sent."""
    return Call(
        id=call_id,
        time_ms=time_ms,
        recorded_ms=time_ms if writer else now_ms(),
        price_time_ms=time_ms,
        source=source,
        provider=provider,
        account=account,
        api=endpoint.api,
        endpoint=endpoint.path,
        creates=endpoint.creates,
        model=endpoint.model or request.model_name,
        region=endpoint.region or region,
        completion_window=request.completion_window,
        key=key,
        client=client,
        attempt=attempt,
        feature=tags.feature,
        user=tags.user,
        session=tags.session,
        tags=tags.others,
        writer=writer,
    )


class Capture:
    """Follows one reply. Nothing in a reply makes it raise; the record is marked instead."""

    def __init__(self, book: PriceBook, endpoint: Endpoint, request: Request) -> None:
        self._book = book
        self._endpoint = endpoint
        self._request = request
        self.reader: ReplyReader | None = None
        self.status: int | None = None
        # Why the reply is incomplete, as a name for the row's `error`.
        self.failure: str | None = None
        self.was_sent = True
        self._request_id: str | None = None
        self._header_tier: str | None = None

    def begin_reply(self, status: int, headers: Mapping[str, str], withhold_usage: bool) -> None:
        """`headers` must answer to lower-case names."""
        self.status = status
        for name in _REQUEST_ID_HEADERS:
            self._request_id = self._request_id or short_name(headers.get(name))
        self._header_tier = headers.get("x-gemini-service-tier")
        succeeded = 200 <= status < 300
        if wire_format := self._endpoint.format if succeeded else Failure:
            encoding = headers.get("content-encoding")
            self.reader = ReplyReader(wire_format(), encoding, withhold_usage and succeeded)

    def reading(self) -> Reading:
        status = self.status
        if not self.was_sent:
            return Reading("none", "the request was never sent")
        if status is None:
            return Reading("missing", "no reply came")
        if self.reader is None:
            return Reading("missing", "tokenbook cannot read this endpoint's usage")
        if 200 <= status < 300:
            return self.reader.reading()
        unanswered = status in _UNANSWERED_STATUSES
        usage_status: UsageStatus = "missing" if unanswered else "none"
        note = f"the answer was {status}, and the call may have run" if unanswered else None
        return Reading(usage_status, note, error=self.reader.format.error or "error")

    def result(
        self,
        start: Call,
        reading: Reading,
        revision: int = FIRST_RESULT,
        latency_ms: int | None = None,
        first_token_ms: int | None = None,
    ) -> Call | None:
        """The priced record; None for a fetch that showed no reply, since it is not billed."""
        if not (start.creates or reading.response_id):
            return None
        usage = reading.usage
        model = reading.model or start.model
        region = reading.region or start.region
        tier = reading.tier or short_name(tier_named(self._header_tier))
        assumption = usage.assumption
        if tier is None and usage.items and self._request.tier not in (None, STANDARD_TIER):
            tier = self._request.tier
            assumption = "the reply names no tier, so the one that was asked for is taken"
        cost = self._book.cost(
            usage.items,
            reading.usage_status,
            model,
            start.time_ms,
            Terms(start.provider, tier, region, start.completion_window),
            (assumption, UNDATED if start.price_time_ms is None else None),
        )
        return replace(
            start,
            revision=revision,
            writer=None,
            model=model,
            response_id=reading.response_id,
            request_id=self._request_id,
            status=self.status,
            error=reading.error or (None if reading.usage_status == "final" else self.failure),
            finish_reason=reading.finish_reason,
            tier=tier,
            region=region,
            latency_ms=latency_ms,
            first_token_ms=first_token_ms,
            input_tokens=usage.input_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            usage_status=reading.usage_status,
            usage_note=reading.note,
            raw_usage_json=reading.raw_usage,
            assumption=assumption,
            cost_nanos=cost.cost_nanos,
            cost_status=cost.cost_status,
            cost_note=cost.cost_note,
            charges=cost.charges,
        )
