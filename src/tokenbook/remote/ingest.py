"""The server's side: books a key holder's records at its own prices, and takes their holds."""

import hashlib
import hmac

import msgspec
from msgspec.structs import replace

from tokenbook.config.settings import Settings
from tokenbook.keys.key import Key
from tokenbook.ledger import leases
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.metering.denial import turned_down
from tokenbook.metering.digests import digest
from tokenbook.metering.recorder import CallRecorder
from tokenbook.metering.tags import Tags
from tokenbook.model.call import FIRST_RESULT, STARTED, Call
from tokenbook.model.errors import Denied, InputError
from tokenbook.model.periods import now_ms
from tokenbook.remote.attribute import stamped
from tokenbook.remote.messages import (
    SEAL_MARK,
    HoldRequest,
    Receipt,
    Refusal,
    Report,
    Terms,
    Verdict,
)
from tokenbook.remote.validate import MAX_CALL_NANOS, check_ceiling, vetted
from tokenbook.wire.decoding import BAD_JSON

# A hold counts in the period of the call's time.
MAX_CLOCK_GAP_MS = 5 * 60_000
_REVISIONS = 1024
_REPORT = msgspec.json.Decoder(Report)


class Intake:
    """It keeps nothing between reports, so that any worker can take any of them."""

    def __init__(self, door: CallRecorder) -> None:
        self._door = door
        self._journals = door.prices.home / JOURNAL_FOLDER
        self._terms: dict[str, tuple[Settings, Terms, str]] = {}

    def take(self, body: bytes, key: Key, key_tags: Tags) -> Receipt:
        """Raises Denied or LedgerError. Some records may have been booked by then."""
        try:
            report = _REPORT.decode(body)
        except BAD_JSON:
            raise Denied(400, "bad_report", "this is not a report of tokenbook.track().") from None
        sender = _Sender(self._door, key, key_tags, report.session)
        complaint = None
        with leases.renewed(self._journals, sender.writer, report.is_last):
            for raw in report.records:
                try:
                    sender.book(raw)
                except InputError as error:
                    complaint = str(error)
            verdict = sender.hold(report.hold) if report.hold else None
        terms, mark = self._terms_for(key)
        return Receipt(mark, None if mark == report.terms_mark else terms, complaint, verdict)

    def _terms_for(self, key: Key) -> tuple[Terms, str]:
        settings, known = self._door.prices.book.settings, self._terms.get(key.hash)
        if known is None or known[0] is not settings:
            terms = Terms.of(settings, key.name, key.tags)
            known = self._terms[key.hash] = settings, terms, digest(msgspec.json.encode(terms))
        return known[1:]


class _Sender:
    def __init__(self, door: CallRecorder, key: Key, key_tags: Tags, session: str) -> None:
        self._door, self._key, self._key_tags = door, key, key_tags
        self.writer = digest(f"{key.hash} {session}".encode())
        self._time_ms = now_ms()

    def book(self, raw: msgspec.Raw) -> None:
        _, record = self._read(raw)
        if record.revision != STARTED:
            cost = record.cost_nanos or 0
            if cost > MAX_CALL_NANOS:
                raise InputError(f"it would cost more than ${MAX_CALL_NANOS // 10**9:,}")
            # A call's dearest result is its last word, so that none can take spend back.
            order = cost * _REVISIONS + min(record.revision, _REVISIONS - 1)
            record = replace(record, revision=FIRST_RESULT + order)
            if record.held_nanos:
                self._door.limits.settle(record)
        self._door.journal.append(record)

    def hold(self, asked: HoldRequest) -> Verdict:
        try:
            own_id, start = self._read(asked.start)
            check_ceiling(asked.ceiling)
            if start.revision != STARTED or abs(start.time_ms - self._time_ms) > MAX_CLOCK_GAP_MS:
                raise InputError("the program's clock is over five minutes from the server's")
        except InputError as error:
            raise Denied(400, "bad_report", f"the call cannot be held: {error}.") from None
        journal, limits = self._door.journal, self._door.limits
        start, denied = limits.admit(
            start, asked.ceiling, asked.limits, journal.append, asked.is_under_way
        )
        refusal = None
        if denied:
            refusal = Refusal(denied.status, denied.code, str(denied), denied.retry_seconds)
        if denied and not asked.is_under_way:
            journal.append_or_keep(turned_down(start, denied))
            return Verdict(start.id, None, None, refusal)
        sealed_id = f"{own_id}{SEAL_MARK}{self._seal(start)}"
        return Verdict(sealed_id, start.held_nanos, start.asked_model, refusal)

    def _read(self, raw: msgspec.Raw) -> tuple[str, Call]:
        """The sender's id for a record, and the record as the ledger will have it."""
        record = vetted(raw, self._time_ms)
        own_id, _, seal = record.id.partition(SEAL_MARK)
        record = stamped(record, self._key.name, self._key_tags)
        if not (seal and hmac.compare_digest(seal.encode(), self._seal(record).encode())):
            record = replace(record, held_nanos=None, asked_model=None)
        record = replace(record, writer=self.writer if record.revision == STARTED else None)
        return own_id, self._door.prices.book.reprice(record)

    def _seal(self, record: Call) -> str:
        """Lets a hold come back with its result, and still be our word."""
        hold = ascii((record.id, record.held_nanos, record.asked_model)).encode()
        return hmac.new(self._key.salt.encode(), hold, hashlib.sha256).hexdigest()[:24]
