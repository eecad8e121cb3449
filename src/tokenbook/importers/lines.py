"""Tells from a line's content what it is, and hands it to the reader of its kind."""

import codecs
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from tokenbook.importers.agents.claude_code import ClaudeCodeLog
from tokenbook.importers.agents.codex import CodexLog
from tokenbook.importers.agents.gemini_cli import GeminiCliLog
from tokenbook.importers.agents.log import LoggedCall, has_counts
from tokenbook.importers.exchanges import ExchangeMeter, parse_exchange
from tokenbook.importers.exports import ExportedCall, is_exported, restore
from tokenbook.importers.responses import ResponseImporter, is_response
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.wire.decoding import BAD_JSON, EMPTY_OBJECT, LazyObject, check_value_count

# A list is a request's records, and is empty if it was never billed. A tuple is from a log.
ParsedLine = list[Call] | tuple[LoggedCall, ...] | ExportedCall
# A file that has none of our kinds in this many lines is something else.
_LINES_TO_SNIFF = 200


class AgentLogState(msgspec.Struct, omit_defaults=True):
    """What the agents' readers know of one file so far."""

    claude_code: ClaudeCodeLog = msgspec.field(default_factory=ClaudeCodeLog)
    codex: CodexLog = msgspec.field(default_factory=CodexLog)
    gemini_cli: GeminiCliLog = msgspec.field(default_factory=GeminiCliLog)
    # Whether the latest line that had a reader was an agent's.
    are_open: bool = False

    def readers(self) -> list[Callable[[bytes], tuple[LoggedCall, ...] | None]]:
        return [self.claude_code.read, self.codex.read, self.gemini_cli.read]


class LineReader:
    """Reads one file. Kinds may be mixed in it, as when files have been joined."""

    def __init__(
        self,
        exchanges: ExchangeMeter,
        replies: ResponseImporter,
        logs: AgentLogState,
        occurrences: Counter[str],
    ) -> None:
        self._exchanges, self._replies = exchanges, replies
        self._logs, self._occurrences = logs, occurrences
        # Each answers None for a line that is not its own. The last to answer is asked first.
        self._readers: list[Callable[[bytes], ParsedLine | None]]
        self._readers = [self._exchange, _exported, *logs.readers(), self._reply]

    def read(self, line: bytes) -> ParsedLine:
        """Raises InputError, whose message never quotes a prompt or an answer."""
        if line.isspace():
            return ()
        _check_width(line)
        for place, reader in enumerate(self._readers):
            found = reader(line)
            if found is not None:
                if place:
                    self._readers.insert(0, self._readers.pop(place))
                self._logs.are_open = type(found) is tuple
                return found
        # Files that were joined have a mark at the start of each.
        if line.startswith(codecs.BOM_UTF8):
            return self.read(_without_bom(line) or b"\n")
        shape = _parse_shape(line)
        if shape is EMPTY_OBJECT or shape.has("url", "status"):
            parse_exchange(line)  # It has been tried, and raises with the cause.
        if self._logs.are_open:
            if has_counts(line):
                raise InputError("this entry counts tokens, but is of no kind that tokenbook reads")
            return ()  # Agents keep adding kinds of entry that are no calls.
        raise InputError(
            "this is not an exchange (it has no `url`), a provider's reply, a batch result, "
            "an export or an agent's log"
        )

    def _exchange(self, line: bytes) -> list[Call] | None:
        try:
            exchange = parse_exchange(line)
        except InputError:
            return None
        return self._exchanges.records(exchange, self._occurrences)

    def _reply(self, line: bytes) -> list[Call] | None:
        return self._replies.records(line, self._occurrences) if is_response(line) else None


def _check_width(line: bytes) -> None:
    try:
        check_value_count(line)
    except BAD_JSON as error:
        raise InputError(str(error)) from None


def _exported(line: bytes) -> ExportedCall | None:
    return restore(line) if is_exported(line) else None


def _without_bom(line: bytes) -> bytes:
    return line.lstrip(codecs.BOM_UTF8)


def _parse_shape(line: bytes) -> LazyObject:
    """EMPTY for anything but one whole JSON object."""
    try:
        return LazyObject(line)
    except BAD_JSON:
        return EMPTY_OBJECT


def is_unfinished(line: bytes) -> bool:
    text = _without_bom(line).strip()
    return bool(text) and _parse_shape(text) is EMPTY_OBJECT


def has_usage(lines: Sequence[bytes], only_logs: bool) -> bool:
    """Whether a file that begins with these lines is of a kind that can be imported."""
    return any(
        _is_logged(line) or (not only_logs and _is_traffic(line))
        for line in map(_without_bom, lines[:_LINES_TO_SNIFF])
    )


def _is_logged(line: bytes) -> bool:
    try:
        _check_width(line)
        return any(read(line) is not None for read in AgentLogState().readers())
    except InputError:  # It is then refused with the cause, and not passed over.
        return True


def _is_traffic(line: bytes) -> bool:
    shape = _parse_shape(line)
    # A web server's log has a URL and a status too.
    is_exchange = shape.has("url") and shape.has("status") and shape.has("body", "body_base64")
    return is_exchange or is_exported(line) or is_response(line)
