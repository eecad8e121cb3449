"""Opens the record of a call that is about to be sent, from the proxy or from the process."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, Self

import msgspec

from tokenbook.config.settings import Account
from tokenbook.metering.limits import Limits, rejection_record
from tokenbook.metering.live import LiveCall, RecordSink, new_call_id
from tokenbook.metering.prompts import prompt_storage
from tokenbook.metering.request_info import attempt_number, credential, with_pricing_headers
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.metering.tags import UNTAGGED, Tags
from tokenbook.model.periods import now_ms
from tokenbook.pricing.current import CurrentPrices
from tokenbook.providers.profile import Provider
from tokenbook.wire.decoding import short_name
from tokenbook.wire.request import (
    RequestFields,
    RequestWithPrompt,
    decompressed,
    key_fingerprint,
    with_usage_requested,
)
from tokenbook.wire.routes import Endpoint


class Destination(msgspec.Struct, frozen=True, kw_only=True):
    provider: Provider
    account: str | None
    region: str | None
    requests_usage: bool

    @classmethod
    def of(cls, account: Account, host_region: str | None, **more: Any) -> Self:
        wanted = account.settings.include_usage
        return cls(
            provider=account.provider,
            account=account.name,
            region=account.settings.region or host_region,
            requests_usage=account.provider.quirks.accepts_include_usage
            if wanted is None
            else wanted,
            **more,
        )


def inspect_request(
    to: Destination,
    endpoint: Endpoint,
    body: bytes,
    encoding: str | None,
    headers: Mapping[str, str],
) -> tuple[RequestFields, bytes | None]:
    """What a request asks for, and the uncompressed body to send instead if usage must be added."""
    content = decompressed(body, encoding) if encoding else body
    asked = endpoint.spec.read_request(content)
    amended = None
    if asked.streams_without_usage and to.requests_usage and endpoint.spec.needs_usage_requested:
        amended = with_usage_requested(content, asked)
    return with_pricing_headers(asked, headers), amended


@lru_cache(maxsize=64)
def _identify_caller(
    key: str | None, query: str, user_agent: str | None
) -> tuple[str | None, str | None]:
    return key_fingerprint(key, query), short_name(user_agent)


class CallRecorder:
    def __init__(
        self,
        source: str,
        journal: RecordSink,
        prices: CurrentPrices,
        limits: Limits,
        tags: Tags = UNTAGGED,
    ) -> None:
        """`tags` go on every call that does not have its own of the same name."""
        self.journal, self.prices, self.limits = journal, prices, limits
        self._source, self._tags = source, tags

    def begin_call(
        self,
        to: Destination,
        endpoint: Endpoint,
        asked: RequestFields,
        headers: Mapping[str, str],
        query: str,
        tags: Tags,
        body: bytes,
        is_under_way: bool = False,
        key: str | None = None,
    ) -> LiveCall:
        """Unless the call `is_under_way`, raises LedgerError or Denied if it must not be sent.

        `key` is the name of the tokenbook key that it came with.
        """
        time_ms, journal, book = now_ms(), self.journal, self.prices.book
        fingerprint, client = _identify_caller(
            credential(headers), query, headers.get("user-agent")
        )
        tags = self._tags if tags is UNTAGGED else tags.over(self._tags)
        bodies, prefixes, kept = book.settings.bodies, None, asked
        if isinstance(asked, RequestWithPrompt):
            prefixes = prompt_storage(self.prices.home).prefixes(asked, bodies)
            kept = asked.without_prompt()
        capture = ResponseMeter(book, to.provider, endpoint, kept)
        start = capture.start_record(
            new_call_id(time_ms),
            time_ms,
            self._source,
            tags,
            account=to.account,
            region=to.region,
            key=key or fingerprint,
            client=client,
            attempt=attempt_number(headers),
            writer=journal.writer,
            prefixes=prefixes,
        )
        write = journal.append_or_keep if is_under_way else journal.append
        if not start.creates:
            return LiveCall(journal, start, capture)
        new_call: Callable[..., LiveCall] = LiveCall
        # A WebSocket's turn has no body.
        if bodies.store and body and endpoint.spec.prompt and bodies.stores(tags.feature):
            from tokenbook.metering.transcripts import BodyRecording, TranscribedCall

            recording = BodyRecording(self.prices.home, bodies, endpoint, body, headers, query)
            new_call = partial(TranscribedCall, recording)
        if not (self.limits.covers(start, asked.tier) or tags.limits):
            write(start)
            return new_call(journal, start, capture)
        if encoding := headers.get("content-encoding"):
            body = decompressed(body, encoding)
        ceiling = endpoint.spec.request_bounds(to.provider, asked, body, book.settings.holds)
        start, denied = self.limits.admit(start, ceiling, tags.limits, write, is_under_way)
        if denied and not is_under_way:
            journal.append_or_keep(rejection_record(start, denied))
            denied.call_id = start.id
            raise denied
        call = new_call(journal, start, capture, self.limits.settle if start.held_nanos else None)
        call.denied = denied
        return call
