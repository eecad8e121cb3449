"""What must hold for any input at all. Each check takes a sample's purpose, bytes and a Random."""

import gzip
import io
import json
import re
import zipfile
import zlib
from contextlib import suppress
from decimal import Decimal

import brotli
import msgspec

from tests.fuzz import samples
from tests.fuzz.mutation import cut_up, mutated
from tests.reconcile.files.reading import account
from tokenbook.budgets.enforcer import BudgetEnforcer
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.importers.exports import export_line
from tokenbook.importers.files import FileImporter
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.span_attributes import is_wanted
from tokenbook.importers.spans import SpanMeter, SpanProblems
from tokenbook.metering.recorder import CallRecorder, CallRequest, Destination, inspect_request
from tokenbook.metering.tags import UNTAGGED
from tokenbook.metering.websocket import SocketCalls
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.merge import merge
from tokenbook.pricing.book import CurrentPrices
from tokenbook.providers.registry import PROVIDERS
from tokenbook.reconcile.files.read import read_bill_files
from tokenbook.reconcile.hints import BillHints
from tokenbook.translate.errors import Untranslatable
from tokenbook.translate.request import read_request
from tokenbook.translate.translation import for_compatible_host, translate_request
from tokenbook.wire.bounds import UnsentRequest
from tokenbook.wire.otlp import read_spans
from tokenbook.wire.request import RequestFields
from tokenbook.wire.routes import endpoint_for

try:
    from compression import zstd
except ImportError:
    from backports import zstd

COMPRESSORS = {
    "identity": bytes,
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstd.compress,
}
_HINTS = [
    BillHints(),
    BillHints(rate=Decimal(1400), vat="included"),
    BillHints(rate=Decimal(1400), date_order="dmy", decimal="comma"),
]


class _Journal(list):
    writer, is_behind = "fuzz", False
    append_or_keep = list.append


class _Unheard:
    def notify(self, *anything):
        pass

    advance = notify


class Checks:
    def __init__(self, context):
        self._context, self._book = context, context.prices
        prices = CurrentPrices(context.home, context.prices.settings)
        self._journal = _Journal()
        self._door = CallRecorder(
            "proxy", self._journal, prices, BudgetEnforcer(prices, has_background_sync=False)
        )

    def all(self):
        """By name, each check and its samples."""
        return {
            "response": (self.response, samples.REPLIES),
            "translated_reply": (self.translated_reply, samples.REPLIES[6:10]),
            "conversation": (self.conversation, samples.CONVERSATIONS),
            "request": (self.request, samples.REQUESTS),
            "chat": (self.chat, samples.CHATS),
            "file": (self.file, samples.FILES),
            "export": (self.file, self._exports()),
            "trace": (self.trace, samples.TRACES),
            "bill": (self.bill, samples.BILLS),
            "workbook": (self.workbook, self._workbook_parts()),
        }

    def metered(self, route, chunks, encoding="identity", withhold_usage=False):
        """A reply's last record, and the bytes that its caller got."""
        call = self._begin(route, RequestFields(samples.MODEL))
        call.meter.begin_response(200, {"content-encoding": encoding}, withhold_usage)
        passed = b"".join(map(call.feed, chunks)) + call.finish()
        record = self._journal[-1]
        self._journal.clear()
        return record, passed

    def response(self, route, body, draw):
        record, passed = self.metered(route, [body])
        assert passed == body
        self._must_be_sound([record])
        encoding = draw.choice(list(COMPRESSORS))
        sent = COMPRESSORS[encoding](body)
        again, passed = self.metered(route, cut_up(draw, sent), encoding)
        assert (_facts(again), passed) == (_facts(record), sent)
        if route[1] == samples.CHAT:
            whole, in_pieces = (
                self.metered(route, chunks, withhold_usage=True)
                for chunks in ([body], cut_up(draw, body))
            )
            assert _facts(whole[0]) == _facts(in_pieces[0]) == _facts(record)
            # A spare blank line after the withheld event may go with it, or not.
            assert whole[1].split() == in_pieces[1].split()

    def translated_reply(self, route, body, draw):
        request = read_request(samples.CHATS[1][1])
        translation = translate_request(request, route[0], samples.MODEL)
        json.loads(translation.response(draw.choice((200, 200, 400)), body)[1])

        def streamed(chunks):
            stream = translation.stream()
            events = b"".join(map(stream.feed, chunks)) + stream.close(cut=False)
            return re.sub(rb'"(id|created)":[^,]+', b"", events)

        events = streamed([body])
        assert events == streamed(cut_up(draw, body))
        assert events.endswith(b"data: [DONE]\n\n") != (b'data: {"error":' in events)

    def conversation(self, route, talk, draw):
        calls = SocketCalls(self._door, _destination(route[0]), route[1], {}, UNTAGGED)
        calls.opened()
        for line in talk.split(b"\n"):
            (calls.from_caller if line[:1] == b">" else calls.from_provider)(line.lstrip(b">"))
        calls.end("socket_closed")
        records = self._journal[:]
        self._journal.clear()
        assert not any({record.id: record.writer for record in records}.values())
        self._must_be_sound(records)

    def request(self, route, body, draw):
        endpoint = endpoint_for(route[0], "POST", route[1])
        encoding = draw.choice(list(COMPRESSORS))
        sent = COMPRESSORS[encoding](body)
        asked, amended = inspect_request(_destination(route[0]), endpoint, sent, encoding, {})
        holds, spec = self._book.settings.holds, endpoint.spec
        unsent = UnsentRequest(PROVIDERS[route[0]], asked, body, holds, spec.output)
        ceiling = spec.request_bounds(unsent)
        unsent.with_output_cap(5000)
        assert all(bound.quantity >= 0 for bound in ceiling.bounds)
        if amended:
            before, after = _loosely(body), _loosely(amended)
            assert after.pop("stream_options")["include_usage"] is True
            before.pop("stream_options", None)
            assert after == before
        self._begin(route, asked).finish("upstream_broke")
        self._must_be_sound(self._journal)
        self._journal.clear()

    def chat(self, target, body, draw):
        with suppress(Untranslatable):
            request = read_request(body)
            _loosely(for_compatible_host(request, "m", cache_markers=True))
            _loosely(translate_request(request, target, request.model).body)

    def file(self, kind, content, draw):
        path = self._context.home.parent / "fuzzed.jsonl"
        path.write_bytes(draw.choice((bytes, bytes, gzip.compress, zstd.compress))(content))
        for _ in range(2):
            importer = FileImporter(
                self._context.home, self._context.store, self._book, ImportOptions(), _Unheard()
            )
            importer.import_paths([path], again=True)
        assert importer.outcome.added == 0

    def trace(self, form, body, draw):
        with suppress(InputError):
            spans, meter = read_spans(body, form, is_wanted), SpanMeter(self._book.settings)
            records = meter.records(self._book, spans, lambda *address: False, SpanProblems())
            self._must_be_sound(list(records))

    def bill(self, provider, content, draw):
        path = self._context.home.parent / "fuzzed.csv"
        path.write_bytes(content)
        with suppress(InputError):
            (bill,) = read_bill_files([path], account(provider), draw.choice(_HINTS))
            for line in bill.lines:
                assert bill.start_ms <= line.start_ms < line.end_ms <= bill.end_ms
                numbers = line.cost_nanos, line.list_nanos, line.quantity, line.requests
                assert all(abs(number or 0) < 2**63 for number in numbers)

    def workbook(self, name, part, draw):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for other, content in self._parts.items():
                archive.writestr(other, part if other == name else content)
        whole = file.getvalue()
        self.bill("upstage", mutated(draw, whole) if draw.random() < 0.2 else whole, draw)

    def _workbook_parts(self):
        with zipfile.ZipFile(io.BytesIO(samples.workbook())) as archive:
            self._parts = {name: archive.read(name) for name in archive.namelist()}
        return [part for part in self._parts.items() if re.search("sheet1|book|Strings", part[0])]

    def _exports(self):
        meter = ExchangeMeter(self._book)
        calls = [c for line in samples.CASE_EXCHANGES for c in meter.records(parse_exchange(line))]
        rows = merge(calls, self._book.reprice)
        return [("export", msgspec.json.encode(export_line(row, (), ())) + b"\n") for row in rows]

    def _begin(self, route, asked):
        endpoint = endpoint_for(route[0], "POST", route[1])
        return self._door.prepare_call(
            CallRequest(_destination(route[0]), endpoint, asked, {}, "", UNTAGGED, b"")
        )

    def _must_be_sound(self, records):
        """One that the store could not take would hold up every call after it in the journal."""
        for record in records:
            assert msgspec.json.decode(msgspec.json.encode(record), type=Call).id == record.id
            assert "tokenbook failed" not in (record.usage_note or "")
            if record.cost_status == "priced" and record.billing == "billed":
                assert record.usage_status in ("final", "none") or record.stated_nanos is not None
            if record.usage_status == "final":
                assert 0 <= (record.cache_read_tokens or 0) <= (record.input_tokens or 0)
                assert 0 <= (record.reasoning_tokens or 0) <= (record.output_tokens or 0)
            assert (record.cost_nanos or 0) == sum(c.cost_nanos or 0 for c in record.charges) >= 0
        with self._context.store.writing():
            self._context.store.add(records)


def _destination(provider):
    return Destination(provider=PROVIDERS[provider], account=None, region=None, requests_usage=True)


def _facts(record):
    timeless = dict.fromkeys(("time_ms", "recorded_ms", "price_time_ms", "latency_ms", "revision"))
    # An estimate depends on time and on earlier calls, but the output that it measured must not.
    basis = record.likely_basis if record.usage_status != "final" else None
    shown = basis and (basis.answer_tokens, basis.reasoning_tokens, basis.tool_calls)
    timeless |= {"likely_nanos": None, "likely_basis": shown}
    return msgspec.structs.asdict(record) | timeless | {"id": None, "first_token_ms": None}


def _loosely(body):
    return json.loads(body.decode(errors="replace"), parse_int=Decimal, parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")
