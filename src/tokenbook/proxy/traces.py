"""POST /v1/traces: an OTLP/HTTP receiver that journals the model calls among its spans."""

import asyncio
from collections.abc import Callable

from tokenbook.config.settings import Settings
from tokenbook.importers.span_attributes import is_wanted
from tokenbook.importers.spans import SpanMeter, SpanProblems
from tokenbook.metering.recorder import CallRecorder
from tokenbook.model.errors import InputError, LedgerError, Rejection
from tokenbook.providers.registry import LOOPBACK_HOSTS
from tokenbook.proxy.auth import Admitted, Caller
from tokenbook.proxy.http.exchange import Exchange, TooLarge
from tokenbook.remote.messages import attribute_to_key
from tokenbook.wire.compression import Oversized, Undecodable, decompressor_for
from tokenbook.wire.otlp import JSON, PROTOBUF, failure_body, read_spans, success_body

MAX_EXPORT_MB = 64
_ENCODINGS = ("", "identity", "gzip", "deflate", "zstd")


class TraceReceiver:
    def __init__(self, settings: Settings, door: CallRecorder) -> None:
        self._door = door
        self._meter = SpanMeter(settings)
        self._max_mb = min(MAX_EXPORT_MB, settings.proxy.max_request_mb)
        self._turn = asyncio.Lock()

    async def handle(self, request: Exchange, admit: Callable[[], Admitted]) -> None:
        form = PROTOBUF if _content_type(request) == PROTOBUF else JSON
        try:
            caller = admit().caller
            status, message = _refusal(request) or await self._receive(request, form, caller)
        except Rejection as denied:
            status, message = denied.status, str(denied).rstrip(".")
        if isinstance(message, str):
            body = await asyncio.to_thread(failure_body, form, f"tokenbook: {message}.")
        else:
            body = success_body(form, message.rejected, message.message)
        allowed = {"allow": "POST"} if status == 405 else {}
        request.respond(status, {"content-type": form} | allowed, body)

    async def _receive(
        self, request: Exchange, form: str, caller: Caller | None
    ) -> tuple[int, str | SpanProblems]:
        encoding = request.headers.get("content-encoding")
        try:
            body = await request.body(self._max_mb * 2**20)
            async with self._turn:
                sent = body, encoding, form, _is_server_of(request), caller
                return 200, await asyncio.to_thread(self._journal, *sent)
        except (TooLarge, Oversized):
            return 413, f"the export is larger than {self._max_mb} MB; send fewer spans at a time"
        except (InputError, Undecodable) as error:
            return 400, str(error)
        except LedgerError as error:  # An exporter sends again after this status.
            return 503, str(error).rstrip(".")

    def _journal(
        self,
        body: bytes,
        encoding: str | None,
        form: str,
        is_this_server: Callable[[str, int | None], bool],
        caller: Caller | None,
    ) -> SpanProblems:
        if decompressor := decompressor_for(encoding, self._max_mb * 2**20):
            body = decompressor.feed(body)
            if not decompressor.is_at_end:  # What came may still decode, as fewer spans.
                raise Undecodable("the compressed body is cut short")
        complaints, spans = SpanProblems(), read_spans(body, form, is_wanted)
        book = self._door.prices.book
        for record in self._meter.records(book, spans, is_this_server, complaints):
            self._door.journal.append(
                attribute_to_key(record, caller.key.name, caller.tags) if caller else record
            )
        return complaints


def _content_type(request: Exchange) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _refusal(request: Exchange) -> tuple[int, str] | None:
    # Any page that the user opens can post to loopback, and a browser always names the page.
    if "origin" in request.headers:
        return 403, "spans are not taken from web pages"
    if request.method != "POST":
        return 405, "send spans with POST"
    if _content_type(request) not in (PROTOBUF, JSON):
        return 415, f"the content type must be {PROTOBUF} or {JSON}"
    if request.headers.get("content-encoding", "").lower() not in _ENCODINGS:
        return 415, "compress spans with gzip, deflate or zstd, or not at all"
    return None


def _is_server_of(request: Exchange) -> Callable[[str, int | None], bool]:
    """A test of whether an address is the one that this request was sent to."""
    named = request.headers.get("host", "").lower()
    host, _, port = named.rpartition(":")
    if not port.isdecimal():
        host, port = named, ""
    host = host.strip("[]")
    hosts = LOOPBACK_HOSTS if host in LOOPBACK_HOSTS else (host,)
    ports = (port,) if port else ("None", "80", "443")
    return lambda other, other_port: bool(other) and other in hosts and str(other_port) in ports
