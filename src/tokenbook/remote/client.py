"""The tracked program's side: sends its records to the server, and asks it to admit calls."""

import http.client
import os
import ssl
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC
from functools import cached_property
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import astuple, replace

from tokenbook.budgets import rejections
from tokenbook.budgets.scope import blocking_scopes
from tokenbook.config.sections import Budget
from tokenbook.keys.key import KEY_HEADER
from tokenbook.metering.tags import parse_tags
from tokenbook.model.call import STARTED, Call
from tokenbook.model.errors import Rejection, TokenbookError, as_sentence
from tokenbook.model.usage import RequestBounds
from tokenbook.remote import messages
from tokenbook.remote.messages import HoldRequest, HoldResponse, ReportResponse, ServerSettings
from tokenbook.remote.server import RemoteServer
from tokenbook.wire.decoding import BAD_JSON

TIMEOUT_SECONDS = 5
SLOW_SECONDS = 1
MAX_WAITING_RECORDS = 40_000
# With one more record, a batch is still under the 1 MB that reverse proxies accept by default.
BATCH_BYTES = 2**19
GATHER_SECONDS = 0.05
RETRY_SECONDS = 0.5
# A heartbeat renews the lease on the calls in flight, and fetches any new budget.
HEARTBEAT_SECONDS = 2
FLUSH_SECONDS = 5
_RESPONSE = msgspec.json.Decoder(ReportResponse)


class ReportFailed(TokenbookError):
    """The server may or may not have the report. `status` is None if tokenbook did not respond."""

    def __init__(self, message: str, status: int | None = None, is_outage: bool = False) -> None:
        super().__init__(message)
        # It is not an outage if waiting will not help, as with a wrong key, address or certificate.
        self.status, self.is_outage = status, is_outage


class ServerConnection:
    """Posts reports from any thread. It uses `http.client`, which the tracker does not hook."""

    def __init__(self, server: RemoteServer, on_settings: Callable[[ServerSettings], None]) -> None:
        self.server, self._on_settings = server, on_settings
        self._url = urlsplit(server.url)
        self._session, self._settings_version = os.urandom(16).hex(), ""
        self._idle: deque[http.client.HTTPConnection] = deque()
        # Why the latest report failed, if it did, and whether the failure took long.
        self.failure: ReportFailed | None = None
        self.is_slow_to_fail = False

    def report(self, **fields: Any) -> ReportResponse:
        """Send a `ClientReport` with these fields. Raises ReportFailed."""
        began = monotonic()
        report = messages.ClientReport(self._session, self._settings_version, **fields)
        try:
            response = self._post(msgspec.json.encode(report))
        except ReportFailed as error:
            self.failure = error
            self.is_slow_to_fail = monotonic() - began > SLOW_SECONDS
            raise
        self.failure, self.is_slow_to_fail = None, False
        if response.settings:
            self._on_settings(response.settings)
            self._settings_version = response.settings_version
        return response

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _post(self, body: bytes) -> ReportResponse:
        where = f"the server at {self.server.url}"
        try:
            status, content = self._exchange(body)
        except ssl.SSLCertVerificationError as error:
            fix = "Set SSL_CERT_FILE to the file of its certificate authority."
            raise ReportFailed(f"the certificate of {where} is not trusted. {fix}") from error
        except (OSError, http.client.HTTPException) as error:
            raise ReportFailed(f"{where} cannot be reached.", is_outage=True) from error
        is_outage = status >= 500
        with suppress(*BAD_JSON, LookupError, TypeError):
            if status == 200:
                return _RESPONSE.decode(content)
            text = str(msgspec.json.decode(content)["error"]["message"])[:500]
            message = f"{where} says: {text.removeprefix('tokenbook: ')}"
            raise ReportFailed(message, status, is_outage)
        message = f"{where} responded with {status}, in a form that this tokenbook does not know."
        raise ReportFailed(message, None, is_outage)

    def _exchange(self, body: bytes) -> tuple[int, bytes]:
        # The server may have closed an idle connection, and it is safe to send a report twice.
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
            connection.request("POST", self._url.path + messages.REPORT_PATH, body, headers)
            response = connection.getresponse()
            content = response.read()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return response.status, content

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()


class Outbox:
    """Replaces the journal: records wait in memory, and a thread sends them to the server."""

    # The server replaces this with its own name for the process.
    writer = "remote"

    def __init__(self, connection: ServerConnection, warn_once: Callable[[str], None]) -> None:
        self._connection, self._warn_once, self._url = connection, warn_once, connection.server.url
        self._waiting: deque[Call] = deque(maxlen=MAX_WAITING_RECORDS)
        # The records being sent. They are kept until the server has them.
        self._batch: list[msgspec.Raw] = []
        self._send_lock = threading.RLock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._is_running = self._is_filling = self._is_disowned = self._has_finalizer = False

    @property
    def is_behind(self) -> bool:
        # Checked in the order that a record moves, so that one in transit is not missed.
        return bool(self._waiting or self._is_filling or self._batch)

    def append(self, record: Call) -> None:
        """This never raises or takes a lock, since a finalizer or a signal handler may call it."""
        if self._is_disowned or record.client_reported:  # The server has that one already.
            return
        if len(self._waiting) == MAX_WAITING_RECORDS:
            backlog = f"{MAX_WAITING_RECORDS:,} records are waiting for {self._url}"
            self._warn_once(f"{backlog}, so the oldest are being lost.")
        self._waiting.append(record)
        self.start()
        if self._wake.empty():
            self._wake.put(None)
        if record.revision != STARTED and self._may_be_killed() and not self._connection.failure:
            self.flush()

    def _may_be_killed(self) -> bool:
        """`multiprocessing` skips atexit in its children, and kills a pool's workers."""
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
        """Returns whether the server now has every record."""
        return not self.is_behind or self.send()

    def send(self, is_last: bool = False) -> bool:
        """Send all waiting records, or an empty report if there are none."""
        if self._is_disowned or not self._send_lock.acquire(timeout=FLUSH_SECONDS):
            return False
        try:
            # Send only what is waiting now, or a busy program's flush would never end.
            left = len(self._waiting)
            while True:
                if not self._batch:
                    left -= self._fill_batch()
                is_done = left <= 0 or not self._waiting
                self._send_batch(is_last and is_done)
                if is_done:
                    return True
        except ReportFailed as error:
            self._warn_once(f"{error} Records wait in memory until it accepts them.")
            return False
        finally:
            self._send_lock.release()

    def close(self) -> None:
        """Send the last report as the process ends. A restarting server gets a few seconds."""
        deadline = monotonic() + FLUSH_SECONDS
        if self._is_disowned or (self._connection.failure and not self.is_behind):
            return
        while not self.send(is_last=True) and self.is_behind:
            failure = self._connection.failure
            if monotonic() > deadline or (failure and failure.status in (401, 403)):
                lost = len(self._waiting) + len(self._batch)
                self._warn_once(f"{lost:,} records never reached {self._url}.")
                return
            sleep(RETRY_SECONDS)

    def disown(self) -> None:
        """Call this in a forked child: the waiting records and calls in flight are the parent's."""
        self._is_disowned = True

    def _fill_batch(self) -> int:
        latest: dict[str, msgspec.Raw] = {}  # A call's result replaces its start record.
        size = taken = 0
        self._is_filling = True
        while self._waiting and len(latest) < messages.MAX_RECORDS and size < BATCH_BYTES:
            record = self._waiting.popleft()
            latest[record.id] = messages.encode_record(record)
            size, taken = size + len(latest[record.id]), taken + 1
        self._batch = list(latest.values())
        self._is_filling = False
        return taken

    def _send_batch(self, is_last: bool) -> None:
        batch = self._batch
        try:
            record_error = self._connection.report(records=batch, is_last=is_last).record_error
        except ReportFailed as error:
            if error.status not in (400, 413):  # Retrying those would block all later records.
                raise
            record_error = str(error).removesuffix(".")
        if record_error:
            self._warn_once(f"a call was not recorded: {record_error}.")
        if self._batch is batch:
            self._batch = []

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                self._wake.get(timeout=0 if self._connection.failure else HEARTBEAT_SECONDS)
            sleep(GATHER_SECONDS if self.send() else RETRY_SECONDS)


def _for_any_model(budget: Budget) -> Budget:
    """Only the server's price book knows every name that a model goes by."""
    where = {name: values for name, values in budget.where.items() if name != "model"}
    unless = {name: values for name, values in budget.unless.items() if name != "model"}
    return replace(budget, where=where, unless=unless)


class BudgetCoverage:
    """Decides which calls may be under one of the server's blocking budgets."""

    def __init__(self, settings: ServerSettings) -> None:
        self._key = settings.key_name, parse_tags(settings.key_tags)
        self.scopes = blocking_scopes(map(_for_any_model, settings.budgets), UTC)

    def attribute(self, record: Call) -> Call:
        return messages.attribute_to_key(record, *self._key)

    def covers(self, start: Call, tier: str | None) -> bool:
        if not self.scopes:
            return False
        start = replace(self.attribute(start), tier=tier)
        return any(scope.allowance_of(start) is not None for scope in self.scopes)


class RemoteLimits:
    """Implements `Limits` by asking the server. `BudgetEnforcer` describes each method."""

    def __init__(
        self, connection: ServerConnection, coverage: Callable[[], BudgetCoverage | None]
    ) -> None:
        self._connection, self._coverage = connection, coverage
        # Results are also sent with the next hold, so that their own holds do not block it.
        self._settled: dict[str, Call] = {}

    def covers(self, start: Call, tier: str | None) -> bool:
        coverage = self._coverage()  # None until the server has responded.
        return coverage is None or coverage.covers(start, tier)

    def admit(
        self,
        start: Call,
        request: RequestBounds,
        limits: Mapping[str, int],
        write: Callable[[Call], None],
        is_under_way: bool = False,
    ) -> tuple[Call, Rejection | None]:
        asked = HoldRequest(messages.encode_record(start), request, dict(limits), is_under_way)
        try:
            hold = self._request_hold(asked)
        except ReportFailed as error:
            write(start)
            if error.status in (400, 401, 403):
                return start, Rejection(error.status, "hold_refused", f"{error} It was not sent.")
            if (fails_open := self._connection.server.fails_open) is None:
                fails_open = error.is_outage and not limits and self._coverage() is None
            return start, None if fails_open else rejections.for_failure(as_sentence(error))
        start = replace(start, held_nanos=hold.held_nanos, asked_model=hold.asked_model)
        # The server has recorded a call that it stopped, and the id is then the one in its ledger.
        is_recorded = hold.rejection is not None and not is_under_way
        start = replace(start, id=hold.call_id, client_reported=is_recorded)
        write(start)
        return start, Rejection(*astuple(hold.rejection)) if hold.rejection else None

    def settle(self, *results: Call) -> None:
        self._settled.update({result.id: result for result in results})

    def _request_hold(self, request: HoldRequest) -> HoldResponse:
        if self._connection.is_slow_to_fail and (failure := self._connection.failure):
            raise ReportFailed(str(failure))  # The outbox keeps retrying, so no call has to wait.
        settled = list(self._settled.copy().values())
        records = list(map(messages.encode_record, settled[-messages.MAX_RECORDS // 20 :]))
        hold = self._connection.report(records=records, hold=request).hold
        for result in settled:
            self._settled.pop(result.id, None)
        assert hold is not None
        return hold
