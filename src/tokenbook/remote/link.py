"""The connection to the server. It is `http.client`, which the tracker does not hook."""

import http.client
import os
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import msgspec

from tokenbook.keys.key import KEY_HEADER
from tokenbook.model.errors import TokenbookError
from tokenbook.remote.messages import REPORT_PATH, Receipt, Report, Terms
from tokenbook.remote.server import Server
from tokenbook.wire.decoding import BAD_JSON

TIMEOUT_SECONDS = 5
SLOW_SECONDS = 1
_RECEIPT = msgspec.json.Decoder(Receipt)


class Unanswered(TokenbookError):
    """The report may or may not have been taken. `status` is None if no reply of ours came."""

    def __init__(self, message: str, status: int | None = None, is_outage: bool = False) -> None:
        super().__init__(message)
        # False where waiting will not help: a wrong key, address or certificate.
        self.status, self.is_outage = status, is_outage


class Link:
    """For any thread of one process."""

    def __init__(self, server: Server, on_terms: Callable[[Terms], None]) -> None:
        self.server, self._on_terms = server, on_terms
        self._url = urlsplit(server.url)
        self._session, self._terms_mark = os.urandom(16).hex(), ""
        self._idle: deque[http.client.HTTPConnection] = deque()
        # Why the latest report failed, if it did, and whether it was slow to.
        self.trouble: Unanswered | None = None
        self.is_slow_to_fail = False

    def report(self, **fields: Any) -> Receipt:
        """Takes the fields of a Report. Raises Unanswered."""
        began = monotonic()
        try:
            receipt = self._receipt(
                msgspec.json.encode(Report(self._session, self._terms_mark, **fields))
            )
        except Unanswered as error:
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

    def _receipt(self, body: bytes) -> Receipt:
        where = f"the server at {self.server.url}"
        try:
            status, answer = self._exchange(body)
        except ssl.SSLCertVerificationError as error:
            fix = "Name its authority's file in SSL_CERT_FILE."
            raise Unanswered(f"the certificate of {where} is not trusted. {fix}") from error
        except (OSError, http.client.HTTPException) as error:
            raise Unanswered(f"{where} cannot be reached.", is_outage=True) from error
        is_outage = status >= 500
        with suppress(*BAD_JSON, LookupError, TypeError):
            if status == 200:
                return _RECEIPT.decode(answer)
            said = str(msgspec.json.decode(answer)["error"]["message"])[:500]
            raise Unanswered(f"{where} says: {said.removeprefix('tokenbook: ')}", status, is_outage)
        message = f"{where} answers {status}, and not as this version of tokenbook does."
        raise Unanswered(message, None, is_outage)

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
