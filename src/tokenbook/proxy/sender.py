"""Gets one request to the host that answers it: connects, sends, and follows redirects."""

import asyncio
from typing import Protocol

from multidict import CIMultiDict

from tokenbook.keys.key import KEY_PREFIX
from tokenbook.metering.request_info import HEADER_PREFIX
from tokenbook.model.errors import Rejection
from tokenbook.proxy.http.client import ResponseHead, ResponseListener, UpstreamConnection
from tokenbook.proxy.http.exchange import Exchange
from tokenbook.proxy.http.memory import Claim
from tokenbook.proxy.http.sockets import undelivered_bytes
from tokenbook.proxy.key_redaction import KeyRedactingListener
from tokenbook.proxy.redirects import REDIRECT_STATUSES, Hop, keeps_origin
from tokenbook.proxy.upstream import Upstream, describe_connection_error

# After these, the host may have done the work, and be pointing to its result.
_SEE_RESULT = (302, 303)


class SenderOwner(ResponseListener, Protocol):
    """Is given the final response, or told that none will come."""

    def send_failed(self, error: Rejection) -> None: ...


class Sender:
    """Listens to the connection until the final response begins, and then hands it to its owner.

    The body is kept until then, for a redirect, or in case the host turns out not to have got it.
    """

    __slots__ = (
        "_body", "_claim", "_connecting", "_exchange", "_head", "_headers", "_hop", "_host",
        "_is_call", "_is_paused", "_is_unanswered", "_key", "_owner", "_path", "_upstream",
        "_was_delivered", "_was_resent", "connection", "may_have_run",
    )  # fmt: skip

    def __init__(
        self,
        exchange: Exchange,
        upstream: Upstream,
        path: str,
        headers: CIMultiDict[str],
        body: bytes,
        is_call: bool,
    ) -> None:
        """Raises MalformedMessage if the request cannot be written as HTTP."""
        self._exchange, self._upstream, self._host = exchange, upstream, upstream.origin
        self._path, self._headers, self._is_call = path, headers, is_call
        upstream.mark_if_loop_is_possible(headers, exchange.headers)
        target = upstream.path_prefix + path
        self._head = self._host.encode_head(exchange.method, target, headers, len(body))
        self._body: bytes | None = body
        self.connection: UpstreamConnection | None = None
        self._hop: Hop | None = None
        self._claim: Claim | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._is_unanswered = self._is_paused = self._was_resent = self._was_delivered = False
        # Whether a host redirected the request after it may have acted on it.
        self.may_have_run = False

    @property
    def was_sent(self) -> bool:
        """Whether any host may have acted on the request."""
        return self.connection is not None or self.may_have_run

    @property
    def progress(self) -> tuple[int, int] | None:
        """A value that changes whenever the host sends or accepts anything."""
        connection = self.connection
        return (connection.reads, undelivered_bytes(connection.transport)) if connection else None

    def start(self, owner: SenderOwner, provider_key: str | None) -> None:
        """`provider_key` is removed from an error response."""
        self._owner, self._key, self._is_unanswered = owner, provider_key, True
        self._upstream.unanswered += 1
        if claim := self._exchange.claim:
            self._claim, self._exchange.claim = claim, None
            claim.settle(len(self._body or b""))
            claim.on_shortage = self._spare_body
        if connection := self._host.idle.take():
            self._send(connection)
        else:
            self._connecting = asyncio.create_task(self._connect())

    def set_reading(self, enabled: bool) -> None:
        self._is_paused = not enabled
        if self.connection:
            self.connection.set_reading(enabled)

    def close(self) -> None:
        if self._is_unanswered:
            self._stop_sending()
        if self.connection:
            self.connection.release()

    async def _connect(self, may_reuse: bool = False) -> None:
        try:
            try:
                connection = (may_reuse and self._host.idle.take()) or await self._host.connect()
            finally:
                self._connecting = None
        except Exception as error:
            self._give_up(describe_connection_error(error))
        else:
            if self._is_unanswered:
                self._send(connection)
            else:  # The call is already recorded as never sent.
                connection.drop()

    def _send(self, connection: UpstreamConnection) -> None:
        self.connection = connection
        connection.send(self._head, self._body or b"", self)
        if self._is_paused:
            connection.set_reading(False)

    def _send_again(self, may_reuse: bool) -> None:
        self._was_delivered = False
        if self._exchange.is_finished and not self.may_have_run:
            self._owner.send_failed(Rejection(502, "caller_left", "the caller has left."))
        elif self._body is None:
            message = "the request must be sent again, and was dropped to save memory. Try again."
            self._owner.send_failed(Rejection(503, "send_again", message, retry_seconds=1))
        else:
            self._connecting = asyncio.create_task(self._connect(may_reuse))

    def _spare_body(self) -> None:
        """Drop a body that the host has had for a whole tick, as a redirect comes sooner."""
        if self._was_delivered and self._claim:
            self._body = None
            self._claim.release()
        elif self.connection:
            self._was_delivered = not undelivered_bytes(self.connection.transport)

    def _stop_sending(self) -> None:
        self._is_unanswered, self._body = False, None
        self._upstream.unanswered -= 1
        del self._owner  # It refers to this object in turn.
        if self._claim:
            self._claim.release()
        if self._connecting:
            self._connecting.cancel()

    def _leave_connection(self) -> None:
        if connection := self.connection:
            self.connection = None
            connection.release()

    def _give_up(self, cause: str) -> None:
        code, outcome = "upstream_unreachable", "is unreachable"
        if self.was_sent:
            code, outcome = "upstream_broke", "did not answer, and may have billed the call"
        self._owner.send_failed(Rejection(502, code, f"{self._host.name} {outcome}: {cause}."))

    def response_started(self, head: ResponseHead) -> None:
        if head.status in REDIRECT_STATUSES and "location" in head.headers and self._follow(head):
            return
        assert self.connection is not None
        listener: ResponseListener = self._owner
        if self._key and head.status >= 300:
            listener = KeyRedactingListener(listener, self._key)
        self.connection.listener = listener
        self._stop_sending()
        listener.response_started(head)

    def response_data(self, data: bytes) -> None:
        """Never called, because the head's arrival ends this object's listening."""

    def response_ended(self, data: bytes, is_broken: bool) -> None:
        if self.connection and self.connection.was_closed_unread:
            self._leave_connection()
            if not self._was_resent:
                self._was_resent = True
                return self._send_again(may_reuse=False)
        return self._give_up("the connection broke")

    def fail(self) -> None:
        if self._is_unanswered:
            self._owner.fail()

    def _follow(self, head: ResponseHead) -> bool:
        """Return False if the redirect is to be passed on instead."""
        exchange, upstream = self._exchange, self._upstream
        last = self._hop or Hop(exchange.method, upstream.url_for(self._path), self._headers)
        self.may_have_run |= head.status in _SEE_RESULT
        try:
            hop = self._hop = last.follow(head.status, head.headers["location"], exchange.headers)
            if self._is_plain_download() and not keeps_origin(upstream.url, hop.url):
                head.headers["location"] = str(hop.url)
                return False
            self._host = upstream.origin_of(hop.url)
        except Rejection as rejection:
            self._leave_connection()
            self._owner.send_failed(rejection)
            return True
        if hop.method != last.method:
            self._body = b""
        size = len(self._body or b"")
        self._head = self._host.encode_head(hop.method, hop.url.raw_path_qs, hop.headers, size)
        self._leave_connection()
        self._send_again(may_reuse=True)
        return True

    def _is_plain_download(self) -> bool:
        """Return whether there is nothing to meter, and nothing of tokenbook's to carry along."""
        exchange = self._exchange
        if self._is_call or exchange.method not in ("GET", "HEAD"):
            return False
        sent = f"{exchange.raw_path} {list(exchange.headers.items())}".lower()
        return HEADER_PREFIX not in sent and KEY_PREFIX not in sent
