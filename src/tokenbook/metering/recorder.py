"""Starts the record of a call that the proxy or a tracked program is about to send."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Self

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.config.settings import Account
from tokenbook.metering.admission import Limits
from tokenbook.metering.bounds import unsent_request
from tokenbook.metering.estimates import CallEstimator
from tokenbook.metering.growth import Reader, can_hold_grow
from tokenbook.metering.live import LiveCall, RecordSink, new_call_id
from tokenbook.metering.logins import LoginWatch
from tokenbook.metering.pending import PendingCall
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.recent_calls import recent_calls
from tokenbook.metering.request_info import attempt_number, credential, with_pricing_headers
from tokenbook.metering.request_tags import with_request_tags
from tokenbook.metering.response_meter import ResponseMeter, StartFields
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.call import Call
from tokenbook.model.holds import HoldRequest, HoldTerms, Verdict
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import CurrentPrices
from tokenbook.providers.profile import Provider
from tokenbook.providers.subscriptions import login_of
from tokenbook.wire.body import RequestBody
from tokenbook.wire.decoding import short_name
from tokenbook.wire.request import RequestFields, RequestWithPrompt, decompressed, key_fingerprint
from tokenbook.wire.routes import Endpoint


class Destination(msgspec.Struct, frozen=True):
    """The account that a call is sent to, and whether its streams are asked for usage."""

    provider: Provider
    account: str | None
    region: str | None
    requests_usage: bool
    # As in `Call`.
    host_url: str | None = None

    @classmethod
    def of(cls, account: Account, host_region: str | None) -> Self:
        requests_usage = account.settings.include_usage
        if requests_usage is None:
            requests_usage = account.provider.quirks.accepts_include_usage
        region = account.settings.region or host_region
        return cls(account.provider, account.name, region, requests_usage)


class CallRequest(msgspec.Struct, gc=False):
    """A request that is about to be sent, in the same form for every source of live calls."""

    to: Destination
    endpoint: Endpoint
    fields: RequestFields
    headers: Mapping[str, str]
    query: str
    tags: Tags
    # Empty for a WebSocket turn that the provider started.
    body: bytes
    # The name of the caller's virtual key, if it used one.
    key_name: str | None = None
    # Whether the sender can send another body, and what reads a stream if it can be ended midway.
    may_cap: bool = False
    stream_reader: Reader | None = None
    # The uncompressed body to send in place of `body`. Admission sets it if it sets an output cap.
    new_body: bytes | None = None
    # The caller's own headers and the user in its own body, where what is sent may have lost them.
    caller_headers: Mapping[str, str] | None = None
    caller_user: str | None = None

    @property
    def streams(self) -> bool:
        return self.endpoint.streams or self.fields.stream is True


def inspect_request(
    to: Destination,
    endpoint: Endpoint,
    body: bytes,
    encoding: str | None,
    headers: Mapping[str, str],
    checked: RequestBody | None = None,
) -> tuple[RequestFields, bytes | None]:
    """Read a request's fields, and build an uncompressed new body if usage must be requested."""
    content = decompressed(body, encoding) if encoding else body
    fields = endpoint.spec.read_request(content, checked)
    amended = None
    if fields.streams_without_usage and to.requests_usage and endpoint.spec.needs_usage_requested:
        amended = fields.body_with_usage_requested(content)
    return with_pricing_headers(fields, headers), amended


@lru_cache(maxsize=64)
def _identify_caller(
    key: str | None, query: str, user_agent: str | None
) -> tuple[str | None, str | None]:
    return key_fingerprint(key, query), short_name(user_agent)


class CallRecorder(msgspec.Struct, eq=False):
    """Admits the live calls of one source, and returns a `LiveCall` to meter each response."""

    source: str
    journal: RecordSink
    prices: CurrentPrices
    limits: Limits
    default_tags: Tags = UNTAGGED
    # Unlike the default tags, these give way to what the request itself shows.
    fallback_tags: Tags = UNTAGGED

    def prepare_call(
        self,
        request: CallRequest,
        is_under_way: bool = False,
        settle_later: Callable[[Call], None] | None = None,
    ) -> LiveCall | PendingCall:
        """Write a call's start record, unless limits cover it and it has yet to be admitted.

        Raises LedgerError if it must not be sent, unless it `is_under_way` already.
        `settle_later` takes over settling the hold, and must do so before the response leaves.
        """
        to, endpoint, fields, headers, query, tags, body, key = astuple(request)[:8]
        time_ms, journal, book = now_ms(), self.journal, self.prices.book
        user_agent = headers.get("user-agent")
        secret = credential(headers)
        fingerprint, client = _identify_caller(secret, query, user_agent)
        tags = self.default_tags if tags is UNTAGGED else tags.over(self.default_tags)
        user = request.caller_user or endpoint.spec.user_of(fields)
        if encoding := headers.get("content-encoding"):
            body = decompressed(body, encoding)
        # Only a caller with a virtual key can be on another machine.
        tags = with_request_tags(tags, request.caller_headers or headers, user, body, key is None)
        if self.fallback_tags is not UNTAGGED:
            tags = tags.filled_from(self.fallback_tags)
        bodies, prefixes, retained = book.settings.bodies, None, fields
        if isinstance(fields, RequestWithPrompt):
            prefixes = prompt_storage(self.prices.home).prefixes(fields, bodies)
            retained = fields.without_prompt()
        estimator = CallEstimator(endpoint, body, recent_calls(self.prices.home))
        meter = ResponseMeter(to.provider, endpoint, retained, estimator)
        start_fields = StartFields(
            new_call_id(time_ms),
            time_ms,
            self.source,
            tags,
            to.account,
            to.region,
            key or fingerprint,
            client,
            attempt_number(headers),
            prefixes,
            to.host_url,
        )
        start = meter.start_record(start_fields, journal.writer)
        is_covered = False
        if secret and fingerprint and (login := login_of(to.provider, secret, headers, bool(key))):
            meter.login = LoginWatch(self.prices.home, login, fingerprint)
            if is_covered := meter.login.is_presumed_covered:
                start = book.reprice(meter.login.with_billing(start))
        if not start.creates:
            return LiveCall(journal, book, start, meter)
        new_call: Callable[..., LiveCall] = LiveCall
        # A WebSocket's turn has no body.
        if bodies.store and body and endpoint.spec.prompt and bodies.stores(tags.feature):
            from tokenbook.metering.transcripts import BodyRecording, TranscribedCall

            recording = BodyRecording(
                self.prices.home, bodies, endpoint, request.body, headers, query
            )
            new_call = partial(TranscribedCall, recording)
        limits = self.limits
        # A request may name its models elsewhere, as a batch does.
        unknown = ("model",) if fields.models or fields.fallbacks or not start.model else ()
        if is_covered or not (limits.covers(start, fields.tier, unknown) or tags.limits):
            (journal.append_or_keep if is_under_way else journal.append)(start)
            return new_call(journal, book, start, meter)
        unsent = unsent_request(book, start, endpoint, fields, headers, body)
        bounds = endpoint.spec.request_bounds(unsent)
        if bounds.stored:
            start = replace(start, stored_input=bounds.stored.key, shown_tokens=bounds.shown_tokens)

        def begin(verdict: Verdict, settle: "Callable[[Call], None] | None") -> LiveCall:
            start, estimator.stored_tokens = verdict.start, verdict.stored_tokens
            if start.output_cap:
                request.new_body = unsent.with_output_cap(start.output_cap, request.new_body)
            return new_call(journal, book, start, meter, settle)

        asked = HoldRequest(start, bounds, tags.limits, HoldTerms(request.may_cap), is_under_way)
        reader = request.stream_reader if can_hold_grow(unsent, bounds) else None
        # A job's hold cannot wait: if a sync saw the result first, the job would pay all of it.
        settle = settle_later if settle_later and not tags.limits else limits.settle
        return PendingCall(journal, limits, asked, book.settings.holds, reader, settle, begin)
