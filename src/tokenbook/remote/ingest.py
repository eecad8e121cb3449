"""The server's side: books a key holder's records at its own prices, and takes their holds."""

import hashlib
import hmac
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Settings
from tokenbook.keys.key import KEY_PREFIX, SECRET_PATTERN, VirtualKey
from tokenbook.ledger.journal import JOURNAL_FOLDER, renew_lease
from tokenbook.ledger.upgrade import decode_record
from tokenbook.metering.admission import admit_call
from tokenbook.metering.finished import digest
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import Tags, parse_tags
from tokenbook.model.call import BILLED, FIRST_RESULT, STARTED, TOKEN_FIELDS, Call
from tokenbook.model.errors import InputError, Rejection
from tokenbook.model.money import EXACT_JSON
from tokenbook.model.periods import DAY_MS, now_ms, parse_call_time_ms
from tokenbook.model.usage import RequestBounds
from tokenbook.providers.registry import provider_named
from tokenbook.remote.messages import (
    SIGNATURE_SEPARATOR,
    ClientReport,
    HoldRejection,
    HoldRequest,
    HoldResponse,
    ReportResponse,
    ServerSettings,
    attribute_to_key,
    record_tags,
    with_tags,
)
from tokenbook.wire.decoding import BAD_JSON

MAX_RECORD_BYTES = 2**18
MAX_TEXT_LENGTH = 2048
MAX_LINES = 256
# Storage is counted in token-seconds. Below these, the ledger's sums stay within 64 bits.
MAX_COUNT, MAX_QUANTITY = 10**10, 10**14
MAX_CALL_NANOS = 10_000 * 10**9

_SOURCES = ("track", "record")
# Only the server may set these fields, so whatever a client sent in them is replaced.
_SERVER_FIELDS = dict.fromkeys((
    "reported_nanos", "rejected_by", "rejected_limit_nanos", "unpriced_model", "prefixes",
    "summarizes", "marks",
)) | {"billing": BILLED, "repriced": 0, "corrections": 0}  # fmt: skip
_counts = attrgetter(*TOKEN_FIELDS, "latency_ms", "first_token_ms", "attempt", "status", "revision")
_times = attrgetter("time_ms", "price_time_ms", "expires_ms")
# fmt: off
_texts = attrgetter(
    "id", "provider", "account", "api", "endpoint", "client", "model", "response_id", "request_id",
    "error", "finish_reason", "tier", "region", "usage_note", "assumption", "asked_model",
    "completion_window", "mode",
)
# fmt: on


def validate_record(raw: msgspec.Raw, time_ms: int) -> Call:
    """Raises InputError. The record has yet to be stamped and priced."""
    if len(raw) > MAX_RECORD_BYTES:
        raise InputError(f"it is larger than {MAX_RECORD_BYTES // 1024} KB")
    sent = bytes(raw)
    try:
        # Not refused: a tag may be an end user's text, who could then keep calls off the book.
        record = decode_record(
            SECRET_PATTERN.sub("[key]", sent.decode()) if KEY_PREFIX.encode() in sent else sent
        )
        if record.raw_usage_json is not None:
            EXACT_JSON.decode(record.raw_usage_json)
    except (*BAD_JSON, ArithmeticError):
        raise InputError(
            "it is not a call's record. Give the program the server's version"
        ) from None
    _check(record, time_ms)
    provider = provider_named(record.provider)
    may_state = provider.quirks.stated_cost or not provider.is_built_in
    return replace(
        with_tags(record, parse_tags(record_tags(record).as_dict())),
        recorded_ms=time_ms,
        # The rates of any other day might be lower.
        price_time_ms=record.price_time_ms and record.time_ms,
        stated_nanos=record.stated_nanos if may_state else None,
        **_SERVER_FIELDS,
    )


def _check(record: Call, time_ms: int) -> None:
    lines = record.charges
    is_start = record.revision == STARTED and record.usage_status == "pending" and not lines
    if record.source not in _SOURCES or not (is_start or record.revision >= FIRST_RESULT):
        raise InputError("it is not of a tracked call")
    if any(ms is not None and parse_call_time_ms(ms) != ms for ms in _times(record)):
        raise InputError("its time is not that of a call")
    if record.time_ms > time_ms + DAY_MS:
        raise InputError("its time is in the future. Set the program's clock")
    texts = (*_texts(record), *(text for line in lines for text in (line.model, line.kind)))
    if any(text and (len(text) > MAX_TEXT_LENGTH or "\0" in text) for text in texts):
        raise InputError("a name in it is too long, or not text")
    if not (
        len(lines) <= MAX_LINES
        and _are_within(MAX_COUNT, *_counts(record), *(line.context_tokens for line in lines))
        and _are_within(MAX_QUANTITY, *(line.quantity for line in lines))
        and _are_within(MAX_CALL_NANOS, record.stated_nanos)
    ):
        raise InputError("a count in it is negative or too large")


def check_bounds(ceiling: RequestBounds) -> None:
    counts = (n for bound in ceiling.bounds for n in (bound.quantity, bound.context_tokens))
    if not _are_within(MAX_QUANTITY**2, *counts):
        raise InputError("a count in it is negative or too large")


def _are_within(most: int, *numbers: int | None) -> bool:
    return all(number is None or 0 <= number <= most for number in numbers)


# A hold counts in the period of the call's time.
MAX_CLOCK_GAP_MS = 5 * 60_000
_REPORT = msgspec.json.Decoder(ClientReport)


class ReportIngester:
    """It keeps nothing between reports, so that any worker can take any of them."""

    def __init__(self, door: CallRecorder) -> None:
        self._door = door
        self._journals = door.prices.home / JOURNAL_FOLDER
        self._terms: dict[str, tuple[Settings, ServerSettings, str]] = {}

    def take(self, body: bytes, key: VirtualKey, key_tags: Tags) -> ReportResponse:
        """Raises Denied or LedgerError. Some records may have been booked by then."""
        try:
            report = _REPORT.decode(body)
        except BAD_JSON:
            raise Rejection(
                400, "bad_report", "this is not a report of tokenbook.track()."
            ) from None
        sender = _Sender(self._door, key, key_tags, report.session)
        complaint = None
        with renew_lease(self._journals, sender.writer, report.is_last):
            for raw in report.records:
                try:
                    sender.book(raw)
                except InputError as error:
                    complaint = str(error)
            verdict = sender.hold(report.hold) if report.hold else None
        terms, mark = self._terms_for(key)
        return ReportResponse(
            mark, None if mark == report.terms_mark else terms, complaint, verdict
        )

    def _terms_for(self, key: VirtualKey) -> tuple[ServerSettings, str]:
        settings, known = self._door.prices.book.settings, self._terms.get(key.hash)
        if known is None or known[0] is not settings:
            terms = ServerSettings.of(settings, key.name, key.tags)
            known = self._terms[key.hash] = settings, terms, digest(msgspec.json.encode(terms))
        return known[1:]


class _Sender:
    def __init__(self, door: CallRecorder, key: VirtualKey, key_tags: Tags, session: str) -> None:
        self._door, self._key, self._key_tags = door, key, key_tags
        self.writer = digest(f"{key.hash} {session}".encode())
        self._time_ms = now_ms()

    def book(self, raw: msgspec.Raw) -> None:
        _, record = self._read(raw)
        if record.revision != STARTED:
            cost = record.cost_nanos or 0
            if cost > MAX_CALL_NANOS:
                raise InputError(f"it would cost more than ${MAX_CALL_NANOS // 10**9:,}")
            record = replace(record, reported_nanos=cost)
            if record.held_nanos:
                self._door.limits.settle(record)
        self._door.journal.append(record)

    def hold(self, asked: HoldRequest) -> HoldResponse:
        try:
            own_id, start = self._read(asked.start)
            check_bounds(asked.ceiling)
            if start.revision != STARTED or abs(start.time_ms - self._time_ms) > MAX_CLOCK_GAP_MS:
                raise InputError("the program's clock is over five minutes from the server's")
        except InputError as error:
            raise Rejection(400, "bad_report", f"the call cannot be held: {error}.") from None
        journal, limits = self._door.journal, self._door.limits
        start, denied = admit_call(
            journal, limits, start, asked.ceiling, asked.limits, asked.is_under_way
        )
        refusal = None
        if denied:
            refusal = HoldRejection(denied.status, denied.code, str(denied), denied.retry_seconds)
        if denied and not asked.is_under_way:
            return HoldResponse(start.id, None, None, refusal)
        sealed_id = f"{own_id}{SIGNATURE_SEPARATOR}{self._seal(start)}"
        return HoldResponse(sealed_id, start.held_nanos, start.asked_model, refusal)

    def _read(self, raw: msgspec.Raw) -> tuple[str, Call]:
        """The sender's id for a record, and the record as the ledger will have it."""
        record = validate_record(raw, self._time_ms)
        own_id, _, seal = record.id.partition(SIGNATURE_SEPARATOR)
        record = attribute_to_key(record, self._key.name, self._key_tags)
        if not (seal and hmac.compare_digest(seal.encode(), self._seal(record).encode())):
            record = replace(record, held_nanos=None, asked_model=None)
        record = replace(record, writer=self.writer if record.revision == STARTED else None)
        return own_id, self._door.prices.book.reprice(record)

    def _seal(self, record: Call) -> str:
        """Lets a hold come back with its result, and still be our word."""
        hold = ascii((record.id, record.held_nanos, record.asked_model)).encode()
        return hmac.new(self._key.salt.encode(), hold, hashlib.sha256).hexdigest()[:24]
