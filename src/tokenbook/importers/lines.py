"""Identifies each line of an imported file, and passes it to the reader for its kind."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from tokenbook.config.settings import load_zone
from tokenbook.importers.agents.claude_code import ClaudeCodeLog
from tokenbook.importers.agents.codex import CodexLog
from tokenbook.importers.agents.gemini_cli import GeminiCliLog
from tokenbook.importers.agents.log import LoggedCall, has_counts
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.importers.exports import ExportedCall, is_exported, restore
from tokenbook.importers.history import json_lines
from tokenbook.importers.history.meter import LogMeter
from tokenbook.importers.history.reader import LogReader
from tokenbook.importers.history.row import LogFormat, LogRow
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.responses import OwnRecords, ResponseImporter, is_response
from tokenbook.metering.response_only import Overrides
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.pricing.book import PriceBook
from tokenbook.wire.decoding import (
    BAD_JSON,
    EMPTY_OBJECT,
    MAX_VALUES,
    LazyObject,
    check_value_count,
)

# A list holds one request's records, and is empty if it was not billed. A tuple is from a log.
ParsedLine = list[Call] | tuple[LoggedCall, ...] | ExportedCall


class AgentLogState(msgspec.Struct, omit_defaults=True):
    """The state of each agent's reader within one file. It is saved in the bookmark."""

    claude_code: ClaudeCodeLog = msgspec.field(default_factory=ClaudeCodeLog)
    codex: CodexLog = msgspec.field(default_factory=CodexLog)
    gemini_cli: GeminiCliLog = msgspec.field(default_factory=GeminiCliLog)
    # Whether the last recognised line was from an agent's log.
    is_in_agent_log: bool = msgspec.field(default=False, name="are_open")

    def note_path(self, path: str) -> None:
        for log in (self.claude_code, self.gemini_cli):
            log.note_path(Path(path))

    def readers(self) -> list[Callable[[bytes], tuple[LoggedCall, ...] | None]]:
        return [self.claude_code.read, self.codex.read, self.gemini_cli.read]


class LineMeters:
    """What meters each kind of line under one import's options."""

    def __init__(self, book: PriceBook, options: ImportOptions, home: Path | None) -> None:
        """Without `home`, no exchange's bodies are stored."""
        overrides = Overrides(options.provider, options.model, options.batch, options.pages)
        self.exchanges = ExchangeMeter(book, home=home)
        self.zone = load_zone(options.zone) if options.zone else book.settings.zone
        self.rows = LogReader(options.columns, self.zone, bool(options.model))
        self.row_meter = LogMeter(book, overrides)
        self.responses = ResponseImporter(book, overrides, self.rows)


class LineReader:
    """Reads the lines of one file. It may mix kinds of line, as when files are concatenated."""

    def __init__(self, meters: LineMeters, logs: AgentLogState, occurrences: Counter[str]) -> None:
        self._meters, self.logs, self.occurrences = meters, logs, occurrences
        # Each returns None for a line of another kind. The last one to succeed is tried first.
        self._readers: list[Callable[[bytes], ParsedLine | None]]
        self._readers = [self._exchange, _exported, *self.logs.readers()]
        self._readers += [self._row, self._response]

    def read(self, line: bytes) -> ParsedLine:
        """Raises InputError, whose message never quotes a prompt or an answer."""
        if line.isspace():
            return ()
        if len(line) > MAX_VALUES:
            _check_size(line)
        readers = self._readers
        for reader in readers:
            if (parsed := reader(line)) is not None:
                if reader is not readers[0]:
                    readers.insert(0, readers.pop(readers.index(reader)))
                self.logs.is_in_agent_log = type(parsed) is tuple
                return parsed
        # Concatenated files can have a byte order mark at the start of each.
        if line.startswith(codecs.BOM_UTF8):
            return self.read(_without_bom(line) or b"\n")
        shape = _parse_shape(line)
        if shape is EMPTY_OBJECT or shape.has("url", "status"):
            parse_exchange(line)  # This failed above; repeat it to raise the reason.
        if self.logs.is_in_agent_log:
            if has_counts(line):
                raise InputError("this entry counts tokens, but tokenbook does not know its type")
            return ()  # Agents keep adding types of entry that are not calls.
        raise InputError(
            "this is not an exchange (it has no `url`), a provider's response, a batch result, "
            "an export or an agent's log, nor a row with a model and its tokens"
        )

    def _exchange(self, line: bytes) -> list[Call] | None:
        try:
            exchange = parse_exchange(line)
        except InputError:
            return None
        has_body = exchange.body is not None or exchange.body_base64 is not None
        if not has_body and (row := self._row(line)) is not None:  # A log may have a URL too.
            return row
        return self._meters.exchanges.records(exchange, self.occurrences)

    def _row(self, line: bytes) -> list[Call] | None:
        if not (found := _log_row(self._meters.rows, line)):
            return None
        return OwnRecords(self._meters.row_meter.records(*found, self.occurrences))

    def _response(self, line: bytes) -> list[Call] | None:
        if not self._is_response(line):
            return None
        return self._meters.responses.records(line, self.occurrences)

    def _is_response(self, line: bytes) -> bool:
        may_be_row = b'"provider"' in line or b'"usage_metadata"' in line
        may_be_row = may_be_row or b'"input_token_details"' in line
        return is_response(line) and not (may_be_row and _log_row(self._meters.rows, line))


def _log_row(rows: LogReader, line: bytes) -> tuple[LogFormat, LogRow] | None:
    item = json_lines.decode_object(line)
    if not item:
        return None
    has_usage = "usage" in item or "usageMetadata" in item or "usage_metadata" in item
    if has_usage and not json_lines.may_be_row(rows, item, is_response(line)):
        return None
    return json_lines.read_row(rows, item)


def _check_size(line: bytes) -> None:
    try:
        check_value_count(line)
    except BAD_JSON as error:
        raise InputError(str(error)) from None


def _exported(line: bytes) -> ExportedCall | None:
    return restore(line) if is_exported(line) else None


def _without_bom(line: bytes) -> bytes:
    return line.lstrip(codecs.BOM_UTF8)


def _parse_shape(line: bytes) -> LazyObject:
    """Parse one JSON object. Anything else gives the empty object."""
    try:
        return LazyObject(line)
    except BAD_JSON:
        return EMPTY_OBJECT


def is_unfinished(line: bytes) -> bool:
    text = _without_bom(line).strip()
    return bool(text) and _parse_shape(text) is EMPTY_OBJECT


def has_usage(lines: Iterable[bytes], only_logs: bool, rows: LogReader) -> bool:
    """Return whether a file that starts with these lines can be imported."""
    return any(
        _is_logged(line) or (not only_logs and (_is_traffic(line) or _is_row(rows, line)))
        for line in map(_without_bom, lines)
    )


def _is_logged(line: bytes) -> bool:
    try:
        _check_size(line)
        return any(read(line) is not None for read in AgentLogState().readers())
    except InputError:  # Import the file anyway, so that the error is reported.
        return True


def _is_row(rows: LogReader, line: bytes) -> bool:
    try:
        return _log_row(rows, line) is not None
    except InputError:
        return True


def _is_traffic(line: bytes) -> bool:
    shape = _parse_shape(line)
    # A web server's log also has URLs and statuses, but no bodies.
    is_exchange = shape.has("url") and shape.has("status") and shape.has("body", "body_base64")
    return is_exchange or is_exported(line) or is_response(line)
