"""The connection to the server. It is `http.client`, which the tracker does not hook."""

import http.client
import os
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC
from functools import cached_property
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from tokenbook.budgets import rejections
from tokenbook.budgets.scope import blocking_scopes
from tokenbook.config.sections import Budget
from tokenbook.keys.key import KEY_HEADER
from tokenbook.metering.tags import parse_tags
from tokenbook.model.call import STARTED, Call
from tokenbook.model.errors import Rejection, TokenbookError
from tokenbook.model.usage import RequestBounds
from tokenbook.remote.messages import (
    MAX_RECORDS,
    REPORT_PATH,
    ClientReport,
    HoldRequest,
    HoldResponse,
    ReportResponse,
    ServerSettings,
    attribute_to_key,
    encode_record,
)
from tokenbook.remote.server import RemoteServer
from tokenbook.wire.decoding import BAD_JSON

TIMEOUT_SECONDS = 5
SLOW_SECONDS = 1
_RECEIPT = msgspec.json.Decoder(ReportResponse)


class ReportFailed(TokenbookError):
    """The report may or may not have been taken. `status` is None if no reply of ours came."""

    def __init__(self, message: str, status: int | None = None, is_outage: bool = False) -> None:
        super().__init__(message)
        # False where waiting will not help: a wrong key, address or certificate.
        self.status, self.is_outage = status, is_outage


class ServerConnection:
    """For any thread of one process."""

    def __init__(self, server: RemoteServer, on_terms: Callable[[ServerSettings], None]) -> None:
        self.server, self._on_terms = server, on_terms
        self._url = urlsplit(server.url)
        self._session, self._terms_mark = os.urandom(16).hex(), ""
        self._idle: deque[http.client.HTTPConnection] = deque()
        # Why the latest report failed, if it did, and whether it was slow to.
        self.trouble: ReportFailed | None = None
        self.is_slow_to_fail = False

    def report(self, **fields: Any) -> ReportResponse:
        """Takes the fields of a Report. Raises Unanswered."""
        began = monotonic()
        try:
            receipt = self._receipt(
                msgspec.json.encode(ClientReport(self._session, self._terms_mark, **fields))
            )
        except ReportFailed as error:
            self.trouble = error
            self.is_slow_to_fail = monotonic() - began > SLOW_SECONDS
            raise
        self.trouble, self.is_slow_to_fail = None, False
        if receipt.terms:
            self._on_terms(receipt.terms)
            self._terms_mark = receipt.terms_mark
        return receipt

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _receipt(self, body: bytes) -> ReportResponse:
        where = f"the server at {self.server.url}"
        try:
            status, answer = self._exchange(body)
        except ssl.SSLCertVerificationError as error:
            fix = "Name its authority's file in SSL_CERT_FILE."
            raise ReportFailed(f"the certificate of {where} is not trusted. {fix}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ReportFailed(f"{where} cannot be reached.", is_outage=True) from error
        is_outage = status >= 500
        with suppress(*BAD_JSON, LookupError, TypeError):
            if status == 200:
                return _RECEIPT.decode(answer)
            said = str(msgspec.json.decode(answer)["error"]["message"])[:500]
            raise ReportFailed(
                f"{where} says: {said.removeprefix('tokenbook: ')}", status, is_outage
            )
        message = f"{where} answers {status}, and not as this version of tokenbook does."
        raise ReportFailed(message, None, is_outage)

    def _exchange(self, body: bytes) -> tuple[int, bytes]:
        # The server may have closed an idle connection, and a report can be sent twice.
        with suppress(IndexError, ConnectionError, ssl.SSLError):
            return self._send(self._idle.pop(), body)
        host, port = self._url.hostname or "", self._url.port
        if self._url.scheme == "http":
            return self._send(http.client.HTTPConnection(host, port, TIMEOUT_SECONDS), body)
        secure = http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS, context=self._tls)
        return self._send(secure, body)

    def _send(self, connection: http.client.HTTPConnection, body: bytes) -> tuple[int, bytes]:
        headers = {KEY_HEADER: self.server.key, "content-type": "application/json"}
        try:
            connection.request("POST", self._url.path + REPORT_PATH, body, headers)
            reply = connection.getresponse()
            answer = reply.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return reply.status, answer

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


MAX_WAITING_RECORDS = 40_000
# With its last record, under the 1 MB that reverse proxies take by default.
BATCH_BYTES = 2**19
GATHER_SECONDS = 0.05
RETRY_SECONDS = 0.5
# Renews the lease on its calls in flight, and brings any new budget.
HEARTBEAT_SECONDS = 2
FLUSH_SECONDS = 5


class Outbox:
    """`append` never raises and takes no lock, since a finalizer or a signal may call it."""

    # The server puts its own name for this process in its place.
    writer = "remote"

    def __init__(self, link: ServerConnection, say_once: Callable[[str], None]) -> None:
        self._link, self._say_once = link, say_once
        self._waiting: deque[Call] = deque(maxlen=MAX_WAITING_RECORDS)
        # Taken from those, and kept until the server has them.
        self._batch: list[msgspec.Raw] = []
        self._turn = threading.RLock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._is_running = self._is_filling = self._is_disowned = self._has_finalizer = False

    @property
    def is_behind(self) -> bool:
        # In the order that a record moves, so that one on its way is not missed.
        return bool(self._waiting or self._is_filling or self._batch)

    def append(self, record: Call) -> None:
        if self._is_disowned or record.client_reported:  # The server has that one already.
            return
        if len(self._waiting) == MAX_WAITING_RECORDS:
            self._say_once(
                f"{MAX_WAITING_RECORDS:,} records are waiting for {self._link.server.url}, so the "
                "oldest are being lost."
            )
        self._waiting.append(record)
        self.start()
        if self._wake.empty():
            self._wake.put(None)
        if record.revision != STARTED and self._may_be_killed() and not self._link.trouble:
            self.flush()

    def _may_be_killed(self) -> bool:
        """`multiprocessing` skips atexit in its children, and ends a pool's with a signal."""
        processes = sys.modules.get("multiprocessing.process")
        if not (processes and processes.parent_process()):
            return False
        if not self._has_finalizer:
            self._has_finalizer = True
            sys.modules["multiprocessing.util"].Finalize(None, self.close, exitpriority=0)
        return bool(processes.current_process().daemon)

    def start(self) -> None:
        if self._is_running or sys.is_finalizing():
            return
        self._is_running = True
        with suppress(RuntimeError):
            threading.Thread(target=self._run, name="tokenbook", daemon=True).start()

    def flush(self) -> bool:
        """Whether the server now has every record."""
        return not self.is_behind or self.send()

    def send(self, is_last: bool = False) -> bool:
        """All that waits, or else an empty report."""
        if self._is_disowned or not self._turn.acquire(timeout=FLUSH_SECONDS):
            return False
        try:
            # No more than waits now, or a busy program's flush would never end.
            left = len(self._waiting)
            while True:
                if not self._batch:
                    left -= self._fill_batch()
                is_all = left <= 0 or not self._waiting
                self._send_batch(is_last and is_all)
                if is_all:
                    return True
        except ReportFailed as error:
            self._say_once(f"{error} Rows wait in memory, and are sent when it takes them.")
            return False
        finally:
            self._turn.release()

    def close(self) -> None:
        """As the process ends. A server that is restarting gets a few seconds."""
        deadline = time.monotonic() + FLUSH_SECONDS
        if self._is_disowned or (self._link.trouble and not self.is_behind):
            return
        while not self.send(is_last=True) and self.is_behind:
            trouble = self._link.trouble
            if time.monotonic() > deadline or (trouble and trouble.status in (401, 403)):
                lost = len(self._waiting) + len(self._batch)
                self._say_once(f"{lost:,} records never reached {self._link.server.url}.")
                return
            time.sleep(RETRY_SECONDS)

    def disown(self) -> None:
        """In a forked child: what waits, and the calls in flight, are the parent's."""
        self._is_disowned = True

    def _fill_batch(self) -> int:
        latest: dict[str, bytes] = {}  # A call's result makes its start needless.
        size = taken = 0
        self._is_filling = True
        while self._waiting and len(latest) < MAX_RECORDS and size < BATCH_BYTES:
            record = self._waiting.popleft()
            latest[record.id] = encode_record(record)
            size, taken = size + len(latest[record.id]), taken + 1
        self._batch = list(map(msgspec.Raw, latest.values()))
        self._is_filling = False
        return taken

    def _send_batch(self, is_last: bool) -> None:
        batch = self._batch
        try:
            complaint = self._link.report(records=batch, is_last=is_last).complaint
        except ReportFailed as error:
            if error.status not in (400, 413):  # Those would hold up every later record for ever.
                raise
            complaint = str(error).removesuffix(".")
        if complaint:
            self._say_once(f"a call was not booked: {complaint}.")
        if self._batch is batch:
            self._batch = []

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                self._wake.get(timeout=0 if self._link.trouble else HEARTBEAT_SECONDS)
            time.sleep(GATHER_SECONDS if self.send() else RETRY_SECONDS)


def _for_any_model(budget: Budget) -> Budget:
    """Only the server's price book knows every name that a model goes by."""
    where = {name: values for name, values in budget.where.items() if name != "model"}
    unless = {name: values for name, values in budget.unless.items() if name != "model"}
    return replace(budget, where=where, unless=unless)


class BudgetCoverage:
    """Which calls may be under a `block` budget."""

    def __init__(self, terms: ServerSettings) -> None:
        self._key = terms.key_name, parse_tags(terms.key_tags)
        self.scopes = blocking_scopes(map(_for_any_model, terms.budgets), UTC)

    def as_booked(self, record: Call) -> Call:
        return attribute_to_key(record, *self._key)

    def covers(self, start: Call, tier: str | None) -> bool:
        if not self.scopes:
            return False
        start = replace(self.as_booked(start), tier=tier)
        return any(scope.allowance_of(start) is not None for scope in self.scopes)


class RemoteLimits:
    """`budgets.gate.Gate` describes each method."""

    def __init__(
        self, link: ServerConnection, coverage: Callable[[], BudgetCoverage | None]
    ) -> None:
        self._link, self._coverage = link, coverage
        # Results go with the next hold too, which must not find their holds in its way.
        self._settled: dict[str, Call] = {}

    def covers(self, start: Call, tier: str | None) -> bool:
        coverage = self._coverage()  # None until the server has been heard from.
        return coverage is None or coverage.covers(start, tier)

    def admit(
        self,
        start: Call,
        ceiling: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        try:
            verdict = self._ask(HoldRequest(_raw(start), ceiling, dict(limits), is_under_way))
        except ReportFailed as error:
            write(start)
            if error.status in (400, 401, 403):
                return start, Rejection(error.status, "hold_refused", f"{error} It was not sent.")
            if (fails_open := self._link.server.fails_open) is None:
                fails_open = error.is_outage and not limits and self._coverage() is None
            return start, None if fails_open else rejections.for_failure(_sentence(error))
        start = replace(start, held_nanos=verdict.held_nanos, asked_model=verdict.asked_model)
        refusal = verdict.refusal
        # The server has recorded a call that it stopped, and the id is then the one in its ledger.
        is_recorded = refusal is not None and not is_under_way
        start = replace(start, id=verdict.call_id, client_reported=is_recorded)
        write(start)
        return start, Rejection(*msgspec.structs.astuple(refusal)) if refusal else None

    def settle(self, result: Call) -> None:
        self._settled[result.id] = result

    def _ask(self, hold: HoldRequest) -> HoldResponse:
        if self._link.is_slow_to_fail and (trouble := self._link.trouble):
            raise ReportFailed(str(trouble))  # The outbox is trying, so no call has to wait.
        settled = list(self._settled.copy().values())
        records = [_raw(result) for result in settled[-MAX_RECORDS // 20 :]]
        verdict = self._link.report(records=records, hold=hold).verdict
        for result in settled:
            self._settled.pop(result.id, None)
        assert verdict is not None
        return verdict


def _raw(record: Call) -> msgspec.Raw:
    return msgspec.Raw(encode_record(record))


def _sentence(error: Exception) -> str:
    return str(error)[:1].upper() + str(error)[1:]
