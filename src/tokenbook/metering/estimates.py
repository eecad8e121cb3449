"""Measures one call's request and response, and gives it an estimate if its usage is incomplete."""

import re

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.metering.recent_calls import RecentCalls
from tokenbook.model.call import Call
from tokenbook.model.estimate import EstimateBasis, Extent
from tokenbook.pricing.book import PriceBook, priced_model
from tokenbook.pricing.estimate import needs_estimate, with_estimate
from tokenbook.pricing.history import ModelHistory
from tokenbook.wire.decoding import short_name
from tokenbook.wire.prompt_size import measure_request
from tokenbook.wire.request import read_form_or_json
from tokenbook.wire.response import ResponseReader
from tokenbook.wire.routes import Endpoint, api_named

# Measuring a request takes time, and few calls need it. So a request is kept until its call ends
# if it is small, or while the larger ones that are kept stay within their allowance.
_SMALL_BYTES, _ALLOWANCE_BYTES = 2**17, 2**24
# A gateway gave up waiting, so the provider had the request and went on working.
_TIMEOUT_STATUSES = (408, 499, 504, 524)
_UNSEEN_REQUEST = EstimateBasis()
_REFERENCE = re.compile(
    rb'"(?:conversation"|prompt"\s*:\s*\{|item_reference"|(?:file|document)_?(?:id|[uU]r[il])")'
)


class _LargeBody:
    """Counts against the allowance for as long as it exists."""

    kept_bytes = 0

    def __init__(self, size: int) -> None:
        self._size = size
        _LargeBody.kept_bytes += size

    def __del__(self) -> None:
        type(self).kept_bytes -= self._size


class SeenResponse(msgspec.Struct, frozen=True, gc=False):
    """What the meter has of a call's response, besides its record."""

    reader: ResponseReader | None
    # Whether the request asked for a stream.
    streams: bool
    silent_ms: int | None
    priced_model: str | None
    # The output that the stream is taken to have had, if it was cut while nothing read it.
    assumed_tokens: int = 0


class CallEstimator:
    """Holds what one call's estimate needs, at next to no cost until the estimate is needed."""

    # What a limit's admission found the request's stored input to be.
    stored_tokens: int | None = None
    _measured: EstimateBasis | None = None
    _continued_id: str | None = None
    _claim: _LargeBody | None = None

    def __init__(
        self,
        endpoint: Endpoint,
        request: object = None,
        recent: RecentCalls | None = None,
    ) -> None:
        """`request` is the uncompressed body, as bytes or text, or its fields."""
        self._endpoint, self._request, self._recent = endpoint, request, recent
        spec = endpoint.spec
        # The other APIs are billed by something that no size shows, such as images or pages.
        self._applies = bool(spec.prompt or spec.socket or spec.has_only_input)
        if not self._applies:
            self._request = None
        elif type(request) is bytes and len(request) > _SMALL_BYTES:
            if _LargeBody.kept_bytes + len(request) > _ALLOWANCE_BYTES:
                self._measure_request()
            else:
                self._claim = _LargeBody(len(request))

    def _measure_request(self) -> EstimateBasis:
        if self._measured is None:
            spec, request = self._endpoint.spec, self._request
            self._measured, self._request, self._claim = _UNSEEN_REQUEST, None, None
            if isinstance(request, str):
                request = request.encode(errors="replace")
            fields = read_form_or_json(request) if isinstance(request, bytes) else request
            # A spoken turn is billed for the whole conversation, which its message does not show.
            if isinstance(fields, dict) and (spec.prompt or not spec.socket):
                model = self._endpoint.model or short_name(fields.get("model")) or ""
                self._measured = measure_request(fields, spec.prompt, spec.output, model)
                stored = spec.prompt.stored if spec.prompt else ()
                self._continued_id = short_name(next(filter(None, map(fields.get, stored)), None))
        return self._measured

    def apply(self, book: PriceBook, start: Call, record: Call, seen: SeenResponse) -> Call:
        """Return the record with its estimate. A complete one is remembered for later estimates."""
        recent = self._recent
        if not self._applies:
            return record
        if record.usage_status == "final":
            is_measurable = self._request and start.creates
            if recent and is_measurable and (recent.should_measure(record) or self._refers(record)):
                record = replace(record, likely_basis=self._basis(record, seen))
            if recent:
                recent.add(record, start.model)
            return record
        if not needs_estimate(record):
            return record
        basis = self._basis(record, seen)
        history = recent.history(book, record) if recent else ModelHistory()
        continued_id, self._continued_id = self._continued_id, None  # It is looked up only once.
        if recent and continued_id and self.stored_tokens is None:
            self.stored_tokens = recent.stored_tokens(book, history, continued_id)
        if basis.has_stored_prompt:
            is_known = record.input_tokens or history.stored_tokens(basis, record.model) is not None
            if recent and self.stored_tokens is None and not is_known:
                self.stored_tokens = recent.guess_stored_tokens(record, history)
            basis = replace(basis, stored_tokens=self.stored_tokens)
        return with_estimate(book, record, basis, history, seen.priced_model)

    def _refers(self, record: Call) -> bool:
        """Whether a complete call shows the size of stored input. Text alone is not searched."""
        body = self._request
        if not isinstance(body, bytes) or len(body) > 3 * (record.input_tokens or 0):
            return False
        return bool(_REFERENCE.search(body))

    def _basis(self, record: Call, seen: SeenResponse) -> EstimateBasis:
        reader, streams, silent_ms, _, assumed_tokens = astuple(seen)
        basis, extent = self._measure_request(), _extent(record, reader)
        if self._endpoint.spec.has_only_input:
            return replace(basis, extent=extent, silent_ms=silent_ms, max_output_tokens=0)
        if record.output_cap:
            basis = replace(basis, max_output_tokens=record.output_cap, has_own_cap=False)
        basis = replace(basis, extent=extent, silent_ms=silent_ms, is_buffered=not streams)
        if reader is None or extent in ("none", "failed"):
            return basis
        shown = reader.shown_output()
        shows_reasoning = reader.usage_reader.is_reasoning or shown.reasoning_tokens
        return replace(
            basis,
            is_buffered=not (streams or reader.is_stream),
            reasons=True if shows_reasoning else basis.reasons,
            answer_tokens=max(shown.answer_tokens, assumed_tokens - shown.reasoning_tokens),
            reasoning_tokens=shown.reasoning_tokens,
            audio_tokens=shown.audio_tokens,
            tool_calls=shown.tool_calls,
            fetched_tokens=shown.fetched_tokens,
            searches=shown.searches,
        )


def _extent(record: Call, reader: ResponseReader | None) -> Extent:
    if record.status is None:
        return "failed" if record.error == "upstream_broke" else "none"
    if record.status >= 300:
        return "none" if record.status in _TIMEOUT_STATUSES else "failed"
    state = reader.usage_reader if reader else None
    return "whole" if state and (state.complete or state.ended or state.finish_reason) else "cut"


def with_own_estimate(book: PriceBook, record: Call, recent: RecentCalls) -> Call:
    """Estimate a priced record from a client again, keeping only the client's measurements."""
    sent = record.likely_basis
    if record.usage_status == "final":
        record = replace(record, likely_basis=sent and replace(sent, items=()))
        recent.add(record, record.asked_model)
        return record
    if not (sent and needs_estimate(record)):
        return replace(record, likely_basis=None, likely_nanos=None)
    url_model = short_name(sent.items[0].model) if sent.items else record.model
    model = priced_model(api_named(record.api), url_model, record.model)
    return with_estimate(book, record, sent, recent.history(book, record), model)
