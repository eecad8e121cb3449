"""Runs a reader over a whole reply or a stream, so that a failure never looks like an answer."""

from tokenbook.translate.chat import Json
from tokenbook.translate.completion import Chunks, Reader, Whole
from tokenbook.translate.errors import FailedReply
from tokenbook.translate.failures import MISSHAPEN, cut_short, error_json, failure_in, unreadable
from tokenbook.wire.compression import Undecodable
from tokenbook.wire.counts import InvalidCounts, NoCounts
from tokenbook.wire.framing import ServerSentEvents

NOT_A_REPLY = "is not in the shape that its API documents"
_MAX_STRAY_BYTES = 65_536


def finish(reader: Reader) -> bool:
    """Write the finish reasons and the usage, if the reply is complete."""
    reasons = reader.reasons()
    if reasons is None:
        return False
    try:
        usage = reader.usage()
    except (InvalidCounts, NoCounts, *MISSHAPEN):
        usage = None  # The answer is still good, and the ledger marks its own row.
    reader.writer.end(reasons, usage)
    return True


def completion_of(kind: type[Reader], body: bytes, model: str) -> Json:
    writer = Whole(model)
    reader = kind(writer)
    try:
        reader.read_whole(body)
        is_complete = finish(reader)
    except MISSHAPEN:
        raise failure_in(body) or unreadable(NOT_A_REPLY) from None
    if not is_complete:
        raise unreadable("has no finished answer")
    return writer.head


class Stream:
    """Native server-sent events in, OpenAI's out. Ends with `[DONE]` or an error, never both."""

    def __init__(self, kind: type[Reader], model: str, include_usage: bool) -> None:
        writer = Chunks(model, include_usage)
        self._frames = writer.frames
        self._reader = kind(writer)
        self._framing = ServerSentEvents()
        # Lines outside any event, which is how Gemini can write an error.
        self._stray = b""
        self._is_over = False

    def feed(self, chunk: bytes) -> bytes:
        """Take the next bytes, cut anywhere."""
        if self._is_over:
            return b""
        try:
            self._read(self._framing.feed(chunk))
        except Undecodable:
            self._fail(unreadable("has an event that is too large"))
        return self._take()

    def close(self, cut: bool) -> bytes:
        """Learn that no more will come, and whether that is because the connection broke."""
        if not self._is_over and not cut:
            self._read(self._framing.rest() + b"\n\n", cut_short())
        if not self._is_over:
            failure = failure_in(self._stray) if self._stray else None
            if failure or cut:
                self._fail(failure or cut_short())
            else:
                self._finish()
        return self._take()

    def _read(self, block: bytes, misshapen: FailedReply | None = None) -> None:
        reader = self._reader
        data: list[bytes] = []
        try:
            # One pass over the lines, since this runs for every chunk.
            for line in block.splitlines():
                if line[:5] == b"data:":
                    data.append(line[5:])
                elif line:
                    if line[:6] != b"event:":
                        self._note_stray(line)
                    elif line == b"event: ping":
                        # While Claude thinks unseen, only these keep the caller from timing out.
                        self._frames.append(b": ping\n\n")
                elif data:
                    if payload := b"\n".join(data).strip():
                        reader.read_event(payload)
                    data = []
                    if reader.ended:
                        self._finish()
                        return
        except FailedReply as failure:
            self._fail(failure)
        except MISSHAPEN:
            self._fail(misshapen or unreadable(NOT_A_REPLY))

    def _note_stray(self, line: bytes) -> None:
        if not line.startswith((b":", b"id:", b"retry:")):
            self._stray += line[: _MAX_STRAY_BYTES - len(self._stray)]

    def _finish(self) -> None:
        if self._stray:
            self._fail(failure_in(self._stray) or unreadable("is not a stream of events"))
        elif finish(self._reader):
            self._frames.append(b"data: [DONE]\n\n")
            self._is_over = True
        else:
            self._fail(cut_short())

    def _fail(self, failure: FailedReply) -> None:
        self._frames.append(b"data: %b\n\n" % error_json(failure))
        self._is_over = True

    def _take(self) -> bytes:
        taken = b"".join(self._frames)
        self._frames.clear()
        return taken
