"""Buffers a call's request and response, and stores a redacted transcript when it ends."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import msgspec
from msgspec.structs import replace

from tokenbook.config.sections import BodySettings
from tokenbook.ledger.bodies import BodyStore
from tokenbook.metering.live import LiveCall
from tokenbook.metering.prompts import background_queue
from tokenbook.metering.response_meter import ResponseMeter
from tokenbook.model.call import Call
from tokenbook.model.transcript import Transcript, Turn
from tokenbook.providers.registry import SECRET_HEADERS
from tokenbook.wire.decoding import BAD_JSON, decode
from tokenbook.wire.redaction import Redactor, find_secrets
from tokenbook.wire.request import decompressed
from tokenbook.wire.routes import Endpoint
from tokenbook.wire.transcripts import answer_turns, prompt_turns

# A stream is about fifty times as long as the text in it.
MAX_RESPONSE_BYTES = 32 * 2**20
_REQUEST = msgspec.json.Decoder(dict[str, Any])


class BodyRecording:
    """The request body and the response bytes of one call."""

    def __init__(
        self,
        home: Path,
        settings: BodySettings,
        endpoint: Endpoint,
        body: bytes,
        headers: Mapping[str, str],
        query: str,
    ) -> None:
        """`headers` are the request's, and must be searchable by lower-case names."""
        self._bodies, self._max_bytes = BodyStore(home, settings), settings.max_kb * 1024
        self._spec = endpoint.spec
        self._framing = endpoint.reader.framing if endpoint.reader else None
        self._body, self._encoding, self._query = body, headers.get("content-encoding"), query
        self._keys = [headers.get(name, "") for name in SECRET_HEADERS]
        self._chunks: list[bytes] = []
        self._response_bytes = 0

    @property
    def size(self) -> int:
        return len(self._body) + min(self._response_bytes, MAX_RESPONSE_BYTES)

    def add(self, chunk: bytes) -> None:
        self._response_bytes += len(chunk)
        if self._response_bytes <= MAX_RESPONSE_BYTES:
            self._chunks.append(bytes(chunk))

    def store(self, call: Call, meter: ResponseMeter) -> None:
        """Build and write the transcript. Raises LedgerError if it cannot be written."""
        secrets = [*self._keys, *parse_qs(self._query).get("key", ())]
        try:
            request = decode(_REQUEST, decompressed(self._body, self._encoding))
            prompt = prompt_turns(request, self._spec.prompt) if self._spec.prompt else []
            secrets += find_secrets(request)
        except BAD_JSON:
            prompt = [Turn("user", "error", "The request could not be read.")] if self._body else []
        answer, is_read = answer_turns(
            self._chunks, meter.response_encoding, self._framing, self._spec.answer_text
        )
        is_cut = not is_read or self._response_bytes > MAX_RESPONSE_BYTES or _ended_early(meter)
        # Truncate loosely first, so that redaction is cheap and the final cut splits no secret.
        draft = Transcript(prompt, answer, is_cut=is_cut).shortened_to(4 * self._max_bytes)
        redact = Redactor(secrets).redact
        prompt, answer = (
            [replace(t, text=redact(t.text), name=t.name and redact(t.name)) for t in side]
            for side in (draft.prompt, draft.answer)
        )
        self._bodies.write(call, replace(draft, prompt=prompt, answer=answer))


class TranscribedCall(LiveCall):
    """A live call whose transcript is stored. It is a subclass so that other calls pay nothing."""

    def __init__(self, recording: BodyRecording, *more: Any) -> None:
        super().__init__(*more)
        self._recording: BodyRecording | None = recording
        self._process = os.getpid()

    def feed(self, chunk: bytes) -> bytes:
        if self._recording:
            self._recording.add(chunk)
        return super().feed(chunk)

    def finish(self, failure: str | None = None, was_sent: bool = True) -> bytes:
        rest = super().finish(failure, was_sent)
        recording, self._recording = self._recording, None
        # A forked child has seen only part of the call.
        if recording and self._process == os.getpid():
            background_queue.add(partial(recording.store, self._start, self.meter), recording.size)
        return rest


def _ended_early(meter: ResponseMeter) -> bool:
    reader = meter.reader
    if reader and reader.is_stream:
        stream = reader.usage_reader
        return not (stream.ended or stream.complete or stream.finish_reason)
    return meter.failure is not None
