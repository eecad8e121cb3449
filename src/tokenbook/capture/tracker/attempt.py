"""One HTTP request of the program and its reply. Nothing here raises on account of the book."""

from collections.abc import Callable

from tokenbook.capture.door import examine
from tokenbook.capture.headers import CALL_ID_HEADER, PAGES_HEADER
from tokenbook.capture.live import LiveCall
from tokenbook.capture.tracker.outgoing import Headers, Outgoing, recognise
from tokenbook.capture.tracker.process import unfinished
from tokenbook.capture.tracker.trouble import report, say_once
from tokenbook.core.errors import InputError
from tokenbook.wire.compression import Undecodable


class Attempt:
    # The headers that stop being true of a reply when a chunk is withheld from it.
    REWRITTEN_HEADERS = ("content-length", "content-encoding")

    _call: LiveCall | None = None
    # To be sent in place of the request's own, if usage had to be asked for.
    body: bytes | None = None
    # Whether `feed` returns other bytes than it is given.
    rewrites = False

    def __init__(self, outgoing: Outgoing, query: str, read_body: Callable[[], bytes]) -> None:
        self.header_edits, self._keeper = outgoing.header_edits, outgoing.keeper
        self._is_for_own_proxy = outgoing.is_for_own_proxy
        to, endpoint, headers = outgoing.route.to, outgoing.route.endpoint, outgoing.headers
        if endpoint is None or not outgoing.needs_metering:
            return
        body = read_body()
        try:
            asked, amended = examine(to, endpoint, body, headers)
        except InputError as error:
            say_once(f"{PAGES_HEADER}: {error}.")
            del headers[PAGES_HEADER]
            asked, amended = examine(to, endpoint, body, headers)
        if amended and not outgoing.is_signed:
            self.body = amended
            self.header_edits |= {"content-encoding": None, "content-length": str(len(amended))}
        self._call = self._keeper.door.begin_call(
            to, endpoint, asked, headers, query, outgoing.tags
        )
        unfinished.add(self)

    @property
    def is_metered(self) -> bool:
        return self._call is not None

    def answered(self, status: int, headers: Headers) -> None:
        """`headers` must name the encoding of the bytes that will be fed."""
        if self._is_for_own_proxy and CALL_ID_HEADER in headers:
            self._keeper.known_as = {"id": headers[CALL_ID_HEADER], "source": "proxy"}
        if call := self._call:
            try:
                call.capture.begin_reply(status, headers, self.body is not None)
                self.rewrites = bool(call.capture.reader and call.capture.reader.rewrites)
            except Exception as error:
                report(error)

    def feed(self, chunk: bytes) -> bytes:
        """The bytes to pass on. Raises Undecodable only where the library itself would fail."""
        try:
            return self._call.feed(chunk) if self._call else chunk
        except Undecodable:
            self.fail("upstream_broke")
            raise
        except Exception as error:
            report(error)
            return chunk

    def end(self) -> bytes:
        """The reply has come whole. Returns any bytes that were held back."""
        return self._finish(None)

    def abandon(self) -> None:
        """The program will read no more. An SDK stops so at a stream's terminal event."""
        if call := self._call:
            reader = call.capture.reader
            self._finish(None if reader and reader.format.ended else "caller_left")

    def fail(self, failure: str, was_sent: bool = True) -> None:
        self._finish(failure, was_sent)

    def interrupted(self, error: BaseException, was_sent: bool = True) -> None:
        if not was_sent:
            self.fail("upstream_unreachable", was_sent)
        elif not isinstance(error, Exception):  # Cancelled, closed or interrupted.
            self.abandon()
        else:
            timed_out = isinstance(error, TimeoutError) or "Timeout" in type(error).__name__
            self.fail("timeout" if timed_out else "upstream_broke")

    def _finish(self, failure: str | None, was_sent: bool = True) -> bytes:
        call, self._call = self._call, None
        try:
            return call.finish(failure, was_sent) if call else b""
        except Exception as error:
            report(error)
            return b""

    def __del__(self) -> None:
        self.abandon()


def begin(
    method: str,
    origin: str,
    target: str,
    read_headers: Callable[[], Headers],
    read_body: Callable[[], bytes],
) -> Attempt | None:
    """Books the start of a request, if it is a call. `target` is its path and query."""
    path, _, query = target.partition("?")
    outgoing = recognise(method, origin, path, read_headers)
    return Attempt(outgoing, query, read_body) if outgoing else None
